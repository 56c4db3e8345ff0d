"""`envwire.ray` on a real cluster. Needs iproute2, util-linux, and root or user namespaces."""

import json
import os
import sys
import tempfile
from pathlib import Path

import pytest
import two_nodes
from daemon_tools import python
from helpers import digest, play

import envwire
import envwire.ray

# No address outside can be reached from there, and all of Ray's processes end with the script.
APART = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]


@pytest.fixture(scope="module")
def found():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        env |= dict.fromkeys(("HOME", "XDG_RUNTIME_DIR", "RAY_TMPDIR"), folder)
        env["PATH"] += ":/usr/sbin:/sbin"
        env["PYTHONPATH"] = os.path.dirname(two_nodes.__file__)
        run = python(two_nodes.__file__, folder, prefix=APART, env=env)
        assert run.returncode == 0, run.stderr
        return json.loads(Path(folder, "found.json").read_text())


def test_the_bytes_equal_a_local_runs_through_kills_and_a_removed_node(found, make):
    pool = make("breakout", 3, seed=5)
    assert found["on ray"] == digest([pool.reset(), *(play(pool, a) for a in two_nodes.ACTIONS)])


def test_each_node_gets_one_server_and_a_thread_for_each_reserved_cpu(found):
    assert found["start"]["on second"] == [True, True, False]
    assert [(each["envs"], each["threads"]) for each in found["workers"]] == [(2, 2), (1, 1)]
    addresses = {worker["address"] for worker in found["workers"]}
    assert [address.rpartition(":")[0] for address in addresses] == ["tcp://127.0.0.1"] * 2


def test_a_killed_server_or_actor_is_restarted_on_its_node(found):
    for stage, recoveries in [("server killed", 1), ("actor killed", 2)]:
        assert found[stage]["on second"] == [True, True, False]
        assert found[stage]["recoveries"] == recoveries


def test_the_envs_of_a_removed_node_move_to_the_other(found):
    assert found["node removed"]["on second"] == [False] * 3
    assert found["node removed"]["recoveries"] == 3


def test_a_node_that_replaces_a_lost_one_or_joins_takes_its_share(found):
    assert found["node added"]["on second"] == [True, True, False]
    assert found["grown"] == [2, 3, True]


def test_each_actor_has_a_fresh_key_and_admits_no_stranger(found):
    assert len({*found["start"]["server keys"], *found["actor killed"]["server keys"]}) == 3
    assert found["stranger"].startswith("DeniedError")


def test_cpus_are_reserved_until_the_pool_closes(found):
    assert "has a free CPU" in found["full"]
    assert (found["free after the example"], found["free after close"]) == (3, 3)
    assert found["left running"] == []


def test_no_cluster_is_started_unasked(found):
    assert "ray.init" in found["before init"]


@pytest.mark.parametrize(
    ("envs", "most", "expected"),
    [
        (1, None, {"big": 1}),
        (5, None, {"big": 3, "small": 2}),
        (99, None, {"big": 8, "small": 2}),
        (99, 3, {"big": 3, "small": 2}),
    ],
)
def test_no_more_cpus_are_reserved_than_there_are_envs(envs, most, expected):
    assert envwire.ray.plan_cpus({"head": 0, "small": 2, "big": 8}, envs, most) == expected


def test_without_ray_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(envwire.Error, match=r"the extra 'ray' with: pip install 'ray[<>]"):
        envwire.ray.make("mock")
