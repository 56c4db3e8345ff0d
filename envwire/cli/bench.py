"""`envwire bench`: parses the flags, and runs the benchmark in `envwire.bench`."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

Option = typer.Option


def bench(
    game: Annotated[
        list[str] | None,
        Option(
            help="Comma-separated Atari games, or a suite such as atari57; `envwire games` lists "
            "them. The sections throughput, large, deep, cleanrl, drop-in, two-players, recording, "
            "replay-buffer, single, tcp, remote, cores, "
            "games and planner play all of them, and the others only the first. Default: pong."
        ),
    ] = None,
    all_games: Annotated[bool, Option(help="Play all 104 games in the games section.")] = False,
    num_envs: Annotated[int, Option(help="Envs per pool in most sections.")] = 16,
    large_envs: Annotated[
        int, Option(help="Envs per pool where a section needs many. Some use a multiple.")
    ] = 64,
    envs_per_core: Annotated[int, Option(help="Envs per core in the scaling section.")] = 8,
    policy_ms: Annotated[float, Option(help="The policy section's delay per batch.")] = 2.0,
    slices: Annotated[int, Option(help="Timed slices for each contender.")] = 16,
    slice_seconds: Annotated[float, Option(help="The length of a slice.")] = 0.5,
    contenders: Annotated[
        list[str] | None,
        Option(
            help="What the throughput section compares, comma-separated: limit, emulator, "
            "gymnasium, ale, ale-async, envpool, envpool-async, envwire, envwire-auto, "
            "envwire-async. Default: all."
        ),
    ] = None,
    sections: Annotated[
        list[str] | None,
        Option(
            help="What to measure: throughput, large, deep, cleanrl, drop-in, two-players, "
            "recording, replay-buffer, policy, single, tcp, remote, "
            "cores, cartpole, gymnasium, planner, jax, batches, client, startup, footprint, "
            "scaling, games, reset, snapshot, recovery. Default: all."
        ),
    ] = None,
    tune: Annotated[
        bool, Option(help="Try several thread settings for each peer, and keep its fastest.")
    ] = True,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of tables.")] = False,
    save: Annotated[
        Path | None, Option(help="Also write the JSON to this file, after each section.")
    ] = None,
    plot: Annotated[Path | None, Option(help="Draw the throughput in this PNG file.")] = None,
) -> None:
    """Benchmark envwire against its peers. Needs an idle machine, and about a minute a section."""
    from envwire.atari.games.suites import SUITES
    from envwire.bench import plot as plotting
    from envwire.bench import report, run
    from envwire.bench.harness import contenders as known
    from envwire.bench.harness.settings import Settings, parse_choices
    from envwire.protocol.errors import UsageError
    from envwire.system.extras import require
    from envwire.system.files import check_writable, write_atomically

    names = [name.strip() for name in ",".join(game or ["pong"]).split(",")]
    games = [each for name in names for each in SUITES.get(name.casefold(), [name])]
    settings = Settings(
        game=games[0],
        more_games=tuple(filter(None, games[1:])),
        all_games=all_games,
        num_envs=num_envs,
        large_envs=large_envs,
        envs_per_core=envs_per_core,
        policy_ms=policy_ms,
        slices=slices,
        slice_s=slice_seconds,
        contenders=parse_choices("--contenders", contenders, known.CONTENDERS),
        sections=parse_choices("--sections", sections, run.SECTIONS),
        tune=tune,
    )
    for path in filter(None, (save, plot)):
        check_writable(path)
    if plot is not None:
        require("bench", "--plot", "matplotlib")
        if not set(plotting.SECTIONS) & set(settings.sections):
            raise UsageError(f"--plot needs one of the sections {', '.join(plotting.SECTIONS)}.")
    for results in run.run(settings, lambda message: print(message, file=sys.stderr, flush=True)):
        if save is not None:
            write_atomically(save, json.dumps(results, indent=2).encode())
    if as_json:
        print(json.dumps(results, indent=2))
    else:
        report.show(results)
    if plot is not None:
        write_atomically(plot, plotting.draw(results))
