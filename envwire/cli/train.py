"""`envwire train` and `envwire eval`: parses their flags, and calls `envwire.training`."""

import ast
import dataclasses
import inspect
import json
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from envwire.protocol import checks
from envwire.protocol.errors import UsageError
from envwire.system.extras import require
from envwire.system.files import check_writable
from envwire.system.folders import user_folder
from envwire.trainer.runs.hardware.launch import RankLauncher
from envwire.trainer.runs.recipes import RECIPES
from envwire.trainer.runs.settings import ATARI, ATARI_ON_GPU, PQN, PQN_ON_ATARI, TrainSettings
from envwire.trainer.selfplay.settings import ATARI_OPPONENTS, BOARD_GAMES, SelfPlaySettings

Option = typer.Option
Addresses = Annotated[
    list[str] | None, Option(help="A daemon to use; repeat for several. Default: a private server.")
]
Key = Annotated[Path | None, Option(help="Your NAME.key_secret, for daemons with keys.")]
ServerKeys = Annotated[list[Path] | None, Option(help="The daemons' NAME.key: one, or one each.")]
EnvOptions = Annotated[
    list[str] | None,
    Option("--option", "-o", help="KEY=VALUE, a keyword of envwire.make such as sticky_p=0."),
]


def _with_setting_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give `command` one flag for each field of `TrainSettings` and `SelfPlaySettings`.

    Typer reads a function's signature, so this replaces `**settings` there by one parameter per
    field. Each defaults to None, meaning "not given", since the real default depends on the env.
    """
    parameters = list(inspect.signature(command).parameters.values())[:-1]
    tables = {
        "Atari": ATARI | ATARI_OPPONENTS,
        "Atari on a GPU": ATARI_ON_GPU,
        "PQN": PQN,
        "PQN on Atari": PQN_ON_ATARI,
        "other self-play": BOARD_GAMES,
    }
    panels = dict.fromkeys(dataclasses.fields(TrainSettings), "Settings")
    panels |= dict.fromkeys(dataclasses.fields(SelfPlaySettings), "Self-play")
    for each, panel in panels.items():
        others = [f"{name} {t[each.name]}" for name, t in tables.items() if each.name in t]
        option = Option(
            help=each.metadata["help"],
            show_default="; ".join([str(each.default), *others]),
            rich_help_panel=panel,
        )
        annotation: Any = Annotated[type(each.default) | None, option]
        kind = inspect.Parameter.KEYWORD_ONLY
        parameters.append(inspect.Parameter(each.name, kind, default=None, annotation=annotation))
    command.__dict__["__signature__"] = inspect.Signature(parameters)
    command.__annotations__ = {each.name: each.annotation for each in parameters}
    return command


@_with_setting_flags
def train(
    env: Annotated[str | None, typer.Argument(help="A game, ROM path or Gymnasium id.")] = None,
    out: Annotated[Path | None, Option(help="The run's folder. Default: runs/ENV-TIME.")] = None,
    resume: Annotated[
        Path | None, Option(help="A run's folder or checkpoint to resume from.")
    ] = None,
    recipe: Annotated[
        str | None, Option(help=f"Settings by name: {', '.join(RECIPES)}. Flags override them.")
    ] = None,
    ranks: Annotated[int, Option(help="Processes on this host, started under torchrun.")] = 1,
    record: Annotated[
        bool, Option("--record", help="Record all episodes to the run's folder, for `replay`.")
    ] = False,
    option: EnvOptions = None,
    address: Addresses = None,
    key: Key = None,
    server_key: ServerKeys = None,
    self_play: Annotated[
        bool,
        Option(
            "--self-play",
            help="Learn a multi-agent game, such as connect_four or pong, against past versions.",
            rich_help_panel="Self-play",
        ),
    ] = False,
    **settings: Any,
) -> None:
    """Train an agent with PPO or PQN, on the GPU if there is one."""
    from envwire import training

    # Each rank runs this same command line, but under torchrun, which sets LOCAL_WORLD_SIZE.
    checks.integer("--ranks", ranks, 1, 1024)
    launches = ranks > 1 and "LOCAL_WORLD_SIZE" not in os.environ
    _ensure_temporary_folder()
    launch = RankLauncher(ranks, sys.argv[1:]) if launches else None
    settings["recipe"] = recipe
    given = {name: value for name, value in settings.items() if value is not None}
    options = _options(option) | _connection(address, key, server_key)
    training.train(
        env,
        options,
        given,
        out=out,
        resume=resume,
        self_play=self_play,
        record=record,
        launch=launch,
    )


def eval(
    checkpoint: Annotated[
        Path | None,
        typer.Argument(
            help="A run's folder, or its checkpoint.npz. With --suite also a folder of runs, or "
            "nothing for random play."
        ),
    ] = None,
    games: Annotated[
        int, Option(help="Whole games to play; after self-play, from each seat.")
    ] = 30,
    num_envs: Annotated[int | None, Option(help="Envs to play in. Default: up to 16.")] = None,
    seed: Annotated[int, Option(help="Seeds the envs and the sampling.")] = 1_000_000,
    greedy: Annotated[bool, Option("--greedy", help="Always take the likeliest action.")] = False,
    video: Annotated[Path | None, Option(help="Write one game to this .mp4 or .gif.")] = None,
    max_steps: Annotated[int, Option(help="Cut a game off after this many steps.")] = 100_000,
    env: Annotated[str | None, Option(help="Play this env, not the checkpoint's.")] = None,
    device: Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    against: Annotated[
        str | None,
        Option(
            help="After self-play: random, the default; another run or checkpoint; or built-in, "
            "an Atari game's own opponent."
        ),
    ] = None,
    suite: Annotated[str | None, Option(help="Play atari57, atari100k or atari5.")] = None,
    plot: Annotated[Path | None, Option(help="With --suite, draw the scores to this .png.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print every score, as JSON.")] = False,
    option: EnvOptions = None,
    address: Addresses = None,
    key: Key = None,
    server_key: ServerKeys = None,
) -> None:
    """Play whole games with a trained agent, and report its scores."""
    from envwire import training
    from envwire.atari.games.suites import suite_name
    from envwire.evaluation import evaluate
    from envwire.trainer.evaluation.settings import EvalSettings, refuse_options

    _ensure_temporary_folder()
    options = _options(option) | _connection(address, key, server_key)
    settings = EvalSettings(
        games=games, num_envs=num_envs, seed=seed, video=video, max_steps=max_steps
    )
    result: Any
    if suite is None:
        if checkpoint is None or plot is not None:
            raise UsageError("Name a run, as in `envwire eval runs/pong`. --plot needs a --suite.")
        result = training.evaluate_checkpoint(
            checkpoint, env, options, settings, device=device, greedy=greedy, against=against
        )
    else:
        if env is not None or against is not None:
            raise UsageError("--suite names the games itself. Leave out --env and --against.")
        if plot is not None:  # Fail now, and not after hours of play.
            require("plot", "--plot", "matplotlib")
            check_writable(plot)
        if checkpoint is None:
            refuse_options("An evaluation", options, *dataclasses.asdict(settings), "suite", "env")
            result = evaluate(None, suite=suite, **dataclasses.asdict(settings), **options)
        else:
            result = training.evaluate_runs(
                checkpoint, suite_name(suite), options, settings, device=device, greedy=greedy
            )
    print(json.dumps(dataclasses.asdict(result)) if as_json else result)
    if plot is not None:
        result.plot(plot)


def _ensure_temporary_folder() -> None:
    """Point TMPDIR at envwire's own folder if no temporary folder is writable.

    Torch, torchrun and matplotlib all need one.
    """
    try:
        tempfile.gettempdir()
    except FileNotFoundError:
        os.environ["TMPDIR"] = str(user_folder())


def _connection(
    address: list[str] | None, key: Path | None, server_key: list[Path] | None
) -> dict[str, Any]:
    """Turn the flags for connecting to daemons into keywords for `make`."""
    servers = server_key[0] if server_key and len(server_key) == 1 else server_key
    named = {"address": address, "key": key, "server_key": servers}
    return {name: value for name, value in named.items() if value}


def _options(pairs: list[str] | None) -> dict[str, Any]:
    """Parse the `-o KEY=VALUE` flags into keywords for `make`."""
    options = {}
    for pair in pairs or []:
        name, equals, text = (part.strip() for part in pair.partition("="))
        if not (name and equals):
            raise UsageError(f"--option takes KEY=VALUE, as in sticky_p=0; not {pair!r:.80}.")
        options[name.replace("-", "_")] = _value(text)
    return options


def _value(text: str) -> Any:
    """Parse a Python literal, or true, false, none or null. Anything else stays a string."""
    words = {"true": True, "false": False, "none": None, "null": None}
    if text.casefold() in words:
        return words[text.casefold()]
    try:
        return ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return text
