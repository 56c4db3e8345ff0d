"""What Linux shows of a pool's memory."""

import contextlib
import os
import re
import resource
import threading
import warnings
from pathlib import Path

import numpy as np
import pytest
from helpers import SOURCE_FILES, assert_same, play, random_actions

from envwire.steppath.ring import BlockLayout, Ring

MB = 1 << 20
BIG = {"seed": 0, "screen_size": None, "frame_stack": 8, "envs_per_worker": 8}  # 2 MB for 8 envs.


def maps_of(pid):
    return Path(f"/proc/{pid}/maps").read_text()


def test_a_result_lies_where_the_worker_wrote_it(make):
    pool = make("mock", 4, envs_per_worker=2)
    pool.reset()
    obs = pool.step([0] * 4)[0]
    start = f"{obs.ctypes.data:x}-"
    (line,) = (line for line in maps_of("self").splitlines() if line.startswith(start))
    assert "envwire-batches" in line
    assert line.split()[4] in maps_of(pool.worker_pids[0]).split()


@pytest.mark.parametrize("place", ["client", "worker"])
def test_no_compile_loads_no_compiler(make, place, monkeypatch):
    monkeypatch.setenv("ENVWIRE_NO_COMPILE", "1")
    pool = make("seaquest", address=None, preprocess_at=place)
    pool.reset()
    assert "llvmlite" not in maps_of(pool.worker_pids[0])


def ring_mappings():
    """Return the address range and the inode of each mapping of a ring."""
    lines = [line.split() for line in maps_of("self").splitlines() if "envwire-batches" in line]
    return [(range(*(int(end, 16) for end in line[0].split("-"))), line[4]) for line in lines]


def fork():
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        if not (child := os.fork()):
            os._exit(0)
    os.waitpid(child, 0)


@contextlib.contextmanager
def address_space_left(size):
    before = resource.getrlimit(resource.RLIMIT_AS)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


@pytest.mark.parametrize("forks", [False, True])
def test_a_kept_result_holds_only_its_own_batch(make, forks):
    pool = make("mock", 8, **BIG)
    pool.reset()
    trajectory = [pool.step(actions)[0] for actions in random_actions(pool, 12)]
    kept, expected, batch_bytes = trajectory[5][0], trajectory[5][0].copy(), trajectory[5].nbytes
    with open(os.dup(pool._core.stepper.memory.ring().pages.descriptor)) as file:
        assert os.fstat(file.fileno()).st_blocks * 512 >= 12 * batch_bytes
        if forks:
            fork()
            pool.step([0] * 8)
        else:
            pool.close()
        del trajectory
        status = os.fstat(file.fileno())
    assert status.st_blocks == 0
    (mapped,) = (span for span, inode in ring_mappings() if inode == str(status.st_ino))
    assert len(mapped) < batch_bytes + resource.getpagesize()
    assert_same(kept, expected)
    del kept
    assert str(status.st_ino) not in dict(ring_mappings()).values()


def test_retiring_copies_only_the_rows_that_were_lent():
    def anonymous_bytes():
        return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10

    ring = Ring(BlockLayout({"obs0": ("uint8", (64, MB // 4))}), 4, shared=True)
    kept = [ring.lend(1).leaves[0] for _ in range(4)]
    before = anonymous_bytes()
    ring.retire()
    assert anonymous_bytes() - before < 8 * MB
    assert not np.any(kept)


def test_retiring_loses_no_write_of_another_thread():
    ring = Ring(BlockLayout({"obs0": ("int64", (1, MB))}), 2, shared=True)
    (result,), done, rounds = ring.lend(1).leaves, threading.Event(), []

    def count():
        while not done.is_set():
            rounds.append(np.add(result, 1, out=result))

    (thread := threading.Thread(target=count)).start()
    ring.retire()
    done.set()
    thread.join()
    assert (result == len(rounds)).all()


def test_with_no_room_for_a_ring_results_are_copies_and_no_episode_is_lost(make, caplog):
    pool, plain = make("mock", 8, **BIG), make("mock", 8, preprocess_at="client", **BIG)
    plan = random_actions(pool, 6)
    plain.reset()
    expected = play(plain, plan)
    pool.reset()
    pool.clone_state()  # Loads the compiler, and maps no ring.
    with address_space_left(200 * MB):
        results = play(pool, plan[:2])
        fork()
        pool.send(plan[2])
        results.append((*pool.recv()[:4], expected[2][4]))
    fork()
    results += play(pool, plan[3:])
    assert_same(results, expected)
    assert [result[0].flags.owndata for result in results] == [True] * 3 + [False] * 3
    assert caplog.text.count("Raise `ulimit -v`") == 1


def test_no_descriptor_goes_to_pythons_mmap_which_flushes_the_disk_on_macos():
    paths = SOURCE_FILES
    assert not [path for path in paths if re.search(r"mmap\.mmap\((?!-1)", path.read_text())]
