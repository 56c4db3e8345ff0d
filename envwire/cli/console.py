"""The commands `envwire compile` and `envwire verify`, which work on the console emulator."""

import concurrent.futures
import functools
import importlib.util
import multiprocessing
import os
import platform
import sys
from collections.abc import Callable, Iterator
from typing import Annotated, TypeVar

import rich.console
import rich.progress
import typer

from envwire.atari import emulators
from envwire.atari.games import multi_agent, roms
from envwire.atari.games.rom_file import Rom
from envwire.native import disk_cache
from envwire.native.settings import fallback_reason
from envwire.protocol import checks
from envwire.protocol.errors import Error, UsageError, suggest
from envwire.system import extras, host, machine

T = TypeVar("T")
Games = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[GAME]...",
        help="Names (pong; pong_v3 for two players) or paths of ROMs. Default: all games.",
    ),
]
Jobs = Annotated[int | None, typer.Option(help="Processes to use. Default: one for each core.")]


def compile(games: Games = None, jobs: Jobs = None) -> None:
    """Translate games to machine code now, so that they start at full speed. Takes seconds each."""
    chosen = _chosen_roms(games)
    if (folder := disk_cache.cache_folder()) is None:
        raise UsageError(
            "There is no cache to fill: its folder cannot be made, or others may write to it. Set "
            "XDG_CACHE_HOME to a folder of your own."
        )
    if not all(_map_in_processes(_compile, chosen, jobs, "Compiling")):
        raise UsageError(f"Cannot write to {folder}. Free some space, or set XDG_CACHE_HOME.")
    print(f"{_count(len(chosen))} in {folder}")


def verify(
    games: Games = None,
    frames: Annotated[int, typer.Option(help="Frames of random play in each game.")] = 2_000,
    seed: Annotated[int, typer.Option(help="Seed of the random actions.")] = 0,
    mode: Annotated[int | None, typer.Option(help="Game mode. Default: each game's own.")] = None,
    difficulty: Annotated[int | None, typer.Option(help="Game difficulty. Default: 0.")] = None,
    trace: Annotated[
        bool, typer.Option("--trace", help="List the instructions that lead to each difference.")
    ] = False,
    jobs: Jobs = None,
) -> None:
    """Play envwire's console and ALE side by side, and report the first difference in each game."""
    chosen = _chosen_roms(games)
    if not games and importlib.util.find_spec("multi_agent_ale_py") is None:
        print(f"The games for several players are left out. {extras.remedy('pettingzoo')}")
        chosen = [rom for rom in chosen if rom.name not in multi_agent.envs()]
    checks.integer("--frames", frames, 1, 10**9)
    if (mode, difficulty) != (None, None):
        chosen = _of_one_player(chosen)
    if trace:
        _check_can_trace()
    versions = (f"{name} {machine.version_of(name)}" for name in ("envwire", "ale-py", "llvmlite"))
    print(f"{', '.join(versions)}, on {platform.machine()}; seed {seed}")
    print("Compared: RAM, screen, reward, lives, frame number and game over.")
    print("In the interpreter and the translation, each with and without skipped drawing.")
    work = functools.partial(_verify, frames, seed, mode, difficulty, trace)
    equal = 0
    for same, line in _map_in_processes(work, chosen, jobs, "Playing"):
        equal += same
        print(line, flush=True)
    print(f"{equal} of {_count(len(chosen))} equal")
    if equal < len(chosen):
        raise typer.Exit(1)


def _chosen_roms(games: list[str] | None) -> list[Rom]:
    """Return the ROMs that the arguments name, without duplicates; by default all games.

    The ROM of a game for several players is named after its PettingZoo env.
    """
    bundled, found = roms.bundled_roms(), {}
    known = [*bundled, *multi_agent.envs()]
    for given in ",".join(games or ()).split(",") if games else known:
        if (env := given.strip().casefold()) in multi_agent.envs():
            if rom := emulators.load_multi_agent_rom(env, {}):
                found[env] = rom._replace(name=env)
            continue
        name, path = roms.game_name(given), checks.path("The ROM", given)
        if name is None and not (given.strip() and os.path.exists(path)):
            raise UsageError(
                f"{given!r:.80} is neither a game nor a file.{suggest(given, known)} "
                "`envwire games` lists the games."
            )
        rom = emulators.load_rom(bundled[name] if name else path)
        if rom.game is not None:
            found[rom.md5] = rom
        elif games:
            raise UsageError(f"Only ALE can run {given!r:.80}. Leave it out.")
    if reason := fallback_reason():
        raise UsageError(f"The console is off, because {reason}. Fix that, and try again.")
    return list(found.values())


def _map_in_processes(
    work: Callable[[Rom], T], chosen: list[Rom], jobs: int | None, label: str
) -> Iterator[T]:
    """Yield `work(rom)` for each ROM in order, with a progress bar labeled `label`."""
    count = host.usable_cores() if jobs is None else checks.integer("--jobs", jobs, 1, 1024)
    stderr = rich.console.Console(stderr=True)
    context = multiprocessing.get_context(host.START_METHOD)
    bar = rich.progress.Progress(
        console=stderr,
        transient=True,
        disable=not stderr.is_terminal,
        redirect_stdout=sys.stdout.isatty(),
    )
    pool = concurrent.futures.ProcessPoolExecutor(min(count, len(chosen)), context)
    try:
        results = pool.map(work, chosen)
        with bar:
            yield from bar.track(results, len(chosen), description=label)
    except concurrent.futures.BrokenExecutor:
        raise Error("A process was killed or crashed. If memory ran out, lower --jobs.") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _compile(rom: Rom) -> bool:
    """Translate a game, and return whether the result is now in the cache on disk."""
    from envwire.atari.console.translator import translation

    game = rom.game
    assert game is not None
    return translation.compiled(game, rom.image) == disk_cache.stored(translation.cache_name(game))


def _verify(
    frames: int, seed: int, mode: int | None, difficulty: int | None, trace: bool, rom: Rom
) -> tuple[bool, str]:
    """Compare one game with ALE. Return whether they were equal, and the text to print."""
    from envwire.atari.console.translator import translation
    from envwire.atari.trace import explain
    from envwire.atari.verification import Comparison, DifferenceError
    from envwire.workers.backends.multi_agent import building

    game, reference = rom.game, None
    assert game is not None
    if game.seats > 1:  # Such a game has one mode, and its emulator cannot be traced.
        reference, trace = building.reference_emulator(rom.name, {}), False
    comparison = Comparison(rom, mode, difficulty, reference)
    comparison.add("interpreter", None)
    comparison.add("translation", translation.compiled(game, rom.image))
    try:
        comparison.play_randomly(frames, seed)
    except DifferenceError as difference:
        listing = f"\n{explain(rom, mode, difficulty, frames, seed)}" if trace else ""
        return False, f"{rom.name:23} {rom.md5}  DIFFERENT. {difference}{listing}"
    played = f"{comparison.frames:,} frames and {comparison.resets:,} resets"
    return True, f"{rom.name:23} {rom.md5}  equal in {played}"


def _of_one_player(chosen: list[Rom]) -> list[Rom]:
    if not (kept := [rom for rom in chosen if rom.name not in multi_agent.envs()]):
        raise UsageError("--mode and --difficulty are for games of one player. Leave them out.")
    return kept


def _check_can_trace() -> None:
    from envwire.atari.ale import ale_layout

    if not ale_layout.is_known_version():
        raise UsageError(
            f"--trace reads ALE's memory, and so needs ale-py {ale_layout.VERSION} on Linux. "
            "Install that version, or leave out --trace."
        )


def _count(games: int) -> str:
    return f"{games} game{'s' * (games != 1)}"
