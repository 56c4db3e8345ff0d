"""Runs pools on a Ray cluster of two nodes; test_ray.py starts it. Writes down its findings.

It needs a network namespace with nothing but loopback, and refuses to start in any other.
"""

import json
import math
import os
import re
import signal
import socket
import subprocess
import sys
import time
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
from daemon_tools import is_running, kill_server, stat_of
from helpers import ROOT, digest, play, wait_until

import envwire
import envwire.ray
from envwire.client.engine import balancer
from envwire.client.inspection import workers_of

SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, it makes Ray use loopback, and not ask for the route to a public address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "200",
}
NODE = {
    "node_ip_address": "127.0.0.1",
    "include_dashboard": False,
    "include_log_monitor": False,
    "no_monitor": True,
    "num_gpus": 0,
    "resources": {"TPU": 0},  # Ray asks a cloud's metadata server about any TPU that it finds.
    "object_store_memory": 80 << 20,
}
ACTIONS = np.random.default_rng(0).integers(4, size=(5, 50, 3))


def start_cluster(folder):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "Run this under `unshare --net`."
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    os.environ.update(SETTINGS)
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    # Even without a dashboard or usage reports, this process would probe for cloud metadata.
    with mock.patch("ray._private.node.Node.start_api_server"):
        cluster.add_node(num_cpus=1, temp_dir=f"{folder}/ray", **NODE)
    return cluster, cluster.add_node(num_cpus=2, **NODE)


def ancestors(pid):
    while pid := int(stat_of(pid)[1]):
        yield pid


def refusal(call, *arguments, **options):
    try:
        call(*arguments, **options).close()
    except envwire.Error as error:
        return f"{type(error).__name__}: {error}"


def grow(cluster):
    """Add a node while a pool runs. Return its hosts before and after, and whether it is exact."""
    with (
        envwire.ray.make("mock", 8, seed=0, envs_per_worker="auto") as pool,
        envwire.make("mock", 8, seed=0, envs_per_worker=8) as calm,
    ):
        seen = [[each.reset()] for each in (pool, calm)]
        cluster.add_node(num_cpus=1, **NODE)
        deadline, hosts = time.monotonic() + 60, [2]
        while hosts[-1] < 3 and time.monotonic() < deadline:
            for results, each in zip(seen, (pool, calm), strict=True):
                results.append(digest(each.step(np.ones(8, int))))
            hosts.append(len({worker["address"] for worker in pool.config["workers"]}))
            time.sleep(0.05)
    return hosts[1], hosts[-1], digest(seen[0]) == digest(seen[1])


def main(folder):
    cluster, second = start_cluster(folder)
    import ray

    found = {"before init": refusal(envwire.ray.make, "mock")}
    page = ROOT / "docs" / "clusters.md"
    (example,) = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    os.environ["RAY_ADDRESS"] = cluster.address
    exec(example, {})
    found["free after the example"] = ray.available_resources().get("CPU")

    raylet = second.all_processes["raylet"][0].process.pid
    pool = envwire.ray.make("breakout", 3, seed=5, envs_per_worker="auto")
    servers = [worker.server for worker in workers_of(pool)]

    def run(stage):
        seen.append(play(pool, ACTIONS[len(seen) - 1]))
        found[stage] = {
            "on second": [raylet in ancestors(pid) for pid in pool.worker_pids],
            "recoveries": pool.counters()["recoveries"],
            "server keys": [server.keys.trusted[0].decode() for server in servers],
        }

    seen = [pool.reset()]
    run("start")
    found["workers"] = pool.config["workers"]
    wait_until(lambda: not ray.available_resources().get("CPU"))
    found["full"] = refusal(envwire.ray.make, "mock")
    found["stranger"] = refusal(envwire.make, "mock", address=str(servers[0].address))

    kill_server(servers[0].welcome.pid, pool)
    run("server killed")

    server = servers[0].welcome.pid
    os.kill(next(ancestors(server)), signal.SIGKILL)
    wait_until(lambda: not is_running(pool.worker_pids[0]))
    run("actor killed")

    pids = pool.worker_pids
    cluster.remove_node(second, allow_graceful=False)
    wait_until(lambda: not is_running(pids[0]))
    run("node removed")

    raylet = cluster.add_node(num_cpus=2, **NODE).all_processes["raylet"][0].process.pid
    snapshots, deadline = pool.clone_state(), time.monotonic() + 90
    while raylet not in ancestors(pool.worker_pids[0]) and time.monotonic() < deadline:
        play(pool, ACTIONS[0])
        time.sleep(0.1)
    pool.restore_state(snapshots)
    run("node added")

    pids = [*pool.worker_pids, servers[-1].welcome.pid]
    pool.close()
    found["left running"] = [pid for pid in pids if is_running(pid)]
    found["free after close"] = ray.available_resources().get("CPU")
    found["grown"] = grow(cluster)
    found["on ray"] = digest(seen)
    Path(folder, "found.json").write_text(json.dumps(found))


if __name__ == "__main__":
    warnings.simplefilter("ignore", envwire.FaultWarning)
    balancer.REVIEW_S, balancer._LEAST_GAIN = 0.3, math.inf  # Only hosts matter here.
    balancer._PAUSE_PER_MOVE = 0
    main(sys.argv[1])
