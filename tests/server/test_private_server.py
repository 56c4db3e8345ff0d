import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

from daemon_tools import assert_steps, is_running, mock_pool, python, stat_of
from helpers import wait_until

PLAY = """
import envwire
print("top level")
pool = envwire.make("mock", 2, obs_type="ram")
pool.reset(seed=0)
print(pool.step([0, 1])[1].sum(), *pool.worker_pids)
"""


def assert_played_once_and_left_nothing(run):
    assert (run.returncode, run.stderr) == (0, "")
    first, second = run.stdout.splitlines()
    reward, *pids = second.split()
    assert (first, reward) == ("top level", "2.0")
    wait_until(lambda: not any(map(is_running, pids)))


def test_script_needs_no_main_guard_and_no_close(tmp_path):
    (tmp_path / "script.py").write_text(PLAY)
    assert_played_once_and_left_nothing(python(tmp_path / "script.py"))


def test_python_dash_c_works_after_torch_has_started_threads():
    warm = "import torch; torch.set_num_threads(2); x = torch.ones(512, 512); (x @ x).sum()\n"
    assert_played_once_and_left_nothing(python("-c", warm + PLAY))


def test_pool_outlives_the_thread_that_made_it():
    made = []
    thread = threading.Thread(target=lambda: made.append(mock_pool(None, 2)))
    thread.start()
    thread.join()
    wait_until(lambda: not Path(f"/proc/self/task/{thread.native_id}").exists())
    with made[0] as pool:
        pids = pool.worker_pids
        for _ in range(50):
            assert_steps(pool)
        assert all(map(is_running, pids))
    assert not any(map(is_running, pids))


def test_stopped_server_still_ends_with_its_owner():
    waiting = [sys.executable, "-u", "-P", "-c", PLAY + "input()"]
    with subprocess.Popen(waiting, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        owner.stdout.readline()
        worker = int(owner.stdout.readline().split()[1])
        server = int(stat_of(stat_of(worker)[1])[1])
        os.kill(server, signal.SIGSTOP)
        wait_until(lambda: stat_of(server)[0] == "T")
        owner.kill()
    wait_until(lambda: not is_running(server) and not is_running(worker))
