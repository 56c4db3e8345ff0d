"""What the tests of daemons share."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
from helpers import wait_until

import envwire
from envwire.client.inspection import workers_of
from envwire.client.transport.connection import Connection
from envwire.protocol import messages as m
from envwire.protocol.addresses import parse_address

LOOPBACK = "tcp://127.0.0.1:0"
PATIENCE_S = 60


def stat_of(pid):
    """Return the fields of /proc/PID/stat from the state on."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def state_of(pid):
    """Return the letter that ps shows on any POSIX system, or X for a process that has gone."""
    shown = subprocess.run(
        ["ps", "-o", "state=", "-p", str(pid)], stdout=subprocess.PIPE, text=True
    )
    return shown.stdout.strip()[:1] or "X"


def is_running(pid):
    return state_of(pid) not in "ZX"


def children_of(pid):
    return [
        int(n) for f in Path(f"/proc/{pid}/task").glob("*/children") for n in f.read_text().split()
    ]


def kill_server(pid, *pools):
    """Return once its workers have ended too: till then, they would still answer the pools."""
    workers = [w.pid for pool in pools for w in workers_of(pool) if w.server.welcome.pid == pid]
    assert workers
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not any(map(is_running, workers)))


def connect(address, keys=None):
    return Connection(parse_address(address), keys)


def status_of(address):
    with connect(address) as connection:
        return connection.ask(m.Status(), PATIENCE_S).status


def python(*arguments, prefix=(), **options):
    return subprocess.run(
        [*prefix, sys.executable, "-P", *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=280,
        **options,
    )


def command(*arguments, **options):
    return python("-m", "envwire", *arguments, **options)


def mock_pool(address, count=1, **options):
    """Return a pool that starts at once, hides no fault, and is reset."""
    pool = envwire.make(
        "mock", count, address=address, **{"obs_type": "ram", "on_fault": "raise"} | options
    )
    pool.reset(seed=0)
    return pool


def assert_steps(pool):
    assert pool.step(np.zeros(pool.num_envs, int))[1].tolist() == [1.0] * pool.num_envs


def assert_serves(address, **options):
    with mock_pool(address, **options) as pool:
        assert_steps(pool)
