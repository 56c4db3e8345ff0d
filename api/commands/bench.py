"""`envwire bench`."""

import json
import sys
from typing import Annotated

import typer

Option = typer.Option


def bench(
    game: Annotated[str, Option(help="An Atari game; `envwire games` lists them.")] = "pong",
    num_envs: Annotated[int, Option(help="Envs in each contender's pool.")] = 16,
    slices: Annotated[int, Option(help="Timed slices for each contender.")] = 16,
    slice_seconds: Annotated[float, Option(help="The length of a slice.")] = 0.5,
    contenders: Annotated[
        list[str] | None,
        Option(
            help="Whose throughput to measure, with commas between: limit, gymnasium, ale, "
            "ale-async, envpool, envpool-async, envwire, envwire-auto. Default: all."
        ),
    ] = None,
    sections: Annotated[
        list[str] | None,
        Option(help="What to measure: throughput, reset, snapshot, recovery. Default: all."),
    ] = None,
    tune: Annotated[
        bool, Option(help="Try several thread settings for each peer, and keep its fastest.")
    ] = True,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of tables.")] = False,
) -> None:
    """Measure envwire beside its peers. Takes about three minutes, and needs an idle machine."""
    from envwire.bench import contenders as known
    from envwire.bench import report, run
    from envwire.bench.settings import Settings, chosen

    settings = Settings(
        game=game,
        num_envs=num_envs,
        slices=slices,
        slice_s=slice_seconds,
        contenders=chosen("--contenders", contenders, known.CONTENDERS),
        sections=chosen("--sections", sections, run.SECTIONS),
        tune=tune,
    )
    results = run.run(settings, lambda news: print(news, file=sys.stderr, flush=True))
    if as_json:
        print(json.dumps(results, indent=2))
    else:
        report.show(results)
