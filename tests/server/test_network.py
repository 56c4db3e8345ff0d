"""A daemon on another host. Needs iproute2, util-linux, and root or user namespaces."""

import json
import os
import tempfile

import pytest
from daemon_tools import python
from helpers import SUPPORT


@pytest.fixture(scope="module")
def found():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        env = {"XDG_RUNTIME_DIR": folder, "PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
        run = python(
            SUPPORT / "two_hosts.py",
            folder,
            prefix=["unshare", "--map-root-user", "--net"],
            env=os.environ | env,
        )
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout)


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
