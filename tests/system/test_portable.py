"""The back end for systems other than Linux. `make portable` runs more of the tests on it."""

import inspect
import os
import re
import signal
import subprocess
import sys

import pytest
from daemon_tools import is_running
from helpers import SOURCE_FILES, SUPPORT, digest, play, random_actions, wait_until

from envwire.system import linux, linux_meters, posix, posix_meters

LINUX_ONLY = re.compile(
    r"memfd_create|\.eventfd|epoll|futex|pidfd|prctl|sched_[gs]et|\"/proc|\"/sys|os\.fork\(|MADV_"
    r"|F_SETPIPE|TCP_INFO|POLLRDHUP|MSG_NOSIGNAL|/dev/shm\""
)
PLAY = """
import os, signal, sys, warnings, envwire
from envwire.system import host
from helpers import digest, play, random_actions
assert host.__name__.endswith("posix")
warnings.simplefilter("ignore", envwire.FaultWarning)
pool = envwire.make("breakout", 3, seed=0, envs_per_worker=2)
actions = random_actions(pool, 200)
results = [pool.reset(), *play(pool, actions[:100])]
assert pool.config["stepper"] == "compiled"
os.kill(pool.worker_pids[0], signal.SIGKILL)
results += play(pool, actions[100:])
print(digest(results), *pool.worker_pids, flush=True)
sys.stdin.read()
"""


def public(module):
    named = {name: each for name, each in vars(module).items() if name[0] != "_"}
    own = {n: x for n, x in named.items() if getattr(x, "__module__", "") == module.__name__}
    constants = {name: () for name in named if name.isupper() and name != "IO"}
    return constants | {name: tuple(inspect.signature(x).parameters) for name, x in own.items()}


@pytest.mark.parametrize("pair", [(linux, posix), (linux_meters, posix_meters)])
def test_the_twins_offer_the_same(pair):
    assert public(pair[0]) == public(pair[1])


def test_no_other_module_calls_what_only_linux_has():
    paths = SOURCE_FILES
    found = {path.name for path in paths if LINUX_ONLY.search(path.read_text())}
    assert found == {"linux.py", "linux_forking.py", "linux_meters.py"}


def test_the_twin_gives_the_same_bytes_through_a_kill_and_leaves_nothing(make):
    pool = make("breakout", 3, seed=0)
    expected = digest([pool.reset(), *play(pool, random_actions(pool, 200))])
    env = os.environ | {"ENVWIRE_PORTABLE": "1", "PYTHONPATH": str(SUPPORT)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", PLAY], env=env, text=True, **pipes) as owner:
        found, *pids = owner.stdout.readline().split()
        assert found == expected
        os.kill(posix_meters.parents()[int(pids[0])], signal.SIGKILL)  # The template.
        wait_until(lambda: not any(is_running(int(pid)) for pid in pids), 10)
        owner.kill()


def test_the_meters_of_ps_agree_with_the_kernels():
    pid = os.getpid()
    assert posix_meters.parents()[pid] == os.getppid()
    assert posix_meters.cpu_seconds(pid) == pytest.approx(linux_meters.cpu_seconds(pid), abs=2)
    assert 0.9 < posix_meters.memory_bytes(pid) / linux_meters.memory_bytes(pid) < 5


@pytest.mark.parametrize("triple", ["arm64-apple-macosx14.0.0", "x86_64-apple-macosx14.0.0"])
def test_generated_code_can_be_written_for_macos(triple):
    from envwire.atari.pixels import kernel
    from envwire.native import jit, library

    exports = {kernel._update: (kernel.Canvas, bytes, bytes, bytes)}
    code = jit.compile_module(lambda module: library.write(exports, module), triple)
    assert code[:4] == b"\xcf\xfa\xed\xfe"  # Mach-O.


def test_on_windows_the_import_names_wsl():
    code = "import sys, numpy; sys.platform = 'win32'; import envwire"
    assert b"in WSL 2" in subprocess.run([sys.executable, "-c", code], capture_output=True).stderr
