"""What is public in the installed envwire, in sections.

At a release, run `python tests/compatibility/surface.py` to store them in released_surface/.
"""

import contextlib
import functools
import importlib
import inspect
import json
import sys
import typing
from importlib import metadata
from pathlib import Path
from unittest import mock

import gymnasium
import typer
from surface_describers import describe_class, describe_commands, describe_function, describe_record
from surface_rules import ITSELF, traits

import envwire
from envwire.compat import envpool
from envwire.protocol import errors, messages
from envwire.testing import server_process

STORED = Path(__file__).parent / "released_surface"

# Users get these from a call. Their constructors take envwire's private parts.
_NEVER_CONSTRUCTED = {"Batch", "Batches", "Daemon", "Lineup", "MultiAgentPool", "Pool", "Snapshot"}

# No signature shows these keywords, so they are tried out. The values are the documented defaults.
_MOCK = {"episode_length": 100, "rewards": 1.0, "lives": 0, "frames": None}
_MOCK_SEATS = {
    "seats": 3,
    "turn_based": False,
    "episode_length": 10,
    "drop_at": None,
    "rewards": 1.0,
}
_BOTH_MOCKS = {"num_actions": 6, "echo": False}
_FAULTS = {
    **dict.fromkeys(["raise_at", "hang_at", "crash_at", "garbage_at"], 9),
    "fault_envs": [0],
    "faults": [{"kind": "raise", "during": "step", "at": 9, "envs": [0], "generations": [0]}],
}
_PRESETS = ("machado", "thrust", "envpool", "sb3")


def names(address):
    """The core's names, and the objects that its calls return."""
    with contextlib.ExitStack() as stack:
        pool = stack.enter_context(envwire.make("mock", address=address))
        seats = stack.enter_context(envwire.make_multi_agent("mock", address=address))
        batches = stack.enter_context(envwire.open_batches("mock", 2, address=address))
        instances = [pool, seats, seats.lineup, batches, batches.take()]
        instances += [envwire.WorkerError("example"), envwire.ProtocolError("example")]
        things = _module("envwire", instances) | _module("envwire.testing")
    things["envwire"]["__version__"] = type(envwire.__version__).__name__

    for name, kind in vars(errors).items():  # Not all of them are exported, but all are raised.
        if (
            isinstance(kind, type)
            and issubclass(kind, errors.Error)
            and name not in envwire.__all__
        ):
            things |= describe_class(f"envwire.protocol.errors.{name}", kind)
    plugin = metadata.entry_points(group="pytest11")["envwire"].load()
    things["pytest fixtures"] = {
        name: "fixture" for name in dir(plugin) if name.startswith("envwire_")
    }
    return things


def adapters(address):
    """The other libraries' interfaces. The classes that the makers return have no public names."""
    things = {}
    for name in ("compat.envpool", "compat.gymnasium", "compat.sb3", "compat.torchrl", "ray"):
        things |= _module(f"envwire.{name}")
    makers = {
        "envwire.make_env": envwire.make_env,
        "envwire.parallel_env": envwire.parallel_env,
        "envwire.compat.envpool.make": envpool.make_gymnasium,
        "envwire.compat.sb3.make_atari_env": envwire.compat.sb3.make_atari_env,
        "envwire.compat.sb3.make_vec_env": envwire.compat.sb3.make_vec_env,
        "envwire.compat.torchrl.make": envwire.compat.torchrl.make,
    }
    for name, maker in makers.items():
        with contextlib.closing(maker("mock", address=address)) as env:
            things |= describe_class(f"{name}(...)", type(env), env, constructor=False)
    ids = ("envwire/Env-v0", "envwire/CartPole-v1", "envwire/MsPacman-v5")
    things["Gymnasium ids"] = {name: "registered" for name in ids if name in gymnasium.registry}
    return things


def options(address):
    """The keywords behind `**options`."""
    make = functools.partial(envwire.make, "mock", address=address)
    make_seats = functools.partial(envwire.make_multi_agent, "mock", address=address)
    make_envpool = functools.partial(envpool.make_gymnasium, "mock", address=address)

    # A console's config has the Atari settings, and that of the multi-seat mock lacks them.
    other_keys = _config(make_seats).keys() | inspect.signature(envwire.make).parameters.keys()
    things = {}
    for preset in (None, *_PRESETS):
        config = _config(make, preset=preset)
        settings = {key: value for key, value in config.items() if key not in other_keys}
        things[f"Atari settings, preset={preset!r}"] = _reported(make, settings)
    things["EnvPool's keywords"] = _reported(make_envpool, _config(make_envpool))
    things["the mock's options"] = _tried(make, _MOCK | _BOTH_MOCKS)
    things["the multi-seat mock's options"] = _tried(make_seats, _MOCK_SEATS | _BOTH_MOCKS)
    return things


def commands(address):
    main = metadata.entry_points(group="console_scripts")["envwire"].load()
    with (
        mock.patch.object(sys, "argv", ["envwire"]),
        mock.patch.object(typer.Typer, "__call__", autospec=True) as run,
    ):
        main()
    return describe_commands(run.call_args.args[0])


def wire(address):
    things = {"error codes": {code.name: f"value {code.value}" for code in errors.ErrorCode}}
    for kind in vars(messages).values():
        if isinstance(kind, type) and hasattr(kind, "__dataclass_fields__"):
            role = "message" if kind in typing.get_args(messages.Message) else "record"
            things |= describe_record(kind, role, messages.REPLY_TO.get(kind))
    return things


# Each takes the address of a daemon that serves the mocks.
SECTIONS = {each.__name__: each for each in (names, adapters, options, commands, wire)}


def _module(name, instances=()):
    module = importlib.import_module(name)
    things = {name: dict.fromkeys(module.__all__, "exported")}
    for key in module.__all__:
        value, full_name = getattr(module, key), f"{name}.{key}"
        if not callable(value):  # A table.
            continue
        if not isinstance(value, type):
            things |= describe_function(full_name, value) if callable(value) else {}
        elif key.endswith("Compliance"):
            things[full_name] = _suite(value)
        else:
            instance = next((each for each in instances if type(each) is value), None)
            things |= describe_class(full_name, value, instance, key not in _NEVER_CONSTRUCTED)
    return things


def _suite(kind):
    """Users set a compliance suite's class attributes. Its tests follow the protocol's rules."""
    settings = typing.get_type_hints(kind)
    return {ITSELF: "class"} | {key: f"default {getattr(kind, key)!r}" for key in settings}


def _config(make, **keywords):
    with contextlib.closing(make(**keywords)) as pool:
        return pool.config


def _reported(make, defaults):
    """Describe the values in a config that can be passed back as keywords."""
    if not _accepts(make, defaults):
        defaults = {key: value for key, value in defaults.items() if _accepts(make, {key: value})}
    return {key: f"accepted; default {value!r}" for key, value in defaults.items()}


def _accepts(make, keywords):
    try:
        make(**keywords).close()
    except envwire.UsageError:
        return False
    return True


def _tried(make, defaults):
    """A value is the default if it gives the same env as leaving the keyword out."""

    def env_from(**keywords):
        with make(**keywords) as pool:
            return pool.config["identities"], pool.single_action_space

    usual, parts = env_from(), {}
    for key, value in defaults.items():
        with contextlib.suppress(envwire.UsageError):
            is_default = env_from(**{key: value}) == usual
            parts[key] = traits("accepted", is_default and f"default {value!r}")
    for key, value in _FAULTS.items():
        if _accepts(make, {"raise_at": 9, key: value}):  # fault_envs is refused without a fault.
            parts[key] = "accepted"
    return parts


if __name__ == "__main__":
    STORED.mkdir(exist_ok=True)
    with server_process() as daemon:
        for section, describe in SECTIONS.items():
            text = json.dumps(describe(daemon.address), indent=2)
            (STORED / f"{section}.json").write_text(text + "\n")
