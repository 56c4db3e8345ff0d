"""ROMs whose MD5 ALE does not know play as they do in ale-py."""

import hashlib
import random

import pytest
from helpers import ALL_GAMES, assert_same, play, random_actions
from interface_sweep import Both

import envwire
from envwire.atari import emulators
from envwire.atari.games.game import game_named, game_names
from envwire.atari.games.roms import bundled_roms

# One game for each kind of cartridge, and a PAL game. Pong loses its paddles, as it does in ALE.
SAMPLE = ["pong", "air_raid", "asterix", "elevator_action", "tutankham", "robotank", "pitfall2"]


def patched(game, path):
    """Write the game's ROM with one bit changed in an interrupt vector that it does not use."""
    image = bytearray(bundled_roms()[game].read_bytes())
    image[min(len(image), 4096) - (5 if game in ("backgammon", "star_gunner") else 1)] ^= 1 << 3
    path.write_bytes(image)
    return path


@pytest.mark.parametrize("game", game_names() if ALL_GAMES else SAMPLE)
def test_a_patched_rom_named_after_its_game_gives_ales_bytes(game, tmp_path):
    path = patched(game, tmp_path / f"{game}.bin")
    rom = emulators.load_rom(path)
    assert rom.game.md5 == hashlib.md5(path.read_bytes()).hexdigest() != game_named(game).md5
    Both(path, random_seed=0).play(150, random.Random(0))


def test_a_pool_takes_the_game_from_a_keyword_and_snapshots_name_the_real_image(make, tmp_path):
    path = patched("seaquest", tmp_path / "My Hack (v2).a26")
    with pytest.raises(envwire.UsageError, match="game='pong'"):
        make(path, address=None)
    ways = [{"emulator": "console"}, {"emulator": "ale"}]
    ours, theirs = (make(path, game="Seaquest", seed=0, address=None, **way) for way in ways)
    assert ours.config["workers"][0]["emulator"] == "console"
    actions = random_actions(ours, 30)
    assert_same(*([pool.reset(), *play(pool, actions)] for pool in (ours, theirs)))
    (snapshot,) = ours.clone_state()
    assert snapshot.identity == f"rom:{hashlib.md5(path.read_bytes()).hexdigest()}"
    theirs.restore_state(snapshot)
    assert_same(play(ours, actions), play(theirs, actions))
    with pytest.raises(envwire.SnapshotError, match="foreign"):
        make("seaquest").restore_state(snapshot)


def test_a_game_that_is_unknown_or_contradicts_the_md5_is_refused(tmp_path):
    with pytest.raises(envwire.UsageError, match=r"no game named 'pnog'.*pong"):
        emulators.load_rom(patched("pong", tmp_path / "hack.bin"), "pnog")
    with pytest.raises(envwire.UsageError, match="is pong, and not boxing"):
        emulators.load_rom(bundled_roms()["pong"], "boxing")


def test_a_cartridge_that_the_console_lacks_plays_on_ale(tmp_path):
    (path := tmp_path / "boxing.bin").write_bytes(bundled_roms()["boxing"].read_bytes() * 16)
    emulator = emulators.open_emulator(emulators.load_rom(path))
    assert emulator.kind == "ale"
    with pytest.raises(envwire.UsageError, match="Only ALE can play"):
        emulator.clone()
