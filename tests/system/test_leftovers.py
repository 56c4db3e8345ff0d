"""Short runs of the scripts behind `make kills` and `make soak`, and tight system limits."""

import os
import tempfile

from daemon_tools import python
from helpers import ROOT

SCRIPTS = ROOT / "scripts"
MANY = """
import os, resource, sys, envwire
count, soft, hard = map(int, sys.argv[1:])
resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
try:
    pool = envwire.make("mock", count, on_fault="raise", connect_timeout_s=60)
except envwire.Error as error:
    sys.exit(f"refused: {error}")
with pool:
    pool.reset(seed=0)
    rewards = pool.step([0] * count)[1]
    shm = os.statvfs("/dev/shm")
    print(rewards.sum(), len(set(pool.worker_pids)), shm.f_blocks * shm.f_frsize >> 20)
    print(*{worker["transport"] for worker in pool.config["workers"]})
"""


def test_nothing_outlives_a_kill_of_trainer_server_or_both():
    run = python(SCRIPTS / "kills.py", "--rounds", 1, "--game", "mock")
    assert run.returncode == 0, run.stdout + run.stderr


def test_memory_and_descriptors_stay_flat():
    run = python(SCRIPTS / "soak.py", "--steps", 4000, "--cycles", 10, "--game", "mock")
    assert run.returncode == 0, run.stdout + run.stderr


def test_256_workers_share_memory_with_a_small_dev_shm_and_a_low_soft_limit_on_files():
    mount = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
    small_shm = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    with tempfile.TemporaryDirectory(dir="/tmp") as runtime:
        env = os.environ | {"XDG_RUNTIME_DIR": runtime}
        run = python("-c", MANY, 256, 64, 1024, prefix=small_shm, env=env)
    assert run.stdout.split() == ["256.0", "256", "64", "shared_memory"], run.stderr


def test_low_hard_limit_on_files_is_named():
    run = python("-c", MANY, 256, 128, 128)
    assert run.stderr.startswith("refused:")
    assert "the hard limit is 128" in run.stderr
