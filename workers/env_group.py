"""Carries out requests on a worker's envs. Sockets and sessions are handled by `loop`."""

from __future__ import annotations

import contextlib
import copy
import mmap
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import gymnasium
import numpy as np

from envwire.native.settings import fallback_reason
from envwire.protocol import checks, codec, limits, rows, spaces, values
from envwire.protocol import messages as m
from envwire.protocol.actions import ILLEGAL_ACTION_POLICIES
from envwire.protocol.errors import (
    DeniedError,
    ErrorCode,
    NeedsResetError,
    NotDeterministicError,
    SnapshotError,
    UsageError,
)
from envwire.steppath import state_buffers, tasks
from envwire.system import host
from envwire.system.processes import pickles
from envwire.workers import sendable
from envwire.workers.backends import actions
from envwire.workers.backends.base import Backend
from envwire.workers.backends.catalog import Catalog
from envwire.workers.backends.formats import GroupSchema
from envwire.workers.kept_files import keeping_files

if TYPE_CHECKING:
    from envwire.native.threads import ThreadPool

Outcome = tuple[list[Any], list[m.Failure]]  # Each env's info or None, and the failures.


class EnvGroup:
    """The envs of one worker, and the rows that hold their latest results.

    A request is validated as a whole before any env changes. After that, an env that raises fails
    alone: the reply lists its Failure, and has the results of the other envs.

    Attributes:
        opened: The reply to the Open request.
        row: The dtype of one env's row.
        all: The indices of all envs.
        batched: Faster operations on many envs at once, or None if the back end has none.
    """

    def __init__(
        self, request: m.Open, catalog: Catalog, generation: int, spin_s: float = 0.0
    ) -> None:
        if request.threads is not None:
            checks.integer("threads", request.threads, 1, limits.MAX_THREADS_PER_WORKER)
        checks.choice("illegal_action", request.illegal_action, ILLEGAL_ACTION_POLICIES)
        if request.max_episode_frames is not None:
            checks.integer("max_episode_frames", request.max_episode_frames, 1, 2**62)
        for name in request.conventions or ():
            checks.choice("A convention", name, m.CONVENTIONS)
            if any(spec.kind not in ("atari", "mock") for spec in request.envs):
                raise UsageError(
                    "Only games of one player take max_pool, count_prologue, continuous and "
                    "life_loss='stop'. Leave them out, or use another preset."
                )
        if request.frame_actions and any(s.kind not in ("atari", "mock") for s in request.envs):
            raise UsageError("Only games of one player list frame_actions. Leave that key out.")
        self._request, self._catalog, self._generation = request, catalog, generation
        self._backends = [self._build(spec) for spec in request.envs]
        self._sends_objects = bool(request.objects and catalog.trusting)
        self._started = [False] * len(self._backends)  # Whether each env was reset or restored.
        # Envs that raised. They are rebuilt at their next reset or restore.
        self._broken: set[int] = set()
        self.all = list(range(len(self._backends)))
        self._shared = False
        self._threads: ThreadPool | None = None
        self._spin_s = spin_s
        self._publishes = any(type(b).publish is not Backend.publish for b in self._backends)
        self._refuses_illegal = request.illegal_action == "refuse"
        schema = self._schema()
        self.row, self._action_reader = schema.row, schema.action_reader
        self._action_space = schema.action_space
        self.opened = self._describe(schema)
        self._bind(None)
        if self._threads is not None and self._threads.threads > 1:
            self.opened.threads = self._threads.threads
        self.opened.branches = bool(self.batched) or None

    def _thread_pool(self) -> ThreadPool:
        """Return the worker's threads, which start when a batched back end first asks for them."""
        from envwire.native.threads import ThreadPool

        if self._threads is None:
            count = min(self._request.threads or 1, len(self.all), host.usable_cores())
            self._threads = ThreadPool(count, len(self.all), self._spin_s)
        return self._threads

    def _build(self, spec: m.EnvSpec, again: bool = False) -> Backend:
        """Make one env. A replacement for a lost env must not truncate that env's log files."""
        is_replacement = (again or self._generation) and spec.kind not in m.ATARI_KINDS
        with keeping_files() if is_replacement else contextlib.nullcontext():
            # Copy the spec: an env may modify its options, and arrays in a message are read-only.
            return self._catalog.build(copy.deepcopy(spec), self._request, self._generation, again)

    def _schema(self) -> GroupSchema:
        descriptions = [backend.description for backend in self._backends]
        first, *others = (backend.format() for backend in self._backends)
        if any(other != first for other in others):
            listed = sorted({each.name for each in descriptions})
            raise UsageError(f"{listed} differ in their spaces. Make one pool for each.")
        return first.schema(descriptions)

    def _describe(self, schema: GroupSchema) -> m.Opened:
        first, request = self._backends[0], self._request
        emulators = {backend.emulator for backend in self._backends}
        # Machine code runs the console, the pixel reduction and the mailbox.
        wants_console = request.emulator != "ale" and request.envs[0].kind in m.GAME_KINDS
        reduces = request.observe == "reduced"
        reason = fallback_reason() if wants_console or reduces or request.mailbox else None
        return m.Opened(
            envs=[backend.description for backend in self._backends],
            observation_space=spaces.to_data(schema.observation_space),
            action_space=spaces.to_data(schema.action_space),
            fields=rows.field_table(schema.row),
            row_bytes=schema.row.itemsize,
            seats=first.seats or rows.SEATS,
            action_meta_size=schema.action_meta_size,
            seat_names=first.seat_names,
            traits=sendable.plain(first.traits()),
            checkpoints=first.takes_checkpoints or None,
            emulator="ale" if "ale" in emulators else first.emulator,
            machine_code="console" in emulators or (reduces and reason is None),
            fallback_reason=reason,
        )

    @property
    def size(self) -> int:
        """The size of all rows together, in bytes."""
        return self.row.itemsize * len(self._backends)

    def offer_mailbox(self) -> None:
        """Announce in `opened` that this worker supports a mailbox."""
        self.opened.machine_code, self.opened.mailbox = True, m.MAILBOX

    def task_format(self, frames: int | None) -> tasks.TaskFormat:
        """Return the layout of mailbox tasks. `frames` is the frames per step of Atari envs."""
        if self._request.envs[0].kind in m.ATARI_KINDS:
            frames = checks.integer("frames", frames, 1, tasks.MAX_FRAMES)
        elif frames is not None:
            raise UsageError("Only Atari envs have frames. Leave them out of Share.")
        form = tasks.TaskFormat(self._request, self._action_space, self._backends[0].seats, frames)
        if form.problem:
            raise UsageError(f"These envs cannot use a mailbox: {form.problem}. Send messages.")
        return form

    def move_rows(self, memory: mmap.mmap, is_shared: bool) -> None:
        """Move the rows to `memory`. If the client shares it, replies no longer carry them."""
        memory[: self.size] = self._rows.raw.tobytes()
        self._bind(memory)
        self._shared = is_shared

    def copy_rows(self) -> np.ndarray:
        return self._rows.raw.copy()

    def unshare(self, saved_rows: np.ndarray) -> None:
        """In a new standby: go back to private rows, with their content from before the fork.

        The shared rows belong to the worker, which has gone on writing to them.
        """
        self._bind(None)
        self._rows.raw[:], self._shared = saved_rows, False

    @property
    def needs_standby(self) -> bool:
        return any(backend.needs_standby for backend in self._backends)

    def _bind(self, memory: mmap.mmap | None) -> None:
        self._rows = rows.Rows(self.row, len(self._backends), memory)
        for env, backend in enumerate(self._backends):
            backend.bind(self._rows, env)
        self.batched = self._backends[0].batched(self._backends, self._thread_pool)

    def close(self) -> list[Exception]:
        """Close all envs, even if some raise. Return their exceptions."""
        errors = []
        if self._threads is not None:
            self._threads.close()
        for backend in self._backends:
            try:
                backend.close()
            except Exception as error:
                errors.append(error)
        return errors

    def handle(self, request: m.EnvRequest) -> m.EnvReply:
        envs = request.envs
        self._check_envs(envs)
        match request:
            case m.Step():
                return self._result(envs, *self.step(request))
            case m.Reset():
                return self._result(envs, *self.reset(request))
            case m.CloneState():
                return self._clone(request)
            case m.RestoreState():
                return self._restore(request)
            case m.Rollout():
                return self.rollout(request)
            case m.GetRam():
                self._check_has_ram()
                return _values(*self._query(envs, lambda backend, _: backend.get_ram(), True))
            case m.SetRam():
                return self._set_ram(request)
            case m.Render():
                return _values(*self._query(envs, lambda backend, _: backend.render(), True))
            case m.Call():
                return self._call(request)
            case m.SetAttr():
                return self._set_attr(request)
            case m.Branch():
                raise UsageError("A Branch needs state buffers. Send RestoreState and Rollout.")

    def _check_envs(self, envs: list[int]) -> None:
        if envs != self.all and not (
            envs and envs == sorted(set(envs)) and envs[0] >= 0 and envs[-1] < len(self.all)
        ):
            raise UsageError(f"envs must ascend, without repeats, from 0 to {self.all[-1]}.")

    def step(self, request: m.Step) -> Outcome:
        envs, backends = request.envs, self._backends
        self._check_envs(envs)
        chosen = self._action_reader.read(request.actions, len(envs))
        for env in envs:
            if not backends[env].running:
                self._refuse_without_episode([env])
        if self.batched is not None:
            arrays = [*map(np.ascontiguousarray, request.actions)]
            self.batched.prepare().run(self.batched.step_job(arrays), np.array(envs, np.uint16))
            return [None] * len(envs), []
        if self._refuses_illegal and not all(map(self._allows, envs, chosen)):
            raise UsageError("An action is not legal now. Choose one that the mask allows.")
        infos: list[Any] = []
        failures = []
        for env, action in zip(envs, chosen, strict=True):
            try:
                infos.append(backends[env].step(action))
            except Exception as error:
                infos.append(None)
                failures.append(self._mark_broken(env, error, ErrorCode.STEP_ERROR))
        for env in envs if self._publishes else ():
            if env not in self._broken:
                backends[env].publish()
        return infos, failures

    def reset(self, request: m.Reset) -> Outcome:
        envs = request.envs
        self._check_envs(envs)
        _check_seeds(request.seeds, envs)
        _check_lengths(envs, request.keep_game)
        _check_lengths(envs, request.pool_prologue)
        self._catalog.check_options(request.options or ())
        if request.prologue is not None:
            actions.check_prologue(request.prologue, len(envs))
        infos, failures = [], []
        for position, env in enumerate(envs):
            try:
                infos.append(self._rebuilt_if_broken(env).reset(request, position))
                self._started[env] = True
            except Exception as error:
                infos.append(None)
                failures.append(self._mark_broken(env, error, ErrorCode.RESET_ERROR))
        return infos, failures

    def _clone(self, request: m.CloneState) -> m.States:
        """Clone the envs. Only a recovery checkpoint may clone envs before their first reset."""
        is_checkpoint = bool(request.checkpoint and self.opened.checkpoints)
        room, compiled = limits.MAX_PAYLOAD_BYTES, self._compiled_clones(request.envs)

        def clone(backend: Backend, position: int) -> np.ndarray:
            nonlocal room
            if (env := request.envs[position]) in self._broken:
                self._refuse_without_episode([env])
            state = compiled[env] if env in compiled else np.frombuffer(backend.clone(), np.uint8)
            if state.nbytes + 8 > room:
                raise SnapshotError(
                    "This worker's states are too large for one message. Lower envs_per_worker."
                )
            room -= state.nbytes + 8
            return state

        states, failures = self._query(request.envs, clone, needs_episode=not is_checkpoint)
        return m.States(states=states, failures=failures)

    def _compiled_clones(self, envs: list[int]) -> dict[int, np.ndarray]:
        """Return the states of those of `envs` that generated code can clone."""
        envs = [env for env in envs if self._started[env]]
        if self.batched is None or not envs:
            return {}
        buffers = np.empty((len(envs), limits.STATE_BUFFER_BYTES), np.uint8)
        left = set(self.batched.clone(np.array(envs, np.uint16), buffers, np.arange(len(envs))))
        return {env: state_buffers.read(buffers[i]) for i, env in enumerate(envs) if i not in left}

    def _restore(self, request: m.RestoreState) -> m.Result:
        envs = request.envs
        seeds = request.seeds or [None] * len(envs)
        _check_seeds(seeds, envs)
        _check_lengths(envs, request.states)
        states, failures, refusal = [state.tobytes() for state in request.states], [], None
        try:
            self._backends[0].check_restore(states)
        except SnapshotError as error:
            refusal = error
        for env, state, seed in zip(envs, states, seeds, strict=True):
            try:
                if refusal is not None:
                    raise refusal
                self._restore_one(env, state, seed, bool(request.blind))
                self._started[env] = True
            except NotDeterministicError as error:
                failures.append(self._mark_broken(env, error, error.code))
            except (SnapshotError, DeniedError) as error:  # Refused before anything changed.
                failures.append(failure_of(env, error))
            except Exception as error:
                failures.append(self._mark_broken(env, error, ErrorCode.RESET_ERROR))
        return self._result(envs, [], failures)

    def _restore_one(self, env: int, state: bytes, seed: int | None, blind: bool) -> None:
        backend = self._backend_for_state(env, state)
        was_new = backend.is_new
        try:
            (backend.restore_without_observation if blind else backend.restore)(state, seed)
        except NotDeterministicError:
            if was_new:
                raise
            # State left in this instance may have misled the replay. Try again on a new one.
            self._rebuild(env).restore(state, seed)

    def rollout_actions(self, request: m.Rollout) -> list[list[Any]]:
        """Validate a rollout's actions, and return them by step and then by env."""
        envs, arrays = request.envs, request.actions
        if not arrays or any(a.shape[:2] != arrays[0].shape[:2] or a.ndim < 2 for a in arrays):
            raise UsageError("A rollout's actions are shaped (envs, steps, ...).")
        most = rows.rollout_limit(self.row, len(envs))
        steps = checks.integer("A rollout's length", arrays[0].shape[1], 1, most)
        return [
            self._action_reader.read([a[:, t] for a in arrays], len(envs)) for t in range(steps)
        ]

    def rollout(self, request: m.Rollout) -> m.Result:
        envs, plans = request.envs, self.rollout_actions(request)
        self._refuse_without_episode([env for env in envs if not self._backends[env].running])
        floor = request.life_loss_floor
        lives = None if floor is None else self._rows.fields.get("lives")
        infos: list[Any] = [None] * len(envs)
        trace, failures = [], []
        for position, env in enumerate(envs):
            backend, played = self._backends[env], []
            try:
                for plan in plans:
                    if self._refuses_illegal and not backend.allows(plan[position]):
                        break
                    before = lives is not None and int(lives[env])
                    infos[position] = backend.step(plan[position])
                    backend.publish()
                    played.append(self._rows.raw[env].copy())
                    if not backend.running or (lives is not None and floor <= lives[env] < before):
                        break
            except Exception as error:
                failures.append(self._mark_broken(env, error, ErrorCode.STEP_ERROR))
            trace.append(np.array(played, np.uint8).reshape(-1, self.row.itemsize))
        result = self._result(envs, infos, failures)
        result.trace = trace
        return result

    def use_state_buffers(
        self, envs: list[int], buffers: np.ndarray, restore: bool, indices: np.ndarray | None = None
    ) -> None:
        """Clone the envs to state buffers, or restore them from there without observations.

        `indices` has the buffer for each of `envs`. By default env i uses buffer i. If this raises,
        some of the envs may have been restored.
        """
        self._check_envs(envs)
        if self.batched is None or self._broken:
            raise UsageError("These envs have no state buffers. Use CloneState and RestoreState.")
        self._refuse_without_episode([env for env in envs if not (restore or self._started[env])])
        numbers = np.array(envs, np.uint16)
        indices = numbers if indices is None else indices
        in_code = self.batched.restore if restore else self.batched.clone
        for position in in_code(numbers, buffers, indices):
            backend, buffer = self._backends[envs[position]], buffers[indices[position]]
            if restore:
                backend.restore_without_observation(state_buffers.read(buffer).tobytes(), None)
            elif not state_buffers.write(buffer, backend.clone()):
                raise SnapshotError("A state does not fit its buffer. Use CloneState.")
        for env in envs if restore else ():
            self._started[env] = True

    def _check_has_ram(self) -> None:
        if any(spec.kind not in m.GAME_KINDS for spec in self._request.envs):
            raise UsageError("Only Atari games have RAM. For other envs, send Call or SetAttr.")

    def _set_ram(self, request: m.SetRam) -> m.Result:
        envs, addresses, values = request.envs, request.addresses, request.values
        self._check_has_ram()
        for address in addresses:
            checks.integer("An address", address, 0, rows.RAM_BYTES - 1)
        if values.dtype != np.uint8 or values.shape != (len(envs), len(addresses)):
            raise UsageError("SetRam takes values as uint8, shaped (envs, addresses).")
        self._refuse_without_episode([e for e in envs if not (request.hold or self._started[e])])
        for env, own in zip(envs, values.tolist(), strict=True):
            self._backends[env].set_ram(dict(zip(addresses, own, strict=True)), bool(request.hold))
        return self._result(envs, [], [])

    def _call(self, request: m.Call) -> m.Values:
        self._catalog.check_attribute(request.name)
        self._check_pickles([*request.args, *request.kwargs.values()])

        def call(backend: Backend, _: int) -> Any:
            answer = backend.call(request.name, request.args, request.kwargs)
            if self._sends_objects:
                return answer if values.is_plain(answer) else pickles.dump(answer)
            return sendable.answer(answer)

        return _values(*self._query(request.envs, call))

    def _set_attr(self, request: m.SetAttr) -> m.Values:
        self._catalog.check_attribute(request.name)
        _check_lengths(request.envs, request.values)
        self._check_pickles(request.values)

        def assign(backend: Backend, position: int) -> None:
            backend.set_attr(request.name, request.values[position])

        return _values(*self._query(request.envs, assign))

    def _check_pickles(self, given: list[Any]) -> None:
        if not self._sends_objects and any(type(each) is values.Pickled for each in given):
            raise DeniedError("Only a pool's private server takes pickles. Send plain data.")

    def _query(
        self, envs: list[int], ask: Callable[[Backend, int], Any], needs_episode: bool = False
    ) -> tuple[list[Any], list[m.Failure] | None]:
        """Call `ask(backend, position)` for each env, and return the answers and any failures.

        An exception in `ask` does not end the env's episode, unlike an exception in a step.
        """
        answers, failures = [], []
        for position, env in enumerate(envs):
            try:
                if needs_episode and not self._started[env]:
                    self._refuse_without_episode([env])
                answers.append(ask(self._backends[env], position))
            except Exception as error:
                answers.append(None)
                failures.append(failure_of(env, error))
        return answers, failures or None

    def _allows(self, env: int, action: Any) -> bool:
        return self._backends[env].allows(action)

    def _refuse_without_episode(self, envs: list[int]) -> None:
        """Raise NeedsResetError if `envs`, which lists envs without an episode, is not empty."""
        if envs:
            raise NeedsResetError(f"Env {envs[0]} of this worker has no episode. Send Reset.")

    def _mark_broken(self, env: int, error: Exception, code: ErrorCode) -> m.Failure:
        self._broken.add(env)
        self._started[env] = self._backends[env].running = False
        failure = failure_of(env, error)
        failure.code = int(code)
        return failure

    def _rebuilt_if_broken(self, env: int) -> Backend:
        """Return the env's back end for a reset, after rebuilding it if it has raised."""
        if env in self._broken:
            broken = self._backends[env]
            self._rebuild(env).inherit(broken)
        return self._backends[env]

    def _backend_for_state(self, env: int, state: bytes) -> Backend:
        """Return a back end that can restore this state, rebuilding the env if necessary.

        Raises DeniedError if restoring the state would do what this client is not allowed to.
        """
        backend = self._backends[env]
        fits = backend.can_restore(state, self._catalog)  # Checks permissions, even if broken.
        return backend if fits and env not in self._broken else self._rebuild(env)

    def _rebuild(self, env: int) -> Backend:
        with contextlib.suppress(Exception):
            self._backends[env].close()
        backend = self._build(self._request.envs[env], again=True)
        backend.bind(self._rows, env)
        self._backends[env] = backend
        self.batched = backend.batched(self._backends, self._thread_pool)
        self._broken.discard(env)
        return backend

    def sendable_info(self, info: dict[Any, Any] | None) -> Any:
        """Return an env's info in the form that this client may receive."""
        return (pickles.dump_info if self._sends_objects else sendable.info)(info or {})

    def task_result(self, envs: list[int], infos: list[Any], failures: list[m.Failure]) -> m.Result:
        """Return the reply for mailbox tasks. It has no rows if the tasks named unknown envs."""
        info_of, envs = dict(zip(envs, infos, strict=True)), sorted(envs)
        infos = [info_of[env] for env in envs]
        result = self._result(envs if envs[-1] < len(self.all) else [], infos, failures)
        result.played = envs
        return result

    def _result(self, envs: list[int], infos: list[Any], failures: list[m.Failure]) -> m.Result:
        result = m.Result(failures=failures or None)
        if any(infos):
            result.infos = [*map(self.sendable_info, infos)]
        if not self._shared:
            result.rows = self._rows.raw if envs == self.all else self._rows.raw[envs]
        return result


def failure_of(env: int, error: Exception) -> m.Failure:
    reply = codec.describe(error)
    return m.Failure(env=env, code=reply.code, message=reply.message, traceback=reply.traceback)


def _values(answers: list[Any], failures: list[m.Failure] | None) -> m.Values:
    """Build a Values reply, with any spaces among the answers converted to plain data."""
    places = [i for i, answer in enumerate(answers) if isinstance(answer, gymnasium.Space)]
    for place in places:
        answers[place] = spaces.to_data(answers[place])
    return m.Values(values=answers, spaces=places or None, failures=failures)


def _check_lengths(envs: list[int], items: Sequence[Any] | None) -> None:
    if items is not None and len(items) != len(envs):
        raise UsageError(f"Got {len(items)} values for {len(envs)} envs. Send one for each.")


def _check_seeds(seeds: Sequence[int | None], envs: list[int]) -> None:
    _check_lengths(envs, seeds)
    for seed in seeds:
        if seed is not None:
            checks.integer("A seed", seed, 0, limits.MAX_SEED)
