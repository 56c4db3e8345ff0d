"""Assembles a pool's core: assigns envs to servers and workers, starts them, adds a pipeline."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import json
import os
import secrets
from typing import Any

from gymnasium import spaces

from envwire.client import machine_code
from envwire.client.engine.balancer import Balancer
from envwire.client.engine.engine import Engine
from envwire.client.multi_agent.seating import Seating
from envwire.client.preprocessing.actions import (
    Actions,
    ContinuousActions,
    MultiAgentStickyActions,
    StickyActions,
)
from envwire.client.preprocessing.observations import FrameStack, PlainObservations
from envwire.client.preprocessing.pipeline import Pipeline, without_seat_axis
from envwire.client.preprocessing.presets import AtariSettings
from envwire.client.preprocessing.scores import AtariScores, PlainScores
from envwire.client.recovery.packing import Packing
from envwire.client.state import formats
from envwire.client.state.env_state import EnvState
from envwire.client.state.settings import PoolSettings
from envwire.client.stepping.call_guard import warn
from envwire.client.stepping.compiled_stepper import CompiledStepper
from envwire.client.stepping.core import PoolCore
from envwire.client.stepping.reference_stepper import ReferenceStepper
from envwire.client.stepping.stepper import Stepper
from envwire.client.transport.relay import zmq_function
from envwire.client.transport.servers import ServerConnection
from envwire.client.transport.worker_handle import WorkerHandle
from envwire.native.settings import fallback_reason
from envwire.protocol import checks, limits
from envwire.protocol import messages as m
from envwire.protocol.errors import FaultWarning, UsageTypeError
from envwire.steppath.tasks import TaskFormat
from envwire.system import machine

_PACKAGES = ("envwire", "ale-py", "gymnasium", "numpy")  # A pool's config has their versions.
_FILES_PER_WORKER = 3  # Its connection, its wakeup fd or second connection, and a spare.


class ServerProvider(abc.ABC):
    """Starts private servers on other hosts, such as Ray's nodes. Passed as `make`'s `address`."""

    @abc.abstractmethod
    def start(
        self, factories: dict[str, bytes], settings: PoolSettings, cleanup: contextlib.ExitStack
    ) -> list[ServerConnection]:
        """Start at most one server per env, and register their shutdown with `cleanup`.

        `factories` are the pickled callables that make the envs, by name.
        """

    @abc.abstractmethod
    def start_more(self) -> list[ServerConnection]:
        """Start servers on the hosts that have joined since. A background thread calls this."""


def build_core(
    specs: list[m.EnvSpec],
    seeds: list[int | None],
    servers: list[ServerConnection],
    settings: PoolSettings,
    atari: AtariSettings | None,
    extra_config: dict[str, Any],
    cleanup: contextlib.ExitStack,
    seating: Seating | None,
    provider: ServerProvider | None = None,
) -> PoolCore:
    """Start the workers, and return the core of a pool.

    Args:
        specs: What each env is.
        seeds: Each env's first seed, or None for a random one.
        servers: The connected servers to spread the envs over.
        settings: The settings for any kind of env.
        atari: The Atari settings, or None for other envs.
        extra_config: Further entries for `pool.config`.
        cleanup: What must be closed with the pool. On success the core owns this stack.
        seating: The seats and policies of multi-agent envs, or None for single-agent ones.
        provider: What has started the servers, if they are not daemons or a private server.
    """
    request = _open_request(specs, settings, atari)
    why_reference = _why_no_compiled_stepper(settings)
    request.mailbox = None if why_reference else m.MAILBOX
    on_console = specs[0].kind in m.GAME_KINDS and not request.emulator
    packing, notices = Packing(request, settings, uses_threads=on_console), list[str]()
    attempt = cleanup.enter_context(contextlib.ExitStack())
    engine = _opened_engine(packing, servers, attempt, notices)
    if any(worker.schema.threads < min(worker.threads, 2) for worker in engine.workers):
        attempt.close()  # Some game runs on ALE, which can only use a core through a process.
        packing.uses_threads = False
        engine = _opened_engine(packing, servers, cleanup, notices)
    workers, schema = engine.workers, engine.schema
    frames = atari.frame_skip if atari else None
    form = TaskFormat(request, schema.action_space, len(schema.seat_names or ()), frames)
    why_reference = why_reference or form.problem or _why_without_mailbox(workers)
    if why_reference is None:
        engine.use_mailboxes(form)
    engine.start()

    state, first_seeds = _initial_state(seeds, engine.envs)
    if (seating is None) != (engine.schema.seat_names is None):
        kind, function = ("one agent", "make") if seating else ("seats", "make_multi_agent")
        raise UsageTypeError(f"{engine.names[0]} is an env with {kind}. Use envwire.{function}().")
    if atari is None:
        pipeline = _plain_pipeline(engine, state, seating)
        render = {key: engine.envs[0].metadata.get(key) for key in ("render_mode", "render_fps")}
    else:
        pipeline = _atari_pipeline(engine, state, atari, seating)
        render = {"render_mode": "rgb_array", "render_fps": 60 / atari.frame_skip}
    stepper: Stepper = ReferenceStepper(engine, state, pipeline)
    if why_reference is None:
        offsets = None if seating is None else seating.lineup._row_offsets
        stepper = CompiledStepper(engine, state, pipeline, offsets)
    balancer = Balancer(engine, packing, servers, provider.start_more if provider else None)
    in_client = machine_code.in_client(request, settings, why_reference is None)
    machine_code.log_fallbacks(in_client["fallback_reason"], workers)
    config = {
        "envs": engine.names,
        "identities": [each.identity for each in engine.envs],
        "seeds": first_seeds,
        **dataclasses.asdict(settings),
        "autoreset_mode": settings.autoreset_mode.value,
        **(dataclasses.asdict(atari) if atari else {}),
        **extra_config,
        **render,
        "machine_code": in_client,
        "stepper": "reference" if why_reference else "compiled",
        "stepper_reason": why_reference or "it is the default, and nothing prevents it",
        "versions": {name: machine.version_of(name) for name in _PACKAGES}
        | {"protocol": limits.PROTOCOL_VERSION, "servers": [s.welcome.software for s in servers]},
    }
    fixed = json.dumps(config, default=_as_json, skipkeys=True)
    owner, owned = os.getpid(), contextlib.ExitStack()

    def shut_down() -> None:
        if os.getpid() == owner:  # A forked child must not close its parent's pool at exit.
            owned.close()
            for notice in notices:
                warn(notice, FaultWarning)

    def current_config() -> dict[str, Any]:
        return dict(json.loads(fixed), workers=[*map(_describe, workers)])

    core = PoolCore(engine, state, pipeline, stepper, balancer, current_config, shut_down)
    owned.push(cleanup.pop_all())
    return core


def _opened_engine(
    packing: Packing,
    servers: list[ServerConnection],
    cleanup: contextlib.ExitStack,
    notices: list[str],
) -> Engine:
    """Start workers that have made their envs. Warnings from closing them will go to `notices`."""
    workers = packing.workers(packing.plan(servers))
    machine.reserve_files(_FILES_PER_WORKER * len(workers) + 64)
    engine = Engine(workers, packing.settings)
    cleanup.callback(lambda: notices.extend(engine.close()))
    engine.open()
    return engine


def _why_no_compiled_stepper(settings: PoolSettings) -> str | None:
    """Return why this process must use the reference stepper, or None if it need not."""
    if settings.preprocess_at == "client":
        return "preprocess_at='client' asks for it"
    if reason := fallback_reason():
        return f"this process runs no machine code: {reason}"
    return None if zmq_function("zmq_send") else "this build of pyzmq hides libzmq's functions"


def _why_without_mailbox(workers: list[WorkerHandle]) -> str | None:
    for worker in workers:
        if not worker.schema.has_mailbox:
            reason = worker.schema.fallback_reason or "it does not offer one"
            return f"a worker of {worker.server.address} has no mailbox: {reason}"
    return None


def _initial_state(
    seeds: list[int | None], envs: list[m.Description]
) -> tuple[EnvState, list[int | None]]:
    """Return the pool's `EnvState`, and the seed of each env's first reset.

    If the user gave no seed and the env was already seeded when it was made, the first reset keeps
    that seeding, and the returned seed is None.
    """
    entropy = secrets.randbelow(2**31 - len(seeds))  # Some envs accept only int32 seeds.
    filled = [entropy + slot if seed is None else seed for slot, seed in enumerate(seeds)]
    preseeded = {
        slot: seed
        for slot, env in enumerate(envs)
        if seeds[slot] is None and type(seed := env.metadata.get("seed")) is int and seed >= 0
    }
    state = EnvState(filled)
    state.reseed(list(preseeded), list(preseeded.values()))
    state.seed_due[list(preseeded)], state.episode[list(preseeded)] = False, -1
    return state, [None if slot in preseeded else seed for slot, seed in enumerate(filled)]


def _plain_pipeline(engine: Engine, state: EnvState, seating: Seating | None) -> Pipeline:
    """Return the pipeline for envs other than Atari, which changes no observation or action."""
    schema, rows, illegal_action = engine.schema, engine.latest_rows, engine.settings.illegal_action
    latest = rows.fields if seating else without_seat_axis(rows)
    observations = PlainObservations(state, latest, schema.observation_space)
    scores = _attached(engine, state, seating) or PlainScores(state, latest, illegal_action)
    stored = _seat_settings(seating) | {"illegal_action": illegal_action}
    actions = Actions(schema.action_space)
    return Pipeline(rows, actions, observations, scores, [stored] * state.count)


def _atari_pipeline(
    engine: Engine, state: EnvState, atari: AtariSettings, seating: Seating | None
) -> Pipeline:
    """Return the pipeline for Atari envs: sticky actions, a frame stack, and scores."""
    rows, frame = engine.latest_rows, engine.schema.observation_space
    assert isinstance(frame, spaces.Box)
    latest = without_seat_axis(rows)
    stack = FrameStack(state, latest["obs0"], frame, atari)
    actions: Actions
    if seating is None:
        kind = ContinuousActions if atari.continuous else StickyActions
        actions = kind(state, latest, engine.envs, atari)
        if len(actions.sets.distinct) > 1:
            # The workers do not know the action sets, so they cannot detect an illegal action,
            # as illegal_action="replace" and "terminate" would need.
            name = "With different action sets, illegal_action"
            checks.choice(name, engine.settings.illegal_action, ("allow", "refuse"))
            stack.mask = actions.sets.mask
    else:
        for unused in formats.ATARI_RECORD:  # Multi-agent snapshots store these too, as zeros.
            state.add(unused)
        actions = MultiAgentStickyActions(state, rows.fields["action"], engine.envs, atari)
    scores = _attached(engine, state, seating) or AtariScores(state, latest, atari)
    heights = [each.console.screen_size[0] for each in engine.envs if each.console]
    stored = {height: atari.stored(height) | _seat_settings(seating) for height in set(heights)}
    return Pipeline(rows, actions, stack, scores, [stored[height] for height in heights])


def _attached(engine: Engine, state: EnvState, seating: Seating | None) -> Seating | None:
    """Return `seating`, attached to the started envs, or None for single-agent envs."""
    if seating is not None:
        names = engine.schema.seat_names or []
        seating.attach(state, engine.latest_rows.fields, engine.names[0], names)
    return seating


def _seat_settings(seating: Seating | None) -> dict[str, Any]:
    return {} if seating is None else {"shuffle_seats": seating.shuffle}


def _open_request(
    specs: list[m.EnvSpec], settings: PoolSettings, atari: AtariSettings | None
) -> m.Open:
    """Return the request that makes a worker create these envs."""
    if atari is None:
        return m.Open(envs=specs, illegal_action=settings.illegal_action)
    place = settings.preprocess_at
    is_game = specs[0].kind in m.GAME_KINDS
    return m.Open(
        envs=specs,
        observe="ram" if atari.obs_type == "ram" else "screens" if place == "client" else "reduced",
        reduction=atari.reduction,
        extras=[key for key in atari.info_keys if key != "frame_actions"],
        frame_actions=atari.most_frames if "frame_actions" in atari.info_keys else None,
        max_episode_frames=atari.max_episode_frames,
        emulator=settings.emulator if is_game and settings.emulator != m.EMULATORS[0] else None,
        conventions=atari.conventions or None,
    )


def _describe(worker: WorkerHandle) -> dict[str, Any]:
    """Return a worker's entry in `pool.config["workers"]`."""
    request = worker.open_request
    reduces = {"screens": "client", "reduced": "worker"}.get(request.observe)
    return {
        "address": str(worker.server.address),
        "envs": len(worker.envs),
        "threads": worker.schema.threads,
        "transport": "frames" if worker.shared is None else "shared_memory",
        "preprocess_at": reduces if request.reduction else None,
        "emulator": worker.schema.emulator,
        "machine_code": machine_code.in_worker(worker),
    }


def _as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else repr(value)
