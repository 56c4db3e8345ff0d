import contextlib
import json
import os
import re
import signal
import socket
import stat
import subprocess
import sys
import urllib.request
from pathlib import Path

import numpy as np
import pytest
from daemon_tools import (
    LOOPBACK,
    PATIENCE_S,
    assert_serves,
    assert_steps,
    command,
    connect,
    is_running,
    mock_pool,
    stat_of,
    status_of,
)
from helpers import wait_until
from prometheus_client.parser import text_string_to_metric_families

import envwire
from envwire.cli import daemon as commands
from envwire.protocol import messages as m
from envwire.protocol.addresses import Address, parse_address
from envwire.protocol.errors import BusyError, ConnectError, Error, UsageError
from envwire.testing import server_process, worker_process, worker_thread
from envwire.workers import binding

HOSTILE_LABEL = '[red]x[/nope]\x1b[2J\nERROR forged"} 1'
CLIENT = """
import sys, envwire
pool = envwire.make("mock", 2, address=sys.argv[1], obs_type="ram", on_fault="raise")
pool.reset(seed=0)
print(*pool.worker_pids, flush=True)
for line in sys.stdin:
    print(pool.step([0, 0])[1].sum(), flush=True)
"""


@pytest.fixture(scope="module")
def running():
    flags = ["--max-envs", "6", "--max-sessions", "2", "--metrics", "0"]
    with server_process(*flags, bind=LOOPBACK) as daemon:
        yield daemon


@pytest.fixture
def daemon(running):
    wait_until(lambda: not status_of(running.address)["sessions"])
    return running


@contextlib.contextmanager
def client_process(address):
    with subprocess.Popen(
        [sys.executable, "-P", "-c", CLIENT, address],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as client:
        try:
            yield client, [int(pid) for pid in client.stdout.readline().split()]
        finally:
            client.kill()


def test_one_sessions_crash_and_close_leave_another_alone(daemon):
    with mock_pool(daemon.address, 2) as steady:
        pids = steady.worker_pids
        with mock_pool(daemon.address, 2, crash_at=1) as doomed:
            assert not set(doomed.worker_pids) & set(pids)
            with pytest.raises(Error, match="SIGKILL"):
                doomed.step([0, 0])
        assert_steps(steady)
        assert steady.worker_pids == pids


def test_limits_on_envs_and_sessions_refuse_clearly_and_free_up(daemon):
    with mock_pool(daemon.address, 4) as first:
        with pytest.raises(BusyError, match=r"limit of 6, with 4 in use.*--max-envs"):
            mock_pool(daemon.address, 3)
        with mock_pool(daemon.address), pytest.raises(BusyError, match="--max-sessions"):
            mock_pool(daemon.address)
        assert_serves(daemon.address, count=2)
        assert_steps(first)


def test_stopped_client_is_kept_and_dead_one_is_reclaimed(daemon):
    with client_process(daemon.address) as (client, workers):
        client.send_signal(signal.SIGSTOP)
        stopped_at = status_of(daemon.address)["uptime_s"]
        wait_until(lambda: status_of(daemon.address)["uptime_s"] > stopped_at + 3)
        client.send_signal(signal.SIGCONT)
        print(file=client.stdin, flush=True)
        assert client.stdout.readline().strip() == "2.0"
        os.kill(workers[0], signal.SIGSTOP)
    wait_until(lambda: not any(map(is_running, workers)))
    wait_until(lambda: "its client is gone" in daemon.log())


def test_status_counts_sessions_steps_memory_and_faults(daemon):
    with mock_pool(daemon.address, 3, raise_at=6, fault_envs=[0], on_fault="truncate") as pool:
        for _ in range(5):
            assert_steps(pool)
        with pytest.warns(RuntimeWarning):
            pool.step([0, 0, 0])
        report = json.loads(command("status", daemon.address, "--json").stdout)
        (session,) = report["sessions"]
        assert [worker["pid"] for worker in session["workers"]] == list(pool.worker_pids)
    assert (report["workers"], report["envs"], report["draining"]) == (3, 3, False)
    assert (session["steps"], session["faults"]) == (18, 1)
    assert report["memory_bytes"] > session["memory_bytes"] > 0
    assert f"pid {os.getpid()}" in session["client"]


def test_status_watch_reports_again_until_interrupted(daemon):
    watch = [sys.executable, "-P", "-m", "envwire", "status", daemon.address, "--watch", "--json"]
    with subprocess.Popen(
        watch,
        stdout=subprocess.PIPE,
    ) as watcher:
        first, second = (json.loads(watcher.stdout.readline()) for _ in range(2))
        watcher.send_signal(signal.SIGINT)
    assert second["uptime_s"] > first["uptime_s"]
    assert watcher.returncode == 0


def test_a_clients_text_stays_text_in_status_log_and_metrics(daemon):
    with connect(daemon.address) as client:
        client.ask(m.Launch(workers=[m.Order(envs=2)], label=HOSTILE_LABEL), PATIENCE_S)
        shown = command("status", daemon.address, env=os.environ | {"COLUMNS": "200"}).stdout
        url = re.search(r"Metrics at (http://127\.0\.0\.1:\S+)", daemon.log())[1]
        page = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url).read()
    escaped = HOSTILE_LABEL.replace("\x1b", r"\x1b").replace("\n", r"\n")
    assert escaped in shown
    assert escaped in daemon.log()
    samples = {f.name: f.samples for f in text_string_to_metric_families(page.decode())}
    assert [(s.labels["client"], s.value) for s in samples["envwire_session_envs"]] == [
        (escaped, 2)
    ]
    assert samples["envwire_workers"][0].value == 1


def test_sigterm_refuses_new_pools_serves_the_old_and_exits_zero():
    with server_process("--drain-timeout", "200") as daemon:
        path = Path(parse_address(daemon.address).path)
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        with mock_pool(daemon.address) as pool:
            daemon.process.terminate()
            wait_until(lambda: status_of(daemon.address)["draining"])
            with pytest.raises(BusyError, match="shutting down"):
                mock_pool(daemon.address)
            assert_steps(pool)
        assert daemon.process.wait(PATIENCE_S) == 0
        assert not list(path.parent.iterdir())


def test_worker_ports_stay_in_their_range_and_a_drain_has_a_deadline():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        first = probe.getsockname()[1]
    flags = ["--worker-ports", f"{first}-{first + 7}", "--drain-timeout", "0.5"]
    with server_process(*flags, bind=LOOPBACK) as daemon, connect(daemon.address) as client:
        with pytest.raises(BusyError, match="--worker-ports"):
            mock_pool(daemon.address, 9)
        assert status_of(daemon.address)["workers"] == 0
        leases = client.ask(m.Launch(workers=[m.Order(envs=1)] * 2), PATIENCE_S).workers
        assert all(first <= lease.port <= first + 7 for lease in leases)
        daemon.process.terminate()
        assert daemon.process.wait(PATIENCE_S) == 0
        assert not any(is_running(lease.pid) for lease in leases)


def test_killed_daemon_takes_its_workers_along_and_frees_its_address():
    with server_process() as daemon, connect(daemon.address) as client:
        (lease,) = client.ask(m.Launch(workers=[m.Order(envs=1)]), PATIENCE_S).workers
        template = int(stat_of(lease.pid)[1])
        os.kill(lease.pid, signal.SIGSTOP)
        daemon.process.kill()
        wait_until(lambda: not is_running(lease.pid) and not is_running(template))
        daemon.process.wait()
        with worker_thread(bind=daemon.address) as address:
            assert_serves(address)


def test_daemon_serves_on_after_an_unexpected_exception(tmp_path, monkeypatch):
    (tmp_path / "sabotage.py").write_text(
        "from envwire.server.status import StatusReporter\n"
        "from envwire.atari.pixels import reducer\n"
        "StatusReporter.report = reducer.warm_up = lambda *_: 1 / 0\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with server_process("--import", "sabotage") as daemon, connect(daemon.address) as client:
        for request in (m.Status(), m.Launch(workers=[m.Order(envs=1, reduces=True)])):
            with pytest.raises(Error, match="log"):
                client.ask(request, PATIENCE_S)
        assert daemon.log().count("ZeroDivisionError") == 2
        assert_serves(daemon.address)


def test_address_in_use_is_refused_and_its_holder_serves_on(daemon, ipc):
    refused = command("serve", "--bind", ipc)
    assert (refused.returncode, refused.stderr.count("\n")) == (1, 1)
    assert "in use" in refused.stderr
    with pytest.raises(ConnectError, match="in use"), worker_thread(bind=daemon.address):
        pass
    assert_serves(ipc)
    assert_serves(daemon.address)


def test_binding_never_replaces_a_file_or_another_programs_socket(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("notes").write_text("keep")
    with socket.create_server("other", family=socket.AF_UNIX):
        for name in ("notes", "other", "missing/folder"):
            with pytest.raises(ConnectError, match=name), binding.claimed(Address(path=name)):
                pass
    assert Path("notes").read_text() == "keep"
    assert sorted(os.listdir()) == ["notes", "other"]


def test_nobody_listening_fails_without_waiting_for_the_timeout(ipc):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        for address in (f"tcp://127.0.0.1:{reserved.getsockname()[1]}", f"{ipc}-none"):
            with pytest.raises(ConnectError, match="nobody is listening"):
                envwire.make("mock", address=address, connect_timeout_s=1000)


def test_worker_daemons_make_a_pool_that_equals_a_servers(make):
    def play(pool):
        steps = [pool.step([t % 6, 2])[0] for t in range(20) if t or pool.reset(seed=3)]
        return np.stack(steps)

    with worker_process("Pong", bind=LOOPBACK) as far, worker_thread("pong") as near:
        addresses = [far.address, near]
        for _ in range(2):  # They outlast their pools.
            with envwire.make(address=addresses, obs_type="ram") as pool:
                assert np.array_equal(play(pool), play(make("pong", 2, obs_type="ram")))
                with pytest.raises(BusyError, match="another pool"):
                    envwire.make(address=far.address)
        with pytest.raises(ConnectError, match="not served"):
            envwire.make("breakout", address=far.address)
        far.process.terminate()
        assert far.process.wait(PATIENCE_S) == 0


def test_worker_daemon_is_free_again_when_its_client_has_gone():
    opening = m.Open(envs=[m.EnvSpec(kind="mock", name="mock")], observe="ram")
    with worker_thread(bind=LOOPBACK) as address:
        with connect(address) as first:
            first.ask(opening, PATIENCE_S, b"first")

        def taken_over():
            with contextlib.suppress(BusyError), connect(address) as second:
                return second.ask(opening, PATIENCE_S, b"second").envs[0].name == "mock"

        wait_until(taken_over)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ({"worker_ports": "7000"}, "FIRST-LAST"),
        ({"worker_ports": "7001-7000"}, "FIRST-LAST"),
        ({"worker_ports": "7000-7001"}, "is for TCP"),
        ({"max_envs": 0}, "--max-envs"),
        ({"max_worker_memory": 1}, "--max-worker-memory"),
        ({"metrics": "many"}, "--metrics"),
        ({"allow": ["CartPol-v1"]}, "CartPole-v1"),
        ({"imports": ["no_such_module"]}, "no_such_module"),
        ({"key": Path("a.key_secret")}, "go together"),
    ],
)
def test_bad_flags_are_named_before_anything_starts(flags, named, monkeypatch):
    monkeypatch.setattr("envwire.server.daemon.serve", lambda *_: pytest.fail("It started."))
    with pytest.raises(UsageError, match=named):
        commands.serve(**flags)
