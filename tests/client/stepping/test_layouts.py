"""`out=`, layouts and legal actions."""

import tracemalloc

import numpy as np
import pytest
import sample_envs
from helpers import assert_same, play, random_actions
from sample_envs import walk_mask

import envwire
from envwire import Buffers, Layout


@pytest.fixture(scope="module")
def walks():
    with envwire.make(sample_envs.Walk, 3, envs_per_worker=2) as pool:
        yield pool


def test_every_call_fills_the_callers_arrays(make):
    pool, twin = (make("mock", 3, seed=0, episode_length=3) for _ in range(2))
    out = pool.buffers()
    calls = [
        lambda p, **k: p.reset(**k),
        *[lambda p, **k: p.step([1, 2, 3], **k)] * 4,
        lambda p, **k: p.reset_indices([1], **k),
        lambda p, **k: p.reset_done([True, False, False], **k),
        lambda p, **k: p.reset_faulted(**k),
        lambda p, **k: p.restore_state(p.clone_state([1]), **k),
        lambda p, **k: (p.send([0, 1, 2]), p.recv(**k))[1],
    ]
    for call in calls:
        result = call(pool, out=out)
        assert_same(result, call(twin))
        assert result[0] is out.obs
        assert result[-1]["error_code"] is out.error_code
        if len(result) == 5:
            assert [id(a) for a in result[1:4]] == [
                id(out.reward),
                id(out.terminated),
                id(out.truncated),
            ]


def test_out_may_be_a_slice_of_a_rollout_buffer(make):
    pool = make("mock", 2, rewards=[1, 2, 3])
    obs, rewards = np.zeros((3, 2, 4, 84, 84), np.uint8), np.zeros((3, 2), np.float32)
    pool.reset(out=obs[0])
    for step in range(3):
        pool.step([0, 0], out=Buffers(obs=obs[step], reward=rewards[step]))
    assert rewards[:, 0].tolist() == obs[:, 0, -1, 0, 0].tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda out: setattr(out, "obs", out.obs.astype(np.int64)),
        lambda out: setattr(out, "obs", np.asfortranarray(out.obs)),
        lambda out: out.reward.setflags(write=False),
        lambda out: setattr(out, "terminated", [False] * 3),
        lambda out: setattr(out, "legal_mask", np.zeros((3, 5), bool)),
        lambda out: setattr(out, "layout", "int16"),
    ],
)
def test_arrays_that_do_not_fit_are_refused_up_front(walks, spoil):
    before, out = walks.reset(seed=0)[0], walks.buffers()
    spoil(out)
    with pytest.raises(envwire.UsageError, match=r"out\.|Layout"):
        walks.step([1, 1, 1], out=out)
    assert_same(walks.reset_indices([])[0], before)


@pytest.mark.parametrize("options", [{}, {"envs_per_worker": 8}])
def test_steps_into_out_allocate_no_frames_and_keep_nothing(make, options):
    # Recovery's checkpoints are the exception: one state per env now and then.
    pool = make("mock", 8, episode_length=10**6, on_fault="raise", **options)
    out, actions = pool.buffers(), random_actions(pool, 50)
    pool.reset(out=out)
    pool.step(actions[0], out=out)
    tracemalloc.start()
    for each in actions:
        pool.step(each, out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < out.obs[:, 0].nbytes / 2


def test_int16_clamps_and_counts(make):
    pool = make(sample_envs.Walk, 2, address=None, stride=20_000, layout=Layout(obs="int16"))
    wide = pool.buffers(Layout())
    narrow, _ = pool.reset(seed=0)
    pool.counters(clear=True)
    clamped = 0
    for actions in random_actions(pool, 4):
        narrow = pool.step(actions)[0]
        assert narrow in pool.observation_space
        true = pool.reset_indices([], out=wide)[0]
        assert (narrow.dtype, true.dtype) == (np.int16, np.int32)
        assert np.array_equal(narrow, np.clip(true, -32768, 32767))
        clamped += (narrow != true).sum()
    assert (narrow == [32767, -32768]).all()
    assert pool.counters(clear=True)["overflows"] == clamped
    assert pool.counters()["overflows"] == 0


@pytest.mark.parametrize(
    ("name", "layout", "said"),
    [
        ("CartPole-v1", Layout(obs="int16"), "Only integer"),
        ("Pendulum-v1", Layout(legal="mask"), "Discrete"),
        ("Taxi-v4", Layout(legal="ids_meta"), "no per-action metadata"),
    ],
)
def test_a_layout_that_the_env_cannot_fill_is_refused(make, name, layout, said):
    with pytest.raises(ValueError, match=said):
        make(name, layout=layout)


def test_masks_ids_and_metadata_belong_to_their_observation(walks):
    dense, packed = walks.buffers(Layout(legal="mask")), walks.buffers(Layout(legal="ids_meta"))
    assert "legal_mask" not in walks.reset(seed=0)[1]
    for actions in random_actions(walks, 20):  # Through two autoresets.
        obs, *_, info = walks.step(actions, out=dense)
        assert np.array_equal(info["legal_mask"], walk_mask(obs[:, 0]))
        info = walks.reset_indices([], out=packed)[1]
        offsets = info["legal_offsets"]
        assert len(info["legal_ids"]) == len(info["legal_meta"]) == offsets[-1]
        for row, place in enumerate(obs[:, 0]):
            part, legal = slice(*offsets[row : row + 2]), np.flatnonzero(walk_mask(place)).tolist()
            assert info["legal_ids"][part].tolist() == legal
            assert info["legal_meta"][part].tolist() == [[action, place] for action in legal]


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_taxis_mask_follows_autoresets_and_restores(make, mode):
    pool = make("Taxi-v4", 2, layout=Layout(legal="mask"), max_episode_steps=3, autoreset_mode=mode)
    first, snapshots = pool.reset(seed=0)[1]["legal_mask"], pool.clone_state()
    for *_, info in play(pool, random_actions(pool, 20)):
        assert np.array_equal(info["legal_mask"], info["action_mask"])
    assert np.array_equal(pool.restore_state(snapshots)[1]["legal_mask"], first)


def test_an_env_without_masks_allows_everything(make):
    for name, count in [("mock", 6), ("CartPole-v1", 2)]:
        info = make(name, 2, layout=Layout(legal="ids")).reset()[1]
        assert info["legal_ids"].tolist() == [*range(count)] * 2


@pytest.mark.parametrize("policy", ["refuse", "replace", "terminate"])
def test_what_an_illegal_action_does(make, policy):
    pool = make(sample_envs.Walk, 2, address=None, illegal_action=policy)
    obs, _ = pool.reset(seed=0)
    masks, start = walk_mask(obs[:, 0]), pool.clone_state()
    actions = [np.flatnonzero(masks[0])[-1], np.flatnonzero(~masks[1])[-1]]
    if policy == "refuse":
        with pytest.raises(ValueError, match=f"action {actions[1]} is not legal in env 1"):
            pool.step(actions)
        assert_same(pool.reset_indices([])[0], obs)
        steps = pool.rollout(np.repeat(masks.argmax(1)[None], 7, 0))[4]["steps"]
        assert 1 <= steps.min() < 7  # A rollout stops before an illegal action.
        return
    after, reward, terminated, _, info = result = pool.step(actions)
    assert info["illegal_action"].tolist() == [False, True]
    assert terminated.tolist() == [False, policy == "terminate"]
    assert reward[1] == (masks[1].argmax() if policy == "replace" else 0)
    assert np.array_equal(after[1], obs[1]) == (policy == "terminate")
    assert_same(pool.restore_state(pool.clone_state())[0], after)
    pool.restore_state(start)
    assert_same(pool.step(actions), result)


@pytest.mark.parametrize("name", ["pong", "CartPole-v1"])
def test_fingerprints_follow_the_state_and_not_the_slot_or_transport(make, tcp, name):
    debug = {"layout": Layout(debug=True), "seed": 0}
    pool, remote = make(name, 2, **debug), make(name, 2, address=tcp, envs_per_worker=2, **debug)
    actions = random_actions(pool, 8)
    prints = [
        [p.reset()[1]["fingerprint"], *(s[4]["fingerprint"] for s in play(p, actions))]
        for p in (pool, remote)
    ]
    assert_same(*prints)
    assert prints[0][0].dtype == np.uint64
    assert len(set(np.ravel(prints[0]))) == 18
    restored = remote.restore_state(pool.clone_state([0]))[1]["fingerprint"]
    assert restored.tolist() == [prints[0][-1][0]] * 2
