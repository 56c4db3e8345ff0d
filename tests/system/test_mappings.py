"""What Linux shows of a pool's memory."""

from pathlib import Path

import pytest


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
