"""Shared-memory batches: their content, who owns a slot, and either side's death."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from daemon_tools import children_of, is_running
from helpers import ROOT, assert_same, wait_until

import envwire

MOCK = {"episode_length": 5, "screen_size": 8, "echo": True, "seed": 1, "envs_per_worker": 4}
EXAMPLE = ROOT / "examples" / "own_learner.py"


@pytest.fixture
def served(make, tmp_path_factory):
    """Serves a pool from a thread, which saves starting a process, and attaches to it."""
    with ThreadPoolExecutor(4) as threads, contextlib.ExitStack() as cleanup:

        def serve(env="mock", options=MOCK, **shape):
            path = tmp_path_factory.mktemp("b") / "s"
            serving = threads.submit(envwire.serve_batches, make(env, 4, **options), path, **shape)
            cleanup.callback(serving.result, 60)  # A consumer that closes is no failure.
            return cleanup.enter_context(envwire.attach_batches(path, connect_timeout_s=60))

        yield serve


def copy_of(batch):
    data = batch.arrays()
    return {name: np.copy(getattr(data, name)) for name in data.__slots__}


def take_all(batches):
    taken = []
    for _ in range(batches.groups):
        with batches.take() as batch:
            taken.append(copy_of(batch))
    return taken


def play(batches, steps):
    played = []
    for step in range(steps):
        for group in range(batches.groups):
            batches.send(group, (batches.env_ids[group] + step) % batches.single_action_space.n)
        played.append(take_all(batches))
    return played


@pytest.mark.parametrize("shape", [{"groups": 1}, {"groups": 2}, {"groups": 4, "slots": 1}])
def test_batches_hold_what_the_pool_returns(served, make, shape):
    batches, pool = served(**shape), make("mock", 4, **MOCK)
    assert batches.single_observation_space == pool.single_observation_space
    obs, _ = pool.reset()
    for ids, data in zip(batches.env_ids, take_all(batches), strict=True):
        assert_same(data["obs"], obs[ids])
        assert data["first"].all()
    for step, taken in enumerate(play(batches, 13)):
        obs, reward, terminated, truncated, info = pool.step((np.arange(4) + step) % 6)
        for ids, data in zip(batches.env_ids, taken, strict=True):
            expected = [obs, reward.astype(np.float32), terminated, truncated]
            names = ("obs", "reward", "terminated", "truncated")
            assert_same([data[name] for name in names], [each[ids] for each in expected])
            assert (data["first"] == (step % 6 == 5)).all()
            assert_same(data["valid"], ~data["first"])
            assert_same(data["game_ended"], terminated[ids])
            if terminated.any():
                assert_same(data["game_return"], info["game"]["r"][ids])


def test_batches_come_in_the_order_of_their_actions(served):
    batches = served(groups=4)
    take_all(batches)
    for group in (2, 0, 3):
        batches.send(group, [0])
    assert [batches.take().group for _ in range(3)] == [2, 0, 3]


def test_arrays_and_tensors_are_the_shared_memory_itself(served):
    batches = served()
    with batches.take() as batch:
        arrays, tensors = batch.arrays(), batch.tensors()
        assert tensors.obs.data_ptr() == arrays.obs.ctypes.data
        assert not arrays.obs.flags.writeable
        mapped = [
            [int(end, 16) for end in line.split()[0].split("-")]
            for line in Path("/proc/self/maps").read_text().splitlines()
            if "envwire-batches" in line
        ]
        assert any(start <= arrays.obs.ctypes.data < end for start, end in mapped)
        uploaded = batches.unpack(batch.packed().clone())
        for name, array in copy_of(batch).items():
            assert_same(getattr(uploaded, name).numpy(), array)
    with pytest.raises(envwire.UsageError, match="was released"):
        batch.arrays()


def test_a_held_batch_never_changes_while_the_rest_of_the_ring_turns(served):
    batches = served(slots=2)
    held = batches.take()
    before = copy_of(held)
    batches.take().release()
    assert not np.array_equal(play(batches, 9)[-1][0]["obs"], before["obs"])
    assert_same(copy_of(held), before)


def test_a_full_ring_makes_the_collector_wait_and_nothing_is_lost(served):
    batches = served(slots=2)
    held = [batches.take(), batches.take()]
    before = list(map(copy_of, held))
    for batch in held:
        batches.send(batch.group, [3, 3])
    with pytest.raises(envwire.UsageError, match="hold all 2 slots"):
        batches.take()
    held[1].release()
    held[1].release()  # Harmless.
    assert [data["valid"].all() for data in take_all(batches)] == [True, True]
    assert_same(copy_of(held[0]), before[0])


def test_a_refused_call_changes_nothing(served):
    batches, untouched = served(), served()
    for call, words in [
        (lambda: batches.send(0, [0, 0]), "has a batch coming"),
        (batches.clone_state, "still coming"),
    ]:
        with pytest.raises(envwire.UsageError, match=words):
            call()
    take_all(batches), take_all(untouched)
    for call, words in [
        (batches.take, "No batch is coming"),
        (lambda: batches.send(2, [0, 0]), "group must be"),
        (lambda: batches.send(0, [0]), "shaped"),
        (lambda: batches.send(0, [0, 6]), "outside"),
        (lambda: batches.restore_state([b"junk"] * 4), "not the states"),
        (lambda: batches.restore_state([s[:-1] for s in batches.clone_state()]), "truncated"),
        (lambda: batches.restore_state("text"), "list of bytes"),
        (lambda: batches.reset(-1), "seed"),
    ]:
        with pytest.raises(envwire.UsageError, match=words):
            call()
    assert_same(play(batches, 3), play(untouched, 3))
    batches.close()
    with pytest.raises(envwire.UsageError, match="closed"):
        batches.take()


def test_a_restored_state_goes_on_exactly_and_keeps_the_scores(served):
    batches, other = (served("CartPole-v1", {"seed": s, "envs_per_worker": 4}) for s in (0, 50))
    take_all(batches), take_all(other)
    for steps in (7, 1, 1):
        play(batches, steps)
        other.restore_state(batches.clone_state())
        assert not any(data["valid"].any() for data in take_all(other))
        played = play(batches, 60)
        assert_same(play(other, 60), played)
        ended = [data for step in played for data in step if data["game_ended"].any()]
        assert ended
        assert all((data["game_return"] == data["game_length"]).all() for data in ended)
    batches.reset(9), other.reset(9)
    assert_same(take_all(batches), take_all(other))


def test_bad_places_and_shapes_are_refused_at_once(make, tmp_path):
    pool, path = make("mock", 4, **MOCK), tmp_path / "s"
    for call, words in [
        (lambda: envwire.serve_batches(pool, path, groups=3), "equal groups"),
        (lambda: envwire.serve_batches(pool, path, slots=0), "slots"),
        (lambda: envwire.serve_batches(pool, "tcp://127.0.0.1:0"), "ipc://"),
        (lambda: envwire.serve_batches(make("mock", autoreset_mode="SameStep"), path), "NextStep"),
        (lambda: envwire.serve_batches(pool, path, timeout_s=0.01), "Nobody attached"),
        (lambda: envwire.attach_batches(path, connect_timeout_s=0), "No collector"),
        (lambda: envwire.open_batches("mock", 2, echo=threading.Lock()), "cannot be sent"),
    ]:
        with pytest.raises(envwire.Error, match=words):
            call()
    assert not list(tmp_path.iterdir())


def test_an_error_of_an_env_reaches_the_consumer_with_its_traceback():
    class Broken(gymnasium.Env):
        observation_space = action_space = gymnasium.spaces.Discrete(2)

        def reset(self, **_):
            return 0, {}

        def step(self, action):
            raise KeyError("out of cheese")

    before = set(children_of(os.getpid()))
    gymnasium.register("OnlyInTheConsumer-v0", Broken, disable_env_checker=True)
    try:
        with envwire.open_batches("OnlyInTheConsumer-v0", 1, groups=1) as batches:
            take_all(batches)
            batches.send(0, [0])
            for _ in range(2):
                with pytest.raises(envwire.WorkerError, match=r"(?s)out of cheese.*in step"):
                    batches.take()
    finally:
        del gymnasium.registry["OnlyInTheConsumer-v0"]
    assert set(children_of(os.getpid())) == before


def test_a_pool_that_steps_in_numpy_gives_the_same_batches(served):
    in_numpy, compiled = served(options=MOCK | {"preprocess_at": "client"}), served()
    assert_same(*([take_all(each), play(each, 12)] for each in (in_numpy, compiled)))


@pytest.mark.parametrize(("fate", "words"), [(signal.SIGKILL, "died"), (signal.SIGSTOP, "silent")])
def test_a_dead_or_silent_collector_raises_in_the_consumer(ipc, fate, words):
    before = set(children_of(os.getpid()))
    with envwire.open_batches("mock", 2, address=ipc, **MOCK) as batches:
        (collector,) = set(children_of(os.getpid())) - before
        held = [batches.take(), batches.take()]
        seen = copy_of(held[0])
        os.kill(collector, fate)
        batches.send(0, [0])
        if fate == signal.SIGSTOP:
            batches._timeout_s = 0.2  # Passed at the start, it would also limit the start.
        with pytest.raises(envwire.ConnectError, match=words):
            batches.take()
        assert_same(copy_of(held[0]), seen)
        os.kill(collector, signal.SIGCONT)
    assert not is_running(collector)


def test_a_dead_consumer_raises_in_the_collector_even_if_its_fork_lives(make, tmp_path):
    script = """if True:
        import os, sys, envwire
        batches = envwire.attach_batches(sys.argv[1], connect_timeout_s=60)
        batches.take()
        if os.fork():
            os.kill(os.getpid(), 9)
        sys.stdin.read()
    """
    pool, path = make("mock", 4, **MOCK), tmp_path / "s"
    with (
        subprocess.Popen([sys.executable, "-c", script, path], stdin=subprocess.PIPE),
        pytest.raises(envwire.ConnectError, match="consumer of the batches died"),
    ):
        envwire.serve_batches(pool, path)
    assert pool.reset()[0].shape == (4, 4, 8, 8)


@pytest.mark.parametrize("portable", ["0", "1"])
def test_no_process_outlives_a_killed_consumer_even_while_an_env_hangs(monkeypatch, portable):
    monkeypatch.setenv("ENVWIRE_PORTABLE", portable)
    script = """if True:
        import sys, envwire
        batches = envwire.open_batches("mock", 1, groups=1, hang_at=1, step_timeout_s=1e4)
        batches.take()
        batches.send(0, [0])
        print(flush=True)
        batches.take()
    """
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as consumer:
        consumer.stdout.readline()
        family = [consumer.pid]
        for pid in family:
            family += children_of(pid)
        consumer.kill()
    assert len(family) >= 4  # The consumer, the collector, its server and a worker.
    wait_until(lambda: not any(map(is_running, family)))


def test_the_example_learns(ipc):
    done = subprocess.run(
        [sys.executable, EXAMPLE, ipc], capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr
    scores = [float(line.split()[-1]) for line in done.stdout.splitlines()]
    assert scores[0] < 60 < 85 < scores[-1]  # Of 100.


@pytest.mark.filterwarnings("ignore::envwire.FaultWarning")
def test_batches_go_on_alike_through_faults_and_held_ones_stay(served):
    calm = served(groups=2)
    faults = [{"kind": "crash", "at": at, "generations": [at - 2]} for at in (2, 3, 4)]
    batches = served(options=MOCK | {"envs_per_worker": 2, "faults": faults}, groups=2, slots=5)
    held, first_ring = batches.take(), batches._ring
    before = copy_of(held)
    batches.take().release()
    take_all(calm)
    assert_same(play(batches, 12), play(calm, 12))
    assert_same(copy_of(held), before)
    assert batches._ring is not first_ring


def test_a_collector_of_another_version_is_refused(make, tmp_path, monkeypatch):
    monkeypatch.setattr("envwire.trainer.batches.collector.VERSION", 1)
    with ThreadPoolExecutor() as threads:
        threads.submit(envwire.serve_batches, make("mock", 4, **MOCK), tmp_path / "s")
        with pytest.raises(envwire.Error, match="Use the same envwire on both sides"):
            envwire.attach_batches(tmp_path / "s", connect_timeout_s=60)


def test_workers_write_the_batches_themselves(served, monkeypatch):
    batches = served(groups=2)
    take_all(batches)
    monkeypatch.setattr("envwire.client.preprocessing.observations.FrameStack.write", None)
    assert play(batches, 3)[-1][0]["obs"].any()


def test_workers_write_them_too_if_each_group_steps_before_the_next_is_taken(served, monkeypatch):
    batches = served(groups=2, slots=3)
    monkeypatch.setattr("envwire.client.preprocessing.observations.FrameStack.write", None)
    for turn in range(12):
        with batches.take() as batch:
            assert batch.group == turn % 2
            shown = batch.arrays().obs.any()
        batches.send(batch.group, np.ones(2, np.int64))
    assert shown


@pytest.mark.parametrize("slots", [1, 2, 3])
def test_groups_in_turn_give_the_same_batches_however_few_the_slots(served, slots):
    tight, roomy = served(groups=2, slots=slots), served(groups=2)
    for _ in range(12):
        with tight.take() as batch, roomy.take() as expected:
            assert_same(copy_of(batch), copy_of(expected))
            for each in (tight, roomy):
                each.send(batch.group, np.ones(2, np.int64))
