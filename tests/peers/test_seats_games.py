"""Real multi-agent games in workers, against the same games played in this process."""

import os
import signal

import numpy as np
import pettingzoo
import pytest
import seat_envs
import seat_tools
from helpers import FIXTURES, SUPPORT
from pettingzoo.test import parallel_api_test
from seat_tools import legal_actions, plain, play

import envwire
from envwire.atari.console import palettes
from envwire.atari.games import roms
from envwire.atari.pixels.reducer import make_reducer
from envwire.protocol.reduction import Reduction
from envwire.testing import server_process
from envwire.workers.backends import multi_agent_names

seated = seat_tools.seated
pytestmark = pytest.mark.filterwarnings("error::envwire.FaultWarning")
GAMES = ("connect_four_v3", "tictactoe_v3", "rps_v2", "pong_v3", "boxing_v2", "warlords_v3")
GAMES += ("weiss-sim", "mock", "raffle-v0", "relay-v0")
ROMS = str(roms.bundled_roms()["pong"].parent)


@pytest.fixture(scope="module")
def ipc():
    """Takes the place of the usual daemon. It is on TCP, so that every game here is remote."""
    flags = [word for game in GAMES for word in ("--allow", game)]
    flags += ["--import", "seat_envs", "--allow-option", "options", "--allow-option", "sizes"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(SUPPORT), prepend=os.pathsep)
        with server_process(*flags, bind="tcp://127.0.0.1:0") as daemon:
            yield daemon.address


def test_the_table_of_games_is_pettingzoos_own():
    theirs = {id for id in pettingzoo.aec_registry if "/" in id}
    assert {multi_agent_names.registry_id(game) for game in multi_agent_names.GAMES} == theirs


@pytest.mark.parametrize("game", ["connect_four_v3", "tictactoe_v3", "raffle-v0"])
def test_each_seat_gets_what_pettingzoo_hands_it_at_its_turn(seated, game):
    pool, random = seated(game, 1, shuffle_seats=True), np.random.default_rng(0)
    env, waited = pettingzoo.make("aec", multi_agent_names.registry_id(game)), 0
    for seed in range(8):
        env.reset(seed=seed)
        batch, earned, ended = pool.reset(seed=seed), np.zeros(pool.num_seats), {}
        for agent in env.agent_iter():
            obs, reward, terminated, truncated, info = env.last()
            row = pool.lineup.row[0, pool.seat_names.index(agent)]
            assert (earned[row], batch.infos.get(row, {})) == (reward, info)
            if terminated or truncated:
                assert ended.pop(row) == (terminated, truncated)
                env.step(None)
                continue
            assert np.flatnonzero(batch.acting).tolist() == [row]
            if isinstance(obs, dict):
                assert (batch.obs["observation"][row] == obs["observation"]).all()
                assert (batch.legal_mask[row] == obs["action_mask"]).all()
            else:
                assert (batch.obs[row] == obs).all()
            assert batch.legal_mask[~batch.acting].all()
            actions, earned[row] = legal_actions(batch, random), 0
            env.step(actions[row])
            batch = pool.step(actions)
            earned += batch.reward
            waited += np.count_nonzero(batch.reward[~batch.acted])
            for each in np.flatnonzero(batch.terminated | batch.truncated):
                ended[each] = (batch.terminated[each], batch.truncated[each])
        assert (len(batch.games), ended) == (1, {})
    assert waited >= 5


def test_simultaneous_agents_join_and_vanish_with_nested_actions(seated):
    pool = seated("relay-v0", 1)
    assert pool.reset().alive.tolist() == [True, False]
    actions = {"pace": np.array([[0.5, -0.5], [0.25, 1]], np.float32), "lane": np.array([1, 3])}
    batches = [pool.step(actions) for _ in range(3)]
    snapshots = pool.clone_state()
    batches += [pool.step(actions) for _ in range(2)]
    assert [b.reward.tolist() for b in batches] == [[1, 0]] * 2 + [[0, 3]] * 3
    assert np.argwhere([b.terminated for b in batches]).tolist() == [[1, 0]]
    assert np.argwhere([b.truncated for b in batches]).tolist() == [[4, 1]]
    assert (batches[-1].obs == actions["pace"]).all()
    assert (batches[-1].legal_mask, batches[-1].games[0].truncated) == (None, True)
    pool.restore_state(snapshots)
    assert plain(pool, pool.step(actions)) == plain(pool, batches[3])


def test_a_private_server_takes_a_callable_and_make_names_the_right_maker(seated):
    def noughts():
        return pettingzoo.make("aec", "classic/tictactoe-v3")

    pool = seated(noughts, 2, address=None)
    assert pool.seat_names == ("player_1", "player_2")
    assert sum(len(games) for _, games in play(pool, pool.reset(), 10)[0]) >= 2
    with pytest.raises(TypeError, match=r"with seats\. Use envwire\.make_multi_agent"):
        envwire.make(noughts)


def test_a_worker_that_stands_alone_brings_its_game(seated, envwire_worker):
    pool = seated(address=envwire_worker("tictactoe_v3"))
    assert pool.reset().acting.tolist() == [True, False]


def test_agents_with_different_spaces_are_refused(seated):
    assert seat_envs.Raffle((3, 3, 4)).action_space("c").n == 4
    with pytest.raises(envwire.UsageError, match="differ in their spaces"):
        seated("raffle-v0", 1, sizes=(3, 3, 4))


@pytest.mark.parametrize("rule", ["allow", "refuse", "replace", "terminate"])
def test_illegal_actions_count_only_for_the_seat_to_move(seated, rule):
    pool = seated("tictactoe", 1, illegal_action=rule)
    pool.reset()
    pool.step([4, 4])
    pool.step([4, 0])  # The first seat waits, so its taken square is no matter.
    if rule == "refuse":
        with pytest.raises(envwire.UsageError, match=r"4 is not legal for row 0 \(env 0, seat 0"):
            pool.step([4, 1])
        assert pool.step([1, 4]).acting.tolist() == [False, True]
        return
    batch = pool.step([4, 1])
    assert batch.infos == ({} if rule == "allow" else {0: {"illegal_action": True}})
    assert batch.reward.tolist() == [-(rule == "allow"), 0]
    assert batch.terminated.tolist() == [rule != "replace"] * 2
    assert np.flatnonzero(batch.legal_mask[1] == 0).tolist() == [0, 1, 4] * (rule == "replace")


def test_weiss_sims_seats_see_and_earn_what_one_agent_moving_for_both_does(seated, make):
    pool, random = seated("weiss-sim", 1), np.random.default_rng(0)
    alone = make("weiss-sim", 1, seed=0, layout=envwire.Layout(legal="mask"))
    batch, (obs, info) = pool.reset(), alone.reset()
    while batch.alive.any():
        (mover,) = np.flatnonzero(batch.acting)
        assert (mover, batch.obs[mover].tolist()) == (obs[0, 3], obs[0].tolist())
        assert (batch.legal_mask[mover] == info["legal_mask"][0]).all()
        actions = legal_actions(batch, random)
        batch, (obs, reward, *_, info) = pool.step(actions), alone.step(actions[[mover]])
        assert batch.reward[[mover, 1 - mover]].tolist() == [reward[0], -reward[0]]
    assert batch.terminated.all()
    assert batch.games[0].returns == {1: (1, -1), 2: (-1, 1)}[obs[0, 4]]


@pytest.mark.parametrize(
    ("game", "options"),
    [
        ("connect_four", {}),
        ("raffle-v0", {}),
        ("rps", {"max_episode_steps": 7}),
        ("weiss-sim", {"max_episode_steps": 13}),
        ("boxing", {"max_episode_frames": 70, "noop_max": 5}),
        ("warlords", {"max_episode_frames": 70, "preprocess_at": "client"}),
    ],
)
@pytest.mark.released_files
def test_snapshots_and_recovery_go_on_byte_for_byte_across_resets(seated, game, options):
    pool = seated(game, 1, shuffle_seats=True, **options)
    _, batch = play(pool, pool.reset(), 25)
    saved = pool.clone_all()
    if game in ("connect_four", "boxing"):  # The same moment, as format 1 stored it.
        saved = (FIXTURES / f"{game}.format1.seats").read_bytes()
    expected, _ = play(pool, batch, 35)
    assert any(games for _, games in expected)
    assert plain(pool, pool.restore_all(saved))[0] == plain(pool, batch)[0]
    os.kill(pool.worker_pids[0], signal.SIGKILL)
    with pytest.warns(envwire.FaultWarning, match="A new worker took over"):
        assert play(pool, batch, 35)[0] == expected


@pytest.mark.parametrize(
    ("game", "steps"), [("pong_v3", 90), ("boxing_v2", 30), ("warlords_v3", 900)]
)
def test_atari_seats_get_pettingzoos_game_through_the_usual_preprocessing(seated, game, steps):
    pool, random = seated(game, 1, sticky_p=0.0), np.random.default_rng(0)
    env = pettingzoo.make(
        "aec", multi_agent_names.registry_id(game), auto_rom_install_path=ROMS
    ).unwrapped
    obs, _ = env.reset(seed=1)
    reduce = make_reducer(Reduction(), (210, 160), *palettes.of(pal=False))

    def frame(screens):
        reduce(np.reshape(screens, (2, 210, 160)), out := np.empty((84, 84), np.uint8))
        return out

    batch, stack, scored = pool.reset(), [frame([env.ale.getScreen()] * 2)] * 4, False
    assert pool.seat_names == tuple(env.possible_agents)
    assert pool.single_action_space == env.action_space("first_0")
    assert (pool.render()[0] == obs["first_0"]).all()
    for _ in range(steps):
        assert (batch.obs == np.array(stack[-4:])).all()
        if not batch.alive.all():
            break
        actions, rewards, screens = legal_actions(batch, random), np.zeros(pool.num_seats), []
        for _ in range(4):
            chosen = {agent: actions[pool.seat_names.index(agent)] for agent in env.agents}
            earned = env.step(chosen)[1]
            rewards += [earned.get(agent, 0) for agent in pool.seat_names]
            screens.append(env.ale.getScreen())
        stack.append(frame(screens[-2:]))
        batch, scored = pool.step(actions), scored or rewards.any()
        assert batch.reward.tolist() == rewards.tolist()
        assert batch.alive.tolist() == [agent in env.agents for agent in pool.seat_names]
        assert batch.terminated.tolist() == (~batch.alive).tolist()
    assert scored == (game != "boxing_v2")
    assert batch.alive.sum() == pool.num_seats - (game == "warlords_v3")


def test_each_atari_seat_has_sticky_actions_of_its_own(seated):
    pool = seated("boxing", 1, sticky_p=0.5, sticky_per="step", frame_skip=1, obs_type="ram")
    pool.reset()
    pressed, stuck = pool._core.state.arrays["seat_action"], []
    for _ in range(300):
        chosen = (pressed[0] + 1) % 18
        pool.step(chosen)
        stuck.append(pressed[0] != chosen)
    shares = np.bincount(np.dot(stuck, [1, 2])) / len(stuck)  # Neither, one, the other, both.
    assert shares == pytest.approx([0.25] * 4, abs=0.08)


@pytest.mark.parametrize(
    ("game", "options"),
    [
        ("connect_four", {}),
        ("weiss-sim", {"max_episode_steps": 20}),
        ("pong", {"max_episode_frames": 40}),
        ("mock", {"drop_at": [2, None, 4]}),
    ],
)
@pytest.mark.filterwarnings("error::UserWarning")
def test_the_parallel_view_passes_pettingzoos_api_test(ipc, game, options):
    env = envwire.parallel_env(game, address=ipc, seed=0, **options)
    try:
        assert isinstance(env, pettingzoo.ParallelEnv)
        parallel_api_test(env, num_cycles=50)
        with pytest.raises(envwire.UsageError, match="Call reset"):
            env.step({})
        obs, _ = env.reset()
        assert all(env.observation_space(agent).contains(obs[agent]) for agent in env.agents)
        with pytest.raises(envwire.UsageError, match="has no action"):
            env.step({})
    finally:
        env.close()
