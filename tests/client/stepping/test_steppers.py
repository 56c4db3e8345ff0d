"""Mailboxes and the compiled pipeline against messages and numpy, which define the bytes."""

import numpy as np
import pytest
import sample_envs
from gymnasium.vector.utils import batch_space
from helpers import assert_same

import envwire
from envwire.client.transport.worker_handle import WorkerHandle
from envwire.protocol import messages as m

COUNT = 5
MOCK = {
    "lives": [3, 3, 2, 2, 2, 1, 0],
    "episode_length": 8,
    "rewards": [2.5, 0, -3],
    "screen_size": 8,
}
CASES = [
    ("mock", MOCK),
    ("mock", MOCK | {"preset": "sb3", "noop_max": 3}),
    ("mock", MOCK | {"preset": "envpool", "life_loss": "resume", "sticky_p": 1.0}),
    ("mock", MOCK | {"preset": "thrust", "frame_stack": 1, "info_keys": ["ram", "screen"]}),
    ("mock", MOCK | {"life_loss": "resume", "stack_padding": "zero", "frame_skip": 64}),
    ("mock", MOCK | {"life_loss": "continue", "max_episode_frames": 22, "obs_type": "ram"}),
    ("mock", MOCK | {"layout": envwire.Layout(obs="int16", legal="ids", debug=True)}),
    ("breakout", {"preset": "sb3", "sticky_p": 0.25}),
    ("breakout", {"life_loss": "resume", "noop_max": 200, "copy": False}),
    ("CartPole-v1", {"max_episode_steps": 9}),
    ("Pendulum-v1", {"max_episode_steps": 5}),
    ("Taxi-v4", {"illegal_action": "terminate", "layout": envwire.Layout(legal="mask")}),
    (sample_envs.Nested, {"address": None}),
    (sample_envs.Walk, {"address": None, "illegal_action": "replace"}),
    ("breakout", {"continuous": True, "life_loss": "continue", "frame_skip": 3}),
    ("mock", MOCK | {"continuous": True}),
]


def calls(pool, count):
    """Yield the results of random calls, which depend only on the spaces."""
    random = np.random.default_rng(0)

    def actions(rows):
        space = batch_space(pool.single_action_space, rows)
        space.seed(int(random.integers(2**31)))
        return space.sample()

    yield pool.reset()
    for _ in range(count):
        ids, choice = random.permutation(COUNT), random.integers(12)
        some, others = ids[:2], ids[2:]
        if choice == 0:
            yield pool.step(actions(2), some)
        elif choice == 1:
            yield pool.step(actions(COUNT), out=pool.buffers())
        elif choice in (2, 3):
            pool.send(actions(2), some)
            pool.send(actions(3), others)
            yield from map(pool.recv, (others, some) if choice == 2 else (ids[1:], ids[:1]))
        elif choice == 4 and not isinstance(sample := actions(3), dict):
            yield pool.rollout(np.stack([sample, actions(3), sample]), others)
        elif choice == 5:
            yield pool.restore_state(pool.clone_state(some), some[::-1])
        elif choice == 6:
            yield pool.reset_done(np.isin(range(COUNT), some))
        else:
            yield pool.step(actions(COUNT))
    yield [dict(snapshot._record) for snapshot in pool.clone_state()]


@pytest.mark.parametrize(("env", "options"), CASES)
def test_every_way_gives_the_bytes_of_numpy_over_messages(make, env, options):
    ways = [{"preprocess_at": "client"}, {"transport": "zmq"}, {"envs_per_worker": 3}]
    for mode in ("NextStep", "SameStep", "Disabled")[: 1 if "address" in options else 3]:
        pools = [make(env, COUNT, seed=3, autoreset_mode=mode, **options | way) for way in ways]
        for expected, *others in zip(*(calls(pool, 120) for pool in pools), strict=True):
            for result in others:
                assert_same(result, expected)
        assert [pool.config["stepper"] for pool in pools] == ["reference", "compiled", "compiled"]
        for pool in pools:
            pool.close()


@pytest.mark.parametrize(("env", "options"), CASES)
def test_a_whole_batch_shows_envs_with_a_step_under_way_as_they_were(make, env, options):
    pool, plain = (
        make(env, 3, seed=3, **options | way) for way in ({}, {"preprocess_at": "client"})
    )
    sent, space = np.array([2, 0]), batch_space(pool.single_action_space, 2)
    space.seed(0)
    assert_same(pool.reset(), plain.reset())
    snapshots, debug = plain.clone_state([1]), envwire.Layout(debug=True)
    for _ in range(25):
        actions = space.sample()
        for each in (pool, plain):
            each.send(actions, sent)
        pool._core.engine.wait(np.sort(sent))  # The workers have written their history.
        with pytest.raises(envwire.UsageError, match="is stepping"):
            pool.send(actions, sent)
        for call in (
            lambda p: p.reset_indices([1], seeds=0),
            lambda p: p.restore_state(snapshots, [1], out=p.buffers(debug)),
            lambda p: p.restore_state(snapshots, [1]),
            lambda p: p.recv(sent),
        ):
            assert_same(call(pool), call(plain))


@pytest.mark.filterwarnings("ignore::envwire.FaultWarning")
@pytest.mark.parametrize(
    ("env", "options"),
    [*CASES[:5], *CASES[9:12], ("mock", MOCK | {"raise_at": 3, "on_fault": "truncate"})],
)
def test_a_restore_returns_the_same_in_new_arrays_as_in_the_callers(make, env, options):
    pool, random = make(env, COUNT, seed=3, **options), np.random.default_rng(0)
    pool.reset()
    pool.action_space.seed(0)
    for _ in range(12):
        pool.step(pool.action_space.sample())
        sources, targets = (random.permutation(COUNT)[:2] for _ in range(2))
        snapshots = pool.clone_state(sources)
        fresh = pool.restore_state(snapshots, targets)
        assert_same(fresh, pool.restore_state(snapshots, targets, out=pool.buffers()))


@pytest.mark.parametrize(
    ("env", "options"),
    [
        ("breakout", {"preset": "sb3"}),
        ("CartPole-v1", {}),
        ("Taxi-v4", {"max_episode_steps": 9}),
        ("mock", {"continuous": True, "episode_length": 9}),
    ],
)
@pytest.mark.parametrize("transport", ["auto", "zmq"])
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_steps_and_automatic_resets_send_no_message(
    make, monkeypatch, env, options, mode, transport
):
    pool = make(
        env, 4, seed=0, envs_per_worker=2, transport=transport, autoreset_mode=mode, **options
    )
    pool.reset()
    sent, send = set(), WorkerHandle.send
    monkeypatch.setattr(
        WorkerHandle, "send", lambda self, each: (sent.add(type(each.request)), send(self, each))
    )
    monkeypatch.delattr(WorkerHandle, "_accept_task_reply")
    actions = np.ones(pool.action_space.shape, pool.action_space.dtype)
    assert sum(np.sum(pool.step(actions)[2:4]) for _ in range(200)) > 4
    assert sent <= {m.Attach, m.CloneState, m.Commit}  # Those are checkpoints.
