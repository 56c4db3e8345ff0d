"""`make`, which turns env names and keywords into a running pool."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import os
from collections.abc import Mapping, Sequence
from typing import Any

from gymnasium.vector import AutoresetMode

from envwire.client.build import ServerProvider, build_core
from envwire.client.multi_agent.seating import Seating
from envwire.client.pool import Pool
from envwire.client.preprocessing import presets
from envwire.client.state import selection
from envwire.client.state.layout import Layout
from envwire.client.state.settings import PoolSettings
from envwire.client.stepping.core import PoolCore
from envwire.client.transport.servers import ServerConnection
from envwire.env_specs import EnvName, RegisteredEnv, keys_left_to_ids, read_envs, settings_of_ids
from envwire.protocol import checks, messages, values
from envwire.protocol.addresses import Address, parse_address
from envwire.protocol.errors import ProtocolError, UsageError, UsageTypeError
from envwire.protocol.keys import KeyFile, Keys, load_keys
from envwire.protocol.messages import ATARI_KINDS, MULTI_AGENT_ATARI
from envwire.recording.recorder import Recorder
from envwire.recording.trial import refuse_unless_replayable
from envwire.recording.writer import new_path
from envwire.server.private import PrivateServer
from envwire.workers.backends import names

_POOL_KEYWORDS = [each.name for each in dataclasses.fields(PoolSettings) if each.name != "num_envs"]


def make(
    env: EnvName | Sequence[EnvName] | None = None,
    num_envs: int | None = None,
    *,
    seed: int | Sequence[int | None] | None = None,
    address: str | Sequence[str] | ServerProvider | None = None,
    envs_per_worker: int | str = 1,
    preprocess_at: str | None = None,
    transport: str = "auto",
    emulator: str = "console",
    preset: str | None = None,
    autoreset_mode: AutoresetMode | str = "NextStep",
    batch_size: int | None = None,
    layout: Layout | Mapping[str, Any] | None = None,
    illegal_action: str = "allow",
    copy: bool = True,
    episode_flags: bool = False,
    record: str | os.PathLike[str] | None = None,
    on_fault: str = "recover",
    fault_reward: float = 0.0,
    max_restarts: int = 10,
    step_timeout_s: float = 60.0,
    connect_timeout_s: float = 10.0,
    reconnect_timeout_s: float = 60.0,
    close_timeout_s: float = 30.0,
    key: KeyFile | None = None,
    server_key: KeyFile | Sequence[KeyFile] | None = None,
    rom_dir: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Pool:
    """Start a pool of envs in worker processes, and return it as a Gymnasium vector env.

    Args:
        env: An Atari game such as `"pong"`, a ROM's path, `"mock"`, a Gymnasium id, or a callable
            that returns a Gymnasium env; or a list with one of these per env. It may be left out if
            each address is an `envwire worker`, which has its own env.
        num_envs: The number of envs, up to 16,384. By default 1, or the length of the list.
        seed: The seed of the first `reset()`: env `i` gets `seed + i`. Or one seed per env. Random
            by default. `pool.config["seeds"]` records the seeds, with None for an env that was
            already seeded when it was made.
        address: A daemon's address, or a list of addresses, among which the envs are divided in
            proportion to the daemons' cores (docs/daemons.md). By default the pool starts a private
            server, which ends with the pool.
        envs_per_worker: How many envs share a worker process, up to 1,024. With 1, a crash affects
            only one env. `"auto"` is the fastest: it uses every core that CPU affinity and the
            cgroup quota allow. Games on the console get a worker with a thread per core, for up to
            8 cores. Other envs get a worker per core.
        preprocess_at: Where Atari screens are max-pooled and resized: `"worker"` by default.
            `"client"` does all preprocessing in this process, in numpy. It is slower, and is the
            reference for the results.
        transport: `"auto"` uses shared memory for workers on this host. `"zmq"` sends everything
            over ZeroMQ.
        emulator: `"console"` is envwire's own Atari emulator. `"ale"` uses ALE, which gives the
            same results more slowly.
        preset: A named set of Atari settings (docs/pool.md#presets). The default is `"machado"`:
            sticky actions, a frame skip of 4, and stacks of four gray 84x84 frames.
        autoreset_mode: When a finished env is reset: `"NextStep"`, `"SameStep"`, `"Disabled"`, or
            the matching member of Gymnasium's `AutoresetMode`.
        batch_size: How many envs `recv()` returns. By default all.
        layout: The dtype of observations, and the form of legal actions: a `Layout`, or a dict of
            its fields.
        illegal_action: What happens to an action that the env's mask forbids: `"allow"`,
            `"refuse"`, `"replace"` or `"terminate"` (docs/output.md#legal-actions).
        copy: False returns arrays that the next call overwrites, including those in `info`. It is
            no faster than the default, which also avoids a copy and returns arrays that you own.
        episode_flags: Add `"is_first"`, `"is_transition"` and `"stack_cleared"` to `info`, for a
            replay buffer of your own (docs/off-policy.md).
        record: A new file, to which the pool writes what `open_recording` needs to play its
            episodes again (docs/off-policy.md). An existing file is refused.
        on_fault: What happens when a worker fails (docs/faults.md). `"recover"` replaces the worker
            and replays its steps, so that the results do not change. `"truncate"` ends its envs'
            episodes. `"raise"` raises `WorkerError`.
        fault_reward: The reward of the step in which a fault truncates an episode.
        max_restarts: How many times in a row a worker may be restarted without making progress. The
            first restart is immediate. The pause before each further one doubles, from 0.02 s up to
            1 s.
        step_timeout_s: How long a worker may take over one request before it counts as failed.
            Making the envs is allowed at least 120 s. A restore that replays an episode is allowed
            up to 0.1 s more for each replayed step.
        connect_timeout_s: How long to wait for a daemon's greeting. If nothing listens at the
            address, `make` fails at once.
        reconnect_timeout_s: How long a worker's replacement waits for a daemon that is away or
            full, if no other daemon takes it.
        close_timeout_s: How long `close()` waits for Gymnasium envs to close.
        key: This client's secret key file, for a daemon that requires keys (docs/security.md).
        server_key: The daemon's public key file, or a list with one per address. It must be given
            together with `key` and `address`.
        rom_dir: A folder in which to look for games by name, instead of ale-py's ROMs.
        **options: For Atari games, the Atari settings, such as `frame_skip`, `sticky_p` and
            `life_loss`, which override the preset's (docs/pool.md#presets lists them all). For a
            patched ROM whose file is not named after its game, also `game`, that name. For the
            mock, also its script (docs/testing.md). For Gymnasium envs, the keywords of
            `gymnasium.make` or of the callable.

    Returns:
        The running pool. Call its `reset` before the first step, and close it when done.

    Raises:
        UsageError: An argument is invalid, or the env is unknown or multi-agent.
        ConnectError: A daemon cannot be reached.
        WorkerError: An env raised, or a worker died, while the envs were being made.

    Examples:
        >>> import envwire
        >>> with envwire.make("pong", num_envs=4, seed=0, frame_stack=2) as pool:
        ...     obs, info = pool.reset()
        >>> obs.shape
        (4, 2, 84, 84)
    """
    keywords = dict(locals())  # The arguments above, by name.
    del keywords["env"], keywords["num_envs"], keywords["options"]
    core = start_core(env, num_envs, None, **keywords, **options)
    with contextlib.ExitStack() as cleanup:  # `Pool` raises if the layout does not fit the env.
        cleanup.callback(core.close)
        pool = Pool(core)
        cleanup.pop_all()
    return pool


def start_core(
    env: Any,
    num_envs: int | None,
    seating: Seating | None,
    /,
    *,
    seed: Any = None,
    address: Any = None,
    preset: Any = None,
    key: Any = None,
    server_key: Any = None,
    rom_dir: Any = None,
    record: Any = None,
    **options: Any,
) -> PoolCore:
    """Start the servers and workers for either kind of pool, and return its core.

    The keywords are those of `make`. `seating` is None for single-agent envs.
    """
    record = record if record is None else new_path(record)
    chosen = {name: options.pop(name) for name in _POOL_KEYWORDS if name in options}
    # Validate only the timeout for now. The other settings depend on the number of envs, which may
    # be known only after connecting.
    early = {name: chosen[name] for name in chosen.keys() & {"connect_timeout_s"}}
    timeout_s = PoolSettings(num_envs=1, **early).connect_timeout_s
    addresses = [] if isinstance(address, ServerProvider) else _addresses(address)
    keys = _keys(key, server_key, len(addresses))
    with contextlib.ExitStack() as cleanup:

        def connect(place: Address | PrivateServer, keys: Keys | None) -> ServerConnection:
            server = ServerConnection(place, keys, timeout_s)
            cleanup.callback(server.close)
            return server

        servers = [connect(*each) for each in zip(addresses, keys, strict=True)]
        standalone = bool(servers) and not any(server.is_server for server in servers)
        given = _envs_of_standalone_workers(servers) if env is None else env
        specs, factories = read_envs(given, rom_dir, not addresses, seating is not None)
        if num_envs is None:
            num_envs = len(specs) if len(specs) > 1 or not standalone else len(servers)
        settings = PoolSettings(num_envs=num_envs, **chosen)
        if len(specs) not in (1, settings.num_envs):
            raise UsageError(f"Got {len(specs)} envs for num_envs={num_envs}. List one for each.")
        seeds = selection.seeds_for(seed, settings.num_envs)
        if all(spec.kind == "atari" for spec in specs):
            options |= _settings_from_ids(given, preset, options)
        atari, env_options = _split_options(specs, preset, options)
        if seating is not None:
            seating.check(settings, atari)
        if record is not None and atari is None:
            place = {
                "address": address if addresses else None,
                "key": key,
                "server_key": server_key,
            }
            _try_replaying(given, seating, place | options, settings)
        specs = [
            dataclasses.replace(specs[slot % len(specs)], options=env_options, index=slot)
            for slot in range(settings.num_envs)
        ]
        if provider := address if isinstance(address, ServerProvider) else None:
            servers = provider.start(factories, settings, cleanup)
        servers = servers or [connect(PrivateServer(factories), None)]
        extra_config = {"preset": atari and (preset or "machado"), "env_options": env_options}
        core = build_core(
            specs, seeds, servers, settings, atari, extra_config, cleanup, seating, provider
        )
        if record is not None:
            cleanup.callback(core.close)
            Recorder(core, record, atari, specs[0])
            cleanup.pop_all()
        return core


def _try_replaying(
    env: Any, seating: Seating | None, keywords: dict[str, Any], settings: PoolSettings
) -> None:
    """Raise UsageError unless these envs, which are no Atari games, can be recorded."""
    listed = env if isinstance(env, list | tuple) else [env]
    if not all(isinstance(each, str | RegisteredEnv) for each in listed):
        raise UsageError(
            "A recording stores its env's name, and a callable has none. Register the env, and "
            "pass its id."
        )
    keywords = keywords | {"illegal_action": settings.illegal_action, "on_fault": "raise"}
    for each in {str(each): each for each in listed}.values():
        seats = seating and Seating(None, 1, False, None)
        refuse_unless_replayable(start_core(each, 2, seats, **keywords))


def _split_options(
    specs: list[messages.EnvSpec], preset: str | None, options: dict[str, Any]
) -> tuple[presets.AtariSettings | None, dict[str, Any]]:
    """Return the Atari settings (None for other envs), and the options for the envs themselves."""
    kinds = {spec.kind if spec.kind in ATARI_KINDS else "gym" for spec in specs}
    if len(kinds) > 1:
        known = [spec for spec in specs if spec.kind != "gym"]
        raise UsageError(
            f"A pool holds only Atari games, only mocks or only Gymnasium envs, and "
            f"{next(s.name for s in specs if s.kind != known[0].kind)!r} is not like "
            f"{known[0].name!r}. Check its spelling, or make one pool for each kind."
        )
    atari = None
    if kinds == {"gym"}:
        if preset is not None:
            raise UsageError(
                f"preset is for Atari games, and {specs[0].name!r} is none. Check its spelling "
                "(`envwire games` lists them), or leave preset out."
            )
    else:
        options = dict(options)
        checks.choice("render_mode", options.pop("render_mode", None) or "rgb_array", ["rgb_array"])
        own = [
            *presets.FIELDS,
            *["game"] * (kinds == {"atari"}),
            *inspect.signature(make).parameters.keys() - {"options"},
        ]
        if kinds != {MULTI_AGENT_ATARI}:  # Multi-agent games also take PettingZoo's options.
            checks.keywords("make()", options, own + list(names.MOCK_OPTIONS) * (kinds == {"mock"}))
        chosen = {name: options.pop(name) for name in presets.FIELDS if name in options}
        atari = presets.atari_settings("machado" if preset is None else preset, chosen)
        game = {"mode": atari.mode, "difficulty": atari.difficulty}
        options |= {name: value for name, value in game.items() if value is not None}
    try:
        return atari, values.from_blob(values.to_blob(options))
    except (UsageError, ProtocolError) as error:
        raise UsageTypeError(f"{error} Or pass a callable that makes the env.") from None


def _settings_from_ids(env: Any, preset: str | None, options: dict[str, Any]) -> dict[str, Any]:
    """Return the Atari settings that ids such as "Pong-v4" imply, except those the user set."""
    keys = sorted(keys_left_to_ids(options | {"preset": preset}))
    defaults = presets.AtariSettings()
    return settings_of_ids(env, {key: getattr(defaults, key) for key in keys})


def _envs_of_standalone_workers(servers: list[ServerConnection]) -> list[str] | str:
    """Return the envs that `envwire worker` processes were started with, as `make`'s `env`."""
    if not servers or not all(server.welcome.env for server in servers):
        raise UsageError("Name an env, as in make('pong'). Only `envwire worker` brings its own.")
    listed = [each.welcome.env_id or each.welcome.env.name for each in servers if each.welcome.env]
    return listed if len(set(listed)) > 1 else listed[0]


def _addresses(address: Any) -> list[Address]:
    if address is None:
        return []
    listed = address if isinstance(address, list | tuple) else [address]
    parsed = [parse_address(each) for each in listed]
    if not parsed or len(set(parsed)) < len(parsed):
        raise UsageError("List each address once, or pass address=None for a private server.")
    return parsed


def _keys(key: KeyFile | None, server_key: Any, count: int) -> list[Keys | None]:
    """Load the key files, and return the keys for each of `count` addresses."""
    if key is None and server_key is None:
        return [None] * count
    if key is None or server_key is None or not count:
        raise UsageError("key, server_key and address go together. Pass all three, or no keys.")
    listed = server_key if isinstance(server_key, list | tuple) else [server_key] * count
    if len(listed) != count:
        raise UsageError(
            f"Got {len(listed)} server keys for {count} addresses. Pass one, or one each."
        )
    return [load_keys(key, [each]) for each in listed]
