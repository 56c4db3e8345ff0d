import contextlib
import socket
import stat
import struct
import sys
import threading
import time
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
    mock_pool,
)
from format1_console import clone_in_format_1
from helpers import wait_until

import envwire
from envwire.atari import emulators
from envwire.atari.console.states import format1
from envwire.atari.games import roms
from envwire.protocol import codec, limits
from envwire.protocol import messages as m
from envwire.protocol.addresses import parse_address
from envwire.protocol.errors import ConnectError, DeniedError, Error, SnapshotError, UsageError
from envwire.protocol.keys import load_keys
from envwire.server.keygen import write_key_pair
from envwire.testing import server_process
from envwire.workers.backends.catalog import Catalog

MIB = 1 << 20
MOCK = m.Open(envs=[m.EnvSpec(kind="mock", name="mock")], observe="ram")
# ZeroMQ sends no part of a message before the last, so these tests speak ZMTP 3.0 themselves.
READY = b"\x05READY\x0bSocket-Type\0\0\0\x06DEALER"
GREETING = b"\xff" + bytes(8) + b"\x7f\x03\0NULL" + bytes(48) + bytes([4, len(READY)]) + READY
PARTS = {
    "large parts": b"\x03" + struct.pack(">Q", MIB) + bytes(MIB),
    "empty parts": b"\x01\0" * (MIB // 2),
}


@pytest.fixture(scope="module")
def daemon():
    flags = ["--allow", "mock", "--allow", "FrozenLake-*", "--max-worker-memory", "1500"]
    flags += ["--allow-option", "is_slippery", "--allow-attribute", "nrow"]
    with server_process(*flags, bind=LOOPBACK) as running:
        yield running


@contextlib.contextmanager
def own_worker(address, keys=None, envs=1):
    with connect(address, keys) as server:
        launched = server.ask(m.Launch(workers=[m.Order(envs=envs)]), PATIENCE_S)
        (lease,) = launched.workers
        yield f"tcp://127.0.0.1:{lease.port}", launched.session, lease.pid


def resident(pid, field="VmRSS"):
    return int(Path(f"/proc/{pid}/status").read_text().split(f"{field}:")[1].split()[0]) * 1024


def shake_hands(connection):
    connection.settimeout(PATIENCE_S)
    connection.sendall(GREETING)
    heard = b""
    while b"READY" not in heard:
        heard += connection.recv(200) or pytest.fail("The peer hung up.")


def is_cut_off(connection, parts):
    """Send one message that never ends, up to a size that the machine can bear."""
    shake_hands(connection)
    try:
        for _ in range(2000 if parts == "large parts" else 60):
            connection.sendall(PARTS[parts])
    except ConnectionError:
        return True
    return False


def dial(address):
    return socket.create_connection(("127.0.0.1", parse_address(address).port))


@pytest.mark.parametrize("parts", PARTS)
def test_endless_message_is_cut_off_by_a_daemon_that_serves_on(daemon, parts):
    with mock_pool(daemon.address) as bystander, dial(daemon.address) as flood:
        assert is_cut_off(flood, parts)
        assert_steps(bystander)
        assert_serves(daemon.address)
    assert "its backlog is past" in daemon.log()


def test_endless_message_is_cut_off_by_a_worker_and_its_memory_is_returned(daemon):
    with own_worker(daemon.address) as (address, token, pid), connect(address) as owner:
        owner.ask(MOCK, PATIENCE_S, token)
        before = resident(pid)
        with dial(address) as flood:
            assert is_cut_off(flood, "large parts")
        owner.ask(m.Ping(), PATIENCE_S, token)
        wait_until(lambda: resident(pid) < before + 50 * MIB)


def test_endless_message_is_cut_off_by_a_client():
    with socket.create_server(("127.0.0.1", 0)) as server:

        def flood():
            with server.accept()[0] as connection:
                is_cut_off(connection, "large parts")

        thread = threading.Thread(target=flood)
        thread.start()
        address = f"tcp://127.0.0.1:{server.getsockname()[1]}"
        with pytest.raises(ConnectError, match="sent more than"):
            envwire.make("mock", address=address, connect_timeout_s=PATIENCE_S)
        thread.join()


def test_traffic_that_is_read_never_counts_as_backlog(daemon):
    label = "x" * (MIB // 2)
    with connect(daemon.address) as client:
        token = client.ask(m.Launch(workers=[m.Order(envs=1)]), PATIENCE_S).session
        for _ in range(3 * limits.MAX_SERVER_BACKLOG_BYTES // len(label)):
            with pytest.raises(UsageError):
                client.ask(m.Launch(workers=[], label=label), PATIENCE_S, token)
        assert client.ask(m.Status(), PATIENCE_S).status["workers"] >= 1


def test_replies_that_nobody_reads_do_not_pile_up_in_a_worker(daemon):
    frames = np.zeros((1, 512, 512), np.uint8)
    spec, envs = m.EnvSpec(kind="mock", name="mock", options={"frames": frames}), list(range(4))
    requests = [m.Open(envs=[spec] * 4, observe="ram"), m.Reset(envs=envs, seeds=envs)]
    requests += [m.Render(envs=envs)] * 60  # 3 MB each.
    with own_worker(daemon.address, envs=4) as (address, token, pid), dial(address) as deaf:
        before = resident(pid)
        shake_hands(deaf)
        for id, request in enumerate(requests, 1):
            parts = codec.encode(request, id, token)
            for place, part in enumerate(parts, 1):
                deaf.sendall(struct.pack(">BQ", 2 + (place < len(parts)), len(part)) + part)
        received = 0
        while received < 59 * 4 * frames.size * 3:
            if not received:
                wait_until(lambda: resident(pid) > before + 9 * MIB)
                time.sleep(2)  # Ample for a worker that would run ahead.
            received += len(deaf.recv(4 * MIB)) or pytest.fail("The worker hung up.")
        assert resident(pid, "VmHWM") < before + 60 * MIB


def test_worker_cannot_allocate_past_the_operators_limit(tmp_path, monkeypatch):
    (tmp_path / "greedy.py").write_text(
        "import gymnasium, numpy\n"
        "gymnasium.register('Greedy-v0', lambda size: numpy.empty(size, 'u1'))\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    flags = ["--import", "greedy", "--allow", "Greedy-v0", "--allow-option", "size"]
    with server_process(*flags, "--allow", "mock", "--max-worker-memory", "200") as daemon:
        with pytest.raises(Error, match=r"MemoryError.*--max-worker-memory"):
            envwire.make("Greedy-v0", address=daemon.address, size=400 * MIB)
        with pytest.raises(UsageError, match="length of 'rewards'"):
            mock_pool(daemon.address, rewards=np.zeros(MIB, np.uint8))
        assert_serves(daemon.address)


def test_one_session_cannot_drive_or_end_anothers_worker(daemon):
    with (
        own_worker(daemon.address) as (address, token, _),
        own_worker(daemon.address) as (_, other, _),
        connect(address) as worker,
        connect(daemon.address) as server,
    ):
        worker.ask(MOCK, PATIENCE_S, token)
        for wrong in (b"", other):
            for request in (MOCK, m.Reset(envs=[0], seeds=[0]), m.Close()):
                with pytest.raises(DeniedError, match="another session"):
                    worker.ask(request, PATIENCE_S, wrong)
            for number in range(100):
                server.ask(m.Release(worker=number), PATIENCE_S, wrong)
        assert worker.ask(m.Ping(), PATIENCE_S, token) == m.Done()


def test_only_listed_envs_options_and_attributes_are_served(daemon):
    with envwire.make("FrozenLake-v1", address=daemon.address, is_slippery=False) as pool:
        assert pool.get_attr("nrow") == (4,)
        with pytest.raises(DeniedError, match="--allow-attribute"):
            pool.call("__class__")
        with pytest.raises(DeniedError, match="--allow-attribute"):
            pool.set_attr("ncol", 1)
        with pytest.raises(DeniedError, match="--allow-option"):
            pool.reset(options={"anything": 1})
    with pytest.raises(DeniedError, match="--allow-option"):
        envwire.make("FrozenLake-v1", address=daemon.address, map_name="8x8")
    for name in ("pong", "CartPole-v1"):
        with pytest.raises(DeniedError, match="not served"):
            envwire.make(name, address=daemon.address)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("gym", "this:CartPole-v1"),
        ("gym", "*"),
        ("callable", "this"),
        ("atari", str(roms.bundled_roms()["pong"])),
        ("atari", "../roms/pong"),
    ],
)
def test_a_clients_name_is_never_imported_or_opened(kind, name):
    spec = m.EnvSpec(kind=kind, name=name)
    with pytest.raises((DeniedError, UsageError)):
        Catalog(envs=("atari", "mock", "*")).build(spec, m.Open(envs=[spec]), 0)
    assert "this" not in sys.modules


def test_keys_guard_the_workers_ports_and_the_status(tmp_path):
    server, client, stranger = (write_key_pair(tmp_path / n) for n in ("s", "ok/c", "x"))
    flags = ["--key", str(server[1]), "--allow-client", str(tmp_path / "ok")]
    allowed = load_keys(client[1], [server[0]])
    with server_process(*flags, bind=LOOPBACK) as daemon:
        with own_worker(daemon.address, allowed) as (address, token, _):
            for keys in (None, load_keys(stranger[1], [server[0]])):
                with connect(address, keys) as intruder, pytest.raises(DeniedError):
                    intruder.ask(MOCK, PATIENCE_S, token)
            with connect(address, allowed) as owner:
                owner.ask(MOCK, PATIENCE_S, token)
        shown = command("status", daemon.address, "--key", client[1], "--server-key", server[0])
        assert "sessions 0" in shown.stdout


SAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "no indent or last newline": lambda text: text.replace("    ", "").strip().encode(),
    "tabs": lambda text: text.replace("    ", "\t").replace(" = ", "=").encode(),
    "latin-1 comment": lambda text: f"# J\xf6rg\n\n{text}".encode("latin-1"),
    "only the key's line": lambda text: "\n".join(text.splitlines()[2:]).encode("utf-8-sig"),
}


@pytest.mark.parametrize("way", SAVED)
def test_key_files_are_read_as_people_save_them(tmp_path, way):
    public, secret = write_key_pair(tmp_path / "my key")
    expected = load_keys(secret, [public])
    for path in (public, secret):
        path.write_bytes(SAVED[way](path.read_text()))
    assert load_keys(secret, [tmp_path]) == expected


def test_wrong_key_files_are_named_and_keygen_replaces_nothing(tmp_path):
    public, secret = write_key_pair(tmp_path / "a")
    assert stat.S_IMODE(secret.stat().st_mode) == 0o600
    keys = load_keys(secret, [public])
    with pytest.raises(UsageError, match="exists"):
        write_key_pair(tmp_path / "a.key")
    assert load_keys(secret, [public]) == keys
    assert keys.secret.decode() not in repr(keys)
    with pytest.raises(UsageError, match="key_secret"):
        load_keys(public, [public])
    with pytest.raises(UsageError, match="Cannot read"):
        load_keys(secret, [tmp_path / "b.key"])
    other = load_keys(write_key_pair(tmp_path / "c")[1], [public])
    secret.write_bytes(secret.read_bytes().replace(keys.secret, other.secret))
    with pytest.raises(UsageError, match="do not belong together"):
        load_keys(secret, [public])


@pytest.mark.parametrize(
    ("game", "section", "place", "value"),
    [
        ("pong", b"System", -3, 2**31 - 1),  # Within the name's length and the name.
        ("pong", b"System", 0, -1),
        ("pong", b"System", 1, 2**30),
        ("pong", b"M6502Low", 6, 1),  # No boolean.
        ("pong", b"M6532", 0, 100_000),
        ("pong", b"TIA", 2, 2**30),
        ("pong", b"TIA", 3, -(2**30)),
        ("pong", b"TIA", 30, 255),
        ("pong", b"TIA", 41, 30_000),
        ("asterix", b"CartridgeF8", 0, 9),
        ("elevator_action", b"CartridgeF8SC", 1, 100_000),
        ("pitfall2", b"CartridgeDPC", 20, 60_000),
    ],
)
@pytest.mark.parametrize("kind", ["console", "ale"])
def test_forged_emulator_state_is_refused_before_ale_parses_it(kind, game, section, place, value):
    console = emulators.open_emulator(emulators.load_rom(roms.bundled_roms()[game]), kind)
    console.restart(fresh=True)
    sound = clone_in_format_1(console)
    forged = bytearray(sound)
    struct.pack_into("<i", forged, sound.index(section) + len(section) + 4 * place, value)
    pixels = np.frombuffer(sound[-4 - 2 * 210 * 160 : -4], np.uint8)
    forged[-4:] = format1._checksum(bytes(forged[: -4 - pixels.size]), pixels)
    with pytest.raises(SnapshotError, match="out of range"):
        console.restore(bytes(forged))
    assert clone_in_format_1(console) == sound
