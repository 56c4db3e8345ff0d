"""Games with several players on the console, beside PettingZoo. `make sweep` plays all variants."""

import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same
from multi_agent_sweep import compare

import envwire
import envwire.testing
from envwire.atari import emulators
from envwire.atari.console.emulator import MultiAgentConsole
from envwire.atari.console.states import rng
from envwire.atari.games import multi_agent
from envwire.workers.backends import multi_agent_names

FIXTURES = Path(__file__).parents[1] / "fixtures"
# An env for each ROM, and Pong for four as well.
ENVS = [*{rom: env for env, (rom, _) in multi_agent.envs().items()}.values(), "pong_v3"]


def test_the_table_has_all_of_pettingzoos_envs():
    listed = [name for name, family in multi_agent_names.GAMES.items() if family == "atari"]
    assert list(multi_agent.envs()) == listed
    for env in listed:
        assert multi_agent.game_for(env, {}).seats == multi_agent_names.known_seats(env)


@pytest.mark.parametrize("env", ENVS)
def test_play_and_states_are_those_of_pettingzoos_emulator(env):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        compare(env, {}, frames=300, exchanges=1, translated=env == "pong_v3")


def test_each_variant_has_pettingzoos_mode(monkeypatch):
    import pettingzoo

    for env in multi_agent.envs():
        module = pettingzoo.spec("parallel", multi_agent_names.registry_id(env)).entry_point
        __import__(name := module.partition(":")[0])
        monkeypatch.setattr(sys.modules[name], "BaseAtariEnv", dict)
        for game, options in multi_agent.variants(env).items():
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                asked = sys.modules[name].raw_env(**options)
            assert (asked["game"], asked["num_players"]) == (game.name, game.seats)
            assert asked["mode_num"] in (game.default_mode, None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"game_version": "tennis"}, "Choose one of"),
        ({"game_version": "quadrapong"}, "no variant"),
        ({"players": 4}, "num_players"),
    ],
)
def test_an_unknown_variant_is_refused(options, message):
    with pytest.raises(envwire.UsageError, match=message):
        multi_agent.game_for("pong_v3", options)


def test_a_generator_with_too_many_draws_to_count_is_stored_whole(monkeypatch):
    rom = emulators.load_multi_agent_rom("pong_v3", {})
    counted, whole = MultiAgentConsole(rom), MultiAgentConsole(rom)
    for console, most in ((counted, rng._MAX_COUNTED_DRAWS), (whole, 50)):
        monkeypatch.setattr(rng, "_MAX_COUNTED_DRAWS", most)
        for _ in range(3):
            console.restart(fresh=False)
            console.driver.play(bytes(40), observed=False)
            console.restore(console.clone())
    assert bytes(counted.driver.machine) == bytes(whole.driver.machine)
    assert bool(whole._rng_state.twister) > bool(counted._rng_state.twister)
    assert rng.packed(whole._rng_state.shared_twister()) == rng.packed(
        counted._rng_state.shared_twister()
    )


@pytest.fixture(scope="module")
def daemon():
    with envwire.testing.server_process("--allow", "warlords_v3", "--allow", "pong_v3") as server:
        yield server.address


def test_every_way_gives_the_same_batches_with_groups_edits_and_seats_that_leave(daemon):
    options = {"policies": [0, 1, 0, 2], "groups": 2, "shuffle_seats": True, "seed": 0}
    options |= {"address": daemon, "frame_skip": 16, "noop_max": 5, "max_episode_frames": 1500}
    ways = [
        {"emulator": "ale", "preprocess_at": "client"},
        {"envs_per_worker": 3},
        {"transport": "zmq"},
    ]
    runs = []
    for way in ways:
        with envwire.make_multi_agent("warlords", 3, **options | way) as pool:
            random, batches = np.random.default_rng(0), [pool.reset()]
            for turn in range(220):
                batches.append(batch := pool.recv(turn % 2))
                if turn == 50:
                    pool.set_ram(0x6E, 0x40, [0])  # The second seat loses.
                pool.send(random.integers(6, size=len(batch.rows)), turn % 2)
                if turn == 151:
                    batches.append(pool.reset_indices([2]))  # The other envs are stepping.
            assert pool.config["workers"][0]["emulator"] == way.get("emulator", "console")
        runs.append([{name: getattr(each, name) for name in each.__slots__} for each in batches])
    assert any(0 < each["terminated"].sum() < 4 for each in runs[0])
    assert any(each["truncated"].any() for each in runs[0])
    assert_same(runs[1], runs[0])
    assert_same(runs[2], runs[0])


def test_a_branch_plays_what_single_steps_do(daemon):
    options = {"policies": [0, 1], "shuffle_seats": True, "seed": 0, "max_episode_frames": 120}
    with envwire.make_multi_agent("pong", 3, address=daemon, **options) as pool:
        pool.reset()
        actions, lengths = np.random.default_rng(0).integers(6, size=(40, 6)), [40, 7, 0]
        start = pool.clone_state()
        result = pool.branch(pool.states_of(start), actions, lengths=lengths, trajectory="obs ram")
        steps = result.steps[pool.lineup.env]
        assert 7 < result.steps[0] < 40
        assert result.steps[1:].tolist() == [7, 0]
        assert result.last.truncated.tolist() == (pool.lineup.env == 0).tolist()
        ends = [each.to_bytes() for each in pool.clone_state()]
        assert [each.to_bytes() for each in pool.snapshots_of(result.states)] == ends
        pool.restore_state(start)
        for step, each in enumerate(actions[: result.steps[0]]):
            batch, rams = pool.step(each), pool.get_ram()[pool.lineup.env]
            assert_same(result.trajectory["obs"][step, step < steps], batch.obs[step < steps])
            assert_same(result.trajectory["ram"][step, step < steps], rams[step < steps])
            assert_same(result.rewards[step], batch.reward * (step < steps))
        pool.restore_state(start)
        assert_same(pool.rollout(actions, lengths=lengths).last.obs, result.last.obs)


@pytest.mark.released_files
@pytest.mark.parametrize("emulator", ["console", "ale"])
def test_a_stored_state_of_the_console_continues(daemon, emulator):
    options = {"seed": 0, "address": daemon, "emulator": emulator}
    with envwire.make_multi_agent("warlords", **options) as pool:
        pool.reset()
        pool.hold_ram(3, 9)
        pool.rollout(actions := np.arange(160).reshape(40, 4) // 7 % 6)
        expected = pool.rollout(actions).last.obs, pool.get_ram()
        pool.hold_ram([], [])
        pool.load(FIXTURES / "warlords.state2.held.seats")
        assert_same((pool.rollout(actions).last.obs, pool.get_ram()), expected)


def test_the_default_needs_no_pettingzoo(tmp_path, monkeypatch):
    for module in ("pettingzoo", "multi_agent_ale_py"):
        (tmp_path / f"{module}.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    code = "import envwire; print(envwire.make_multi_agent('pong').reset().obs.shape)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "(2, 4, 84, 84)\n"
