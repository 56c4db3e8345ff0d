"""`envwire games`: lists the names of the envs that can be served."""

import sys
import textwrap
from typing import Annotated

import typer

from envwire.atari.games import roms
from envwire.protocol import checks
from envwire.workers.backends import multi_agent_names, names

_KINDS = ("atari", "multi-agent", "gymnasium", "all")


def games(
    kind: Annotated[
        str | None, typer.Argument(help=f"List only names, of this kind: {', '.join(_KINDS)}.")
    ] = None,
) -> None:
    """List the Atari games, one per line. The other envs are summarized on standard error."""
    if kind is not None:
        kind = checks.choice("The kind", kind.strip().casefold().replace("_", "-"), _KINDS)
        print("\n".join(_names(kind)))
        return
    print("\n".join(_names("atari")), flush=True)
    paragraphs = (
        "Several agents, with envwire.make_multi_agent and the extra pettingzoo or weiss (some "
        "need PettingZoo's own extras too): " + ", ".join(_names("multi-agent")),
        "Also: mock, the path of a ROM, and Gymnasium's ids (`envwire games gymnasium`). A daemon "
        "serves the Atari games and the mock unless it is started with --allow.",
    )
    for paragraph in paragraphs:
        print("\n" + textwrap.fill(paragraph, 80, break_on_hyphens=False), file=sys.stderr)


def _names(kind: str) -> list[str]:
    if kind == "atari":
        return list(roms.bundled_roms())
    if kind == "multi-agent":
        return [*sorted(multi_agent_names.GAMES), names.WEISS]
    if kind == "gymnasium":
        import gymnasium

        # Skip retired ids, whose entry point is a function that only raises an error.
        return [id for id, spec in gymnasium.registry.items() if isinstance(spec.entry_point, str)]
    return [*(name for each in _KINDS[:-1] for name in _names(each)), "mock"]
