"""thrust-rl's worker script over real pipes, beside ALE itself."""

import contextlib
import hashlib
import os
import shutil
import signal
import struct
import subprocess
import sys

import ale_py
import numpy as np
import pytest
from daemon_tools import LOOPBACK, command, connect

from envwire.atari.games.roms import bundled_roms
from envwire.protocol.keys import load_keys
from envwire.protocol.messages import Status
from envwire.server.keygen import write_key_pair
from envwire.testing import server_process
from envwire.thrust import atari_env

SCRIPT = os.path.join(os.path.dirname(atari_env.__file__), "worker.py")
OBS, STATE, ERROR = 0x81, 0x82, 0x83


class Client:
    """What thrust-rl's Rust client does. An Obs comes back with a hash for its pixels."""

    def __init__(self, process):
        self.process = process

    def send(self, request):
        self.process.stdin.write(struct.pack("<I", len(request)) + request)
        self.process.stdin.flush()

    def ask(self, request, expected):
        self.send(request)
        (length,) = struct.unpack("<I", self.process.stdout.read(4))
        reply = self.process.stdout.read(length)
        assert reply[0] == expected, reply[:300]
        return reply[1:]

    def obs(self, request):
        body = self.ask(request, OBS)
        assert len(body) == 10 + 210 * 160 * 3 * 4
        return (*struct.unpack_from("<BBfI", body), hashlib.md5(body[10:]).hexdigest())

    def error(self, request):
        return self.ask(request, ERROR).decode()

    def reset(self, seed=0):
        return self.obs(struct.pack("<BQ", 1, seed))

    def step(self, action):
        return self.obs(struct.pack("<Bi", 2, action))

    def clone(self):
        return self.ask(b"\x03", STATE)

    def restore(self, state):
        return self.obs(b"\x04" + state)


@contextlib.contextmanager
def worker(game, **variables):
    """The script is run by its path, from another folder, and must exit 0 at the end of input."""
    env = {k: v for k, v in os.environ.items() if k != "ALE_ROM_PATH"} | variables
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, SCRIPT, game], env=env, cwd="/", **pipes) as process:
        try:
            yield Client(process)
            process.stdin.close()
            assert (process.stdout.read(), process.wait(60)) == (b"", 0)
        finally:
            process.kill()


@pytest.fixture(scope="module")
def clients(tcp):
    with worker("breakout") as local, worker("breakout", ENVWIRE_ADDRESS=tcp) as bridged:
        yield {"local": local, "bridged": bridged}


@pytest.fixture(params=["local", "bridged"])
def client(request, clients):
    return clients[request.param]


@pytest.fixture(scope="module")
def game_in_ale():
    """A whole game of Breakout and two frames past its end: the actions, and each Obs."""
    ale = ale_py.ALEInterface()
    ale.setFloat("repeat_action_probability", 0.0)
    ale.loadROM(bundled_roms()["breakout"])
    ale.reset_game()

    def obs(reward):
        pixels = hashlib.md5(ale.getScreenRGB().astype("<f4").tobytes()).hexdigest()
        return (ale.game_over(), 0, reward, ale.lives(), pixels)

    rng, codes, actions, seen = np.random.default_rng(1), ale.getMinimalActionSet(), [], [obs(0)]
    while len(seen) < 3 or not seen[-3][0]:
        actions.append(int(rng.integers(len(codes))))
        seen.append(obs(ale.act(codes[actions[-1]])))
    assert any(reward for _, _, reward, _, _ in seen)
    return actions, seen


def test_a_whole_game_equals_ale_without_sticky_actions(client, game_in_ale):
    actions, expected = game_in_ale
    assert [client.reset(2**64 - 1), *map(client.step, actions)] == expected
    assert client.restore(client.clone()) == expected[-1]
    assert client.reset(7) == expected[0]


def test_a_restore_shows_the_screen_of_the_clone_here_and_in_another_worker(clients, game_in_ale):
    actions, expected = game_in_ale
    for source, target in [("local", "bridged"), ("bridged", "local")]:
        clients[source].reset()
        for action in actions[:30]:
            clients[source].step(action)
        state = clients[source].clone()
        for client in (clients[source], clients[target]):
            client.reset()
            assert client.restore(state) == expected[30] != expected[0]
            assert [client.step(action) for action in actions[30:50]] == expected[31:51]


def test_a_bad_request_is_an_error_that_changes_nothing_and_blames_no_rom(client, game_in_ale):
    actions, expected = game_in_ale
    client.reset()
    state = client.clone()
    foreign = state[:12] + bytes(16) + state[28:]
    restores = [b"\x04" + blob for blob in (b"", state[:-1], foreign)]
    for request in (b"", b"\x06", b"\x01abc", b"\x02", b"\x03x", *restores):
        assert "rom" not in client.error(request).lower()
    assert [client.step(action) for action in actions[:20]] == expected[1:21]


def test_an_action_outside_the_games_set_is_noop(client):
    def play(actions):
        client.reset()
        return [client.step(action) for action in (1, 2, 2, *actions * 5)]

    assert play([4, 5, -1, 2**31 - 1]) == play([0] * 4) != play([2] * 4)


def test_an_error_arrives_as_it_is_worded(tmp_path):
    address = f"ipc://{tmp_path}/from-nowhere"
    with worker("pong", ENVWIRE_ADDRESS=address) as client:
        assert f"Cannot reach {address}" in client.error(struct.pack("<BQ", 1, 0))


def test_a_missing_rom_answers_the_first_request_and_close_has_no_reply():
    with worker("no_such_game") as client:
        assert "rom" in client.error(struct.pack("<BQ", 1, 0))
        client.send(b"\x05")
        assert client.process.wait(60) == 0


def test_a_bridge_with_keys_and_its_own_rom_outlives_its_remote_worker(tmp_path, game_in_ale):
    actions, expected = game_in_ale
    server, own = (write_key_pair(tmp_path / name) for name in ("server", "client"))
    rom = shutil.copy(bundled_roms()["breakout"], tmp_path / "my copy.bin")
    keys = {"ENVWIRE_KEY": str(own[1]), "ENVWIRE_SERVER_KEY": str(server[0])}
    flags = ["--key", str(server[1]), "--allow-client", str(own[0])]
    with (
        server_process(*flags, bind=LOOPBACK) as daemon,
        worker("any", ENVWIRE_ADDRESS=daemon.address, ALE_ROM_PATH=str(rom), **keys) as client,
    ):
        seen = [client.reset(), *map(client.step, actions[:20])]
        with connect(daemon.address, load_keys(own[1], [server[0]])) as connection:
            (session,) = connection.ask(Status(), 60).status["sessions"]
        os.kill(session["workers"][0]["pid"], signal.SIGKILL)
        assert [*seen, *map(client.step, actions[20:40])] == expected[:41]


def opened(game, **environ):
    with contextlib.ExitStack() as cleanup:
        return atari_env.open_env(game, environ, cleanup).reset(0).lives


@pytest.mark.parametrize(("game", "file"), [("pong", "Pong.BIN"), ("mine", "mine.bin")])
def test_a_folder_in_ale_rom_path_comes_before_the_bundled_games(tmp_path, game, file):
    shutil.copy(bundled_roms()["breakout"], tmp_path / file)
    assert opened(game, ALE_ROM_PATH=str(tmp_path)) == 5  # Pong has no lives.


@pytest.mark.parametrize("place", ["", "absent", "junk.bin"])
def test_an_ale_rom_path_without_the_game_is_a_missing_rom(tmp_path, place):
    (tmp_path / "junk.bin").write_bytes(b"junk")
    with pytest.raises(atari_env.MissingRomError, match="rom"):
        opened("pong", ALE_ROM_PATH=str(tmp_path / place))


def test_a_game_with_another_screen_than_the_format_is_refused():
    with pytest.raises(ValueError, match="250 rows"):
        opened("air_raid")


def test_the_command_sets_the_variables_that_thrust_reads():
    show = command("thrust").stdout + 'printf "%s\\n" "$ATARI_PYTHON" "$ATARI_WORKER_SCRIPT"'
    printed = subprocess.run(["sh", "-c", show], capture_output=True, text=True, check=True).stdout
    assert printed.splitlines() == [sys.executable, SCRIPT]
