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


def test_a_program_that_ignores_sigchld_closes_in_silence():
    ignoring = "import signal; signal.signal(signal.SIGCHLD, signal.SIG_IGN)\n"
    assert_played_once_and_left_nothing(python("-c", ignoring + PLAY + "pool.close()"))


def test_a_program_that_ignores_sigchld_still_learns_how_a_worker_died():
    program = """
import signal, envwire
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
with envwire.make("mock", crash_at=1) as pool:
    pool.reset()
    pool.step([0])
"""
    assert "was killed by SIGKILL" in python("-c", program).stderr


def without_temporary_folders(program, runtime_dir):
    """Run it with all of Python's candidates read-only, the working directory included."""
    script = f"""
        for each in /tmp /var/tmp; do mount --rbind $each $each; mount -o remount,bind,ro $each
        done; mount -t tmpfs none /dev/shm; cd /proc
        XDG_RUNTIME_DIR={runtime_dir} XDG_CACHE_HOME=/dev/shm exec env -u TMPDIR -u TEMP -u TMP "$@"
    """
    apart = ["unshare", "--map-root-user", "--mount", "sh", "-ec", script, "sh"]
    return python("-c", program, prefix=apart)


def test_a_runtime_folder_is_all_that_a_pool_needs_to_write_in():
    colors = "from envwire.atari.console import palettes; palettes.of(pal=False)\n"
    assert_played_once_and_left_nothing(without_temporary_folders(colors + PLAY, "/dev/shm"))


def test_without_any_folder_for_sockets_the_error_says_so():
    told = without_temporary_folders(PLAY, "").stderr
    assert "ConnectError: Found no writable folder for sockets" in told.splitlines()[-1]
    assert told.count("Traceback") == 1


def test_a_server_that_dies_at_its_start_is_not_said_to_have_been_terminated(tmp_path):
    program = f"import sys, envwire; make = envwire.make; sys.path.insert(0, {str(tmp_path)!r})\n"
    (tmp_path / "zmq.py").write_text("import atexit, time; atexit.register(time.sleep, 0.2); 1 / 0")
    assert (
        "exited with status 1 before it was ready" in python("-c", program + "make('mock')").stderr
    )
