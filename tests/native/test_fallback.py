"""Only a process that cannot run machine code falls back, and the pool says what runs."""

import json
import sys

import pytest
from daemon_tools import python

import envwire
from envwire.testing import server_process

USED = {"used": True, "fallback_reason": None}
UNUSED = {"used": False, "fallback_reason": None}
# As systemd's MemoryDenyWriteExecute does. Children inherit it.
FORBID = """
import ctypes
assert ctypes.CDLL(None).prctl(65, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
"""
PLAY = """
import envwire, json, sys, zlib
for _ in range(2):
    with envwire.make("pong", 2, seed=0, address=sys.argv[1] or None) as pool:
        pool.reset()
        sums = [zlib.crc32(pool.step([2, 3])[0].tobytes()) for _ in range(30)]
print(json.dumps([pool.config, sums]))
"""
on_linux = pytest.mark.parametrize("forbid", [FORBID] * (sys.platform == "linux"), ids=["mdwe"])


def play(address="", before=""):
    """Make two pools in a new process. Return a config, its frames' checksums, and the log."""
    done = python("-c", before + PLAY, address)
    assert done.returncode == 0, done.stderr
    return *json.loads(done.stdout), done.stderr.splitlines()


@pytest.fixture(scope="module")
def usual_sums(ipc):
    config, sums, log = play(ipc)
    assert (config["machine_code"], log) == (USED, [])
    return sums


def is_forbidden(described):
    return described["used"] is False and "executable memory" in described["fallback_reason"]


@on_linux
def test_without_executable_memory_ale_runs_with_one_line_of_log(forbid, usual_sums):
    config, sums, (line,) = play(before=forbid)
    assert sums == usual_sums
    assert "run on ALE" in line
    assert "in this process and the workers on this host, the system refuses executable" in line
    assert is_forbidden(config["machine_code"])
    assert [worker["emulator"] for worker in config["workers"]] == ["ale"] * 2
    assert all(is_forbidden(worker["machine_code"]) for worker in config["workers"])


@on_linux
@pytest.mark.parametrize("bind", [None, "tcp://127.0.0.1:0"])
def test_only_the_daemon_lacks_executable_memory(forbid, bind, usual_sums, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(forbid)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with server_process("--allow", "atari", bind=bind) as daemon:
        monkeypatch.undo()
        config, sums, (line,) = play(daemon.address)
        assert "executable" not in daemon.log()
    assert sums == usual_sums
    assert "run on ALE" in line
    assert "this process" not in line
    assert (config["machine_code"], config["stepper"]) == (UNUSED, "reference")
    assert "executable memory" in config["stepper_reason"]
    assert all(is_forbidden(worker["machine_code"]) for worker in config["workers"])


@on_linux
@pytest.mark.parametrize("daemon", ["ipc", "tcp"])
def test_only_the_client_lacks_executable_memory(forbid, daemon, usual_sums, request):
    config, sums, (line,) = play(request.getfixturevalue(daemon), forbid)
    assert sums == usual_sums
    assert line.startswith("Steps are slower without machine code: in this process, the system")
    assert is_forbidden(config["machine_code"])
    assert [(w["emulator"], w["machine_code"]) for w in config["workers"]] == [
        ("console", USED)
    ] * 2


def test_a_client_without_llvmlite_says_so(ipc, usual_sums):
    config, sums, (line,) = play(ipc, "import sys; sys.modules['llvmlite'] = None")
    assert sums == usual_sums
    assert "llvmlite cannot be loaded" in config["machine_code"]["fallback_reason"]
    assert config["machine_code"]["fallback_reason"] in line


def test_switching_machine_code_off_is_shown_but_not_logged(monkeypatch, caplog):
    monkeypatch.setenv("ENVWIRE_NO_COMPILE", "1")
    with envwire.make("pong", 1) as pool:
        (worker,) = pool.config["workers"]
        off = {"used": False, "fallback_reason": "ENVWIRE_NO_COMPILE is set"}
        assert (pool.config["machine_code"], worker["machine_code"]) == (off, off)
        assert (pool.config["emulator"], worker["emulator"]) == ("console", "ale")
    assert not caplog.records


@pytest.mark.parametrize(
    ("env", "options", "emulator", "client", "worker"),
    [
        ("pong", {}, "console", USED, USED),
        ("pong", {"emulator": "ale"}, "ale", USED, USED),
        ("pong", {"emulator": "ale", "preprocess_at": "client"}, "ale", USED, UNUSED),
        ("mock", {"obs_type": "ram", "preprocess_at": "client"}, None, UNUSED, UNUSED),
        ("CartPole-v1", {}, None, USED, USED),
        ("CartPole-v1", {"transport": "zmq"}, None, USED, USED),
    ],
)
def test_config_shows_what_runs(make, env, options, emulator, client, worker):
    config = make(env, 1, **options).config
    assert config["machine_code"] == client
    assert [(w["emulator"], w["machine_code"]) for w in config["workers"]] == [(emulator, worker)]


def test_a_bug_in_a_code_generator_raises(make, monkeypatch):
    monkeypatch.setitem(sys.modules, "envwire.client.preprocessing.compiled_pipeline", None)
    with pytest.raises(ImportError, match="compiled_pipeline"):
        make("mock", 1)


def test_a_bug_in_the_pixel_kernel_raises(ipc):
    script = "import sys, envwire; sys.modules['envwire.atari.pixels.code'] = None\n"
    script += "envwire.make('mock', 1, address=sys.argv[1], preprocess_at='client').reset()"
    done = python("-c", script, ipc)
    assert done.stderr.splitlines()[-1].startswith("ModuleNotFoundError: import of envwire.atari")
