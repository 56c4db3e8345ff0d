"""Compiles a game's translation (its ROM as native code), caches it, and installs it on a board."""

from __future__ import annotations

import numpy as np

from envwire.atari.console.board import Board
from envwire.atari.console.driver import board_of
from envwire.atari.console.translator import blocks, discovery, profile
from envwire.atari.games.game import Game
from envwire.native import jit, sources

_VERSION = sources.fingerprint(__name__)
_HOT_PER_FRAME = 4  # An instruction that runs this often per frame is optimized for speed.


def cache_name(game: Game) -> str:
    """Return the name of the game's translation in the cache on disk."""
    return jit.cache_name(game.name, _version_for(game))


def compiled(game: Game, image: bytes) -> bytes:
    """Return the game's translation as an object file. Without a cached one, this takes seconds."""
    return jit.object_file(
        game.name, _version_for(game), lambda module: writer(game, image)(module)
    )


def _version_for(game: Game) -> bytes:
    """Return what a translation depends on, besides the game's name."""
    return _VERSION + f"{game.md5} {game.seats} {game.default_mode}".encode()


def writer(game: Game, image: bytes) -> jit.Writer:
    """Profile a game, and return a function that generates its translation in an LLVM module."""
    visits = profile.of_random_play(game, image)
    return writer_for(board_of(game, image), visits, _HOT_PER_FRAME * profile.FRAMES)


def writer_for(board: Board, visits: np.ndarray, hot: int) -> jit.Writer:
    """Like `writer`, for a given profile. Code run at least `hot` times is optimized for speed."""
    regions = discovery.discover(board, visits)
    return lambda module: blocks.write(module, board, regions, hot)


def install(board: Board, code: bytes) -> None:
    """Load a translation. Every console on this board runs it from its next frame on."""
    address_of = jit.link(code)
    board.translation, board.compiled_rules = address_of("run"), address_of("rules")
