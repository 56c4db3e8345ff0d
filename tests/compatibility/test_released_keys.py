"""Keys from the release's `envwire keygen` still work. They are public, so they guard nothing."""

import shutil
from pathlib import Path

import pytest

import envwire
from envwire.testing import server_process


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    """The stored keys with the modes that `envwire keygen` gave them, which git does not keep."""
    folder = tmp_path_factory.mktemp("keys")
    shutil.copytree(Path(__file__).parent / "released_keys", folder, dirs_exist_ok=True)
    for secret in folder.glob("*.key_secret"):
        secret.chmod(0o600)
    return folder


@pytest.fixture(scope="module")
def locked(keys):
    """Start a daemon with the stored keys. Yield the arguments of `make`, except for `key`."""
    flags = ["--key", f"{keys}/test-only-server.key_secret"]
    flags += ["--allow-client", f"{keys}/test-only-client.key"]
    with server_process(*flags, bind="tcp://127.0.0.1:0") as daemon:
        yield {"address": daemon.address, "server_key": keys / "test-only-server.key"}


@pytest.mark.released_files
def test_released_keys_admit_the_allowed_client(keys, locked):
    key = keys / "test-only-client.key_secret"
    with envwire.make("mock", rewards=5, key=key, **locked) as pool:
        pool.reset()
        assert pool.step([0])[1].tolist() == [5]


def test_released_keys_keep_another_client_out(keys, locked):
    with pytest.raises(envwire.ConnectError) as refusal:
        envwire.make("mock", key=keys / "test-only-server.key_secret", **locked)
    assert refusal.value.code == envwire.ErrorCode.DENIED
