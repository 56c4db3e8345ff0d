"""A daemon on another host. Needs iproute2, util-linux, and root or user namespaces."""

import json
import os
import tempfile

import pytest
from daemon_tools import python
from helpers import ROOT, SUPPORT


def run_apart(script):
    """Run a script in a network namespace of its own, and return the JSON that it prints."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        env = {"XDG_RUNTIME_DIR": folder, "PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
        env["PYTHONPATH"] = f"{SUPPORT}:{ROOT / 'scripts'}"
        run = python(
            SUPPORT / script,
            folder,
            prefix=["unshare", "--map-root-user", "--net"],
            env=os.environ | env,
        )
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout)


@pytest.fixture(scope="module")
def found():
    return run_apart("two_hosts.py")


def test_half_batches_over_a_link_with_delay_give_the_local_bytes():
    found = run_apart("slow_link.py")
    for delay_ms in (1, 10):
        digest, fastest_step_s = found[str(delay_ms)]
        assert digest == found["local"][0]
        assert fastest_step_s >= delay_ms / 1000  # The link really is slow.


def test_remote_run_equals_the_local_one_through_a_cut_link_and_a_restart(found):
    assert found["warned of cut"] > 0
    assert found["warned of restart"] > 0
    assert found["remote"] == found["local"]


def test_steps_cross_the_cable_encrypted(found):
    assert found["bytes heard"] > 84 * 84
    assert not found["plain text heard"]


@pytest.mark.parametrize("client", ["no key", "wrong key", "wrong server key"])
def test_client_without_the_right_keys_gets_no_env_and_a_clear_error(found, client):
    assert found[client].startswith("DeniedError")
    assert "server_key" in found[client]


def test_daemon_without_keys_does_not_listen_for_other_hosts(found):
    assert "--insecure" in found["keyless"]
