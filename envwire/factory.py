"""`make`: from names and keywords to a running pool."""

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
from envwire.env_specs import EnvName, keys_left_to_ids, read_envs, settings_of_ids
from envwire.protocol import checks, messages, values
from envwire.protocol.addresses import Address, parse_address
from envwire.protocol.errors import ProtocolError, UsageError, UsageTypeError
from envwire.protocol.keys import KeyFile, Keys, load_keys
from envwire.protocol.messages import ATARI_KINDS, MULTI_AGENT_ATARI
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
    """Return a pool of envs, on a private server or on the daemons at `address`.

    `env` is an Atari game, a ROM's path, a Gymnasium id, "mock", a callable that returns an env,
    or a list with one of these per env. `options` are the Atari settings, the mock's script, or
    keywords for the Gymnasium env. docs/pool.md explains each argument.
    """
    pool_settings = {
        "batch_size": batch_size,
        "envs_per_worker": envs_per_worker,
        "preprocess_at": preprocess_at,
        "transport": transport,
        "emulator": emulator,
        "autoreset_mode": autoreset_mode,
        "illegal_action": illegal_action,
        "layout": Layout() if layout is None else layout,
        "copy": copy,
        "on_fault": on_fault,
        "fault_reward": fault_reward,
        "max_restarts": max_restarts,
        "step_timeout_s": step_timeout_s,
        "connect_timeout_s": connect_timeout_s,
        "reconnect_timeout_s": reconnect_timeout_s,
        "close_timeout_s": close_timeout_s,
    }
    given: dict[str, Any] = {"seed": seed, "address": address, "preset": preset, "rom_dir": rom_dir}
    given |= {"key": key, "server_key": server_key, **pool_settings, **options}
    core = start_core(env, num_envs, None, **given)
    with contextlib.ExitStack() as cleanup:  # The layout may not fit the env.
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
    **options: Any,
) -> PoolCore:
    """Start what either pool holds. The keywords are those of `make`."""
    chosen = {name: options.pop(name) for name in _POOL_KEYWORDS if name in options}
    # The other settings depend on the number of envs, which a daemon may have to tell.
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
        given = _offered(servers) if env is None else env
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
        specs = [
            dataclasses.replace(specs[slot % len(specs)], options=env_options, index=slot)
            for slot in range(settings.num_envs)
        ]
        if isinstance(address, ServerProvider):
            servers = address.start(factories, settings, cleanup)
        servers = servers or [connect(PrivateServer(factories), None)]
        described = {"preset": atari and (preset or "machado"), "env_options": env_options}
        return build_core(specs, seeds, servers, settings, atari, described, cleanup, seating)


def _split_options(
    specs: list[messages.EnvSpec], preset: str | None, options: dict[str, Any]
) -> tuple[presets.AtariSettings | None, dict[str, Any]]:
    """Return the Atari settings, if these are consoles, and the options for the envs themselves."""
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
        own = [*presets.FIELDS, *inspect.signature(make).parameters.keys() - {"options"}]
        if kinds != {MULTI_AGENT_ATARI}:  # Those have options of PettingZoo's.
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
    keys, usual = (
        sorted(keys_left_to_ids(options | {"preset": preset})),
        presets.AtariSettings(),
    )
    return settings_of_ids(env, {key: getattr(usual, key) for key in keys})


def _offered(servers: list[ServerConnection]) -> list[str] | str:
    if not servers or not all(server.welcome.env for server in servers):
        raise UsageError("Name an env, as in make('pong'). Only `envwire worker` brings its own.")
    listed = [each.welcome.env_id or each.welcome.env.name for each in servers if each.welcome.env]
    return listed if len(set(listed)) > 1 else listed[0]


def _addresses(address: Any) -> list[Address]:
    if address is None:
        return []
    parsed = [
        parse_address(a) for a in (address if isinstance(address, list | tuple) else [address])
    ]
    if not parsed or len(set(parsed)) < len(parsed):
        raise UsageError("List each address once, or pass address=None for a private server.")
    return parsed


def _keys(key: KeyFile | None, server_key: Any, count: int) -> list[Keys | None]:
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
