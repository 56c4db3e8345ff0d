"""The one stepping engine: submit an operation for some slots, then collect some."""

from __future__ import annotations

import bisect
import dataclasses
import itertools
import logging
import time
from collections.abc import Callable
from typing import Any

from envwire.client import faults
from envwire.client.exchange import Exchange
from envwire.client.faults import Fault
from envwire.client.journal import Job, narrowed
from envwire.client.link import BARE, Link
from envwire.client.settings import PoolSettings
from envwire.client.supervisor import GaveUpError, Supervisor
from envwire.protocol import machine
from envwire.protocol import messages as m
from envwire.protocol.errors import ErrorCode, UsageError, printable
from envwire.protocol.rows import Rows
from envwire.protocol.spin import SPIN_S

log = logging.getLogger("envwire.client")

Build = Callable[[list[int], slice], Any]  # From a worker's envs and their places in the call.
_REVIVES = (m.Reset, m.RestoreState)
_CLOSE_TIMEOUT_S = 2.0
_FEW_CORES = 4


class Engine:
    """A slot runs one operation at a time. Its outcome waits in these, by slot:

    `stage` (its row), `infos`, `answers` (a state, a value or a trace) and `faults`.
    """

    def __init__(self, links: list[Link], settings: PoolSettings) -> None:
        self.links, self._settings = links, settings
        local = sum(bool(link.source.address.path) for link in links)
        cores = machine.usable_cores()
        spare_cores = cores - local
        with machine.batch_threads(spare_cores < 0):  # ZeroMQ's threads start here.
            self._exchange = Exchange(self._deliver, SPIN_S * (spare_cores > 0))
        self._supervisor = Supervisor(self._exchange, settings)
        self._link_of = [link for link in links for _ in link.slots]
        self.count = len(self._link_of)
        # Waking for a reply costs more than handling it. So while more envs than this are awaited
        # replies may gather, unless there are so many cores that it is they who wait for us.
        self._crowd = cores * self.count // len(links) if cores <= _FEW_CORES else self.count
        self.infos: dict[int, dict[Any, Any]] = {}
        self.answers: dict[int, Any] = {}
        self.faults: dict[int, Fault] = {}
        self.lost: dict[int, Fault] = {}  # Envs whose episode no worker holds any more.
        self.recoveries = 0
        self.notices: list[str] = []  # Warned of later: a warning may be set to raise.
        self._started: set[int] = set()
        self._busy: set[int] = set()
        self._awaited: set[int] = set()
        self._queue: dict[int, None] = {}

    def start(self) -> None:
        self._supervisor.start(self.links)
        schemas = [link.schema for link in self.links]
        self.envs = [each for schema in schemas for each in schema.envs]
        self.names = [printable(each.name[:100]) for each in self.envs]
        traits = [(s.observation_space, s.action_space, s.staged_row) for s in schemas]
        if any(each != traits[0] for each in traits):
            raise UsageError(
                f"{sorted(set(self.names))} differ in their spaces or screens. Make one pool for "
                "each; for games, set screen_size and leave 'screen' out of info_keys."
            )
        self.schema = schemas[0]
        self.stage = Rows(self.schema.staged_row, self.count)
        for link in self.links:
            link.attach(self.stage)

    def submit(self, slots: list[int], build: Build, queued: bool = False) -> None:
        """Send one request to each worker of the ascending `slots`."""
        self._busy.update(slots)
        start, whole = 0, len(slots) == self.count
        while start < len(slots):
            link = self._link_of[slots[start]]
            if whole:
                own, envs = link.slots, link.envs
            else:
                own = slots[start : bisect.bisect_right(slots, link.slots[-1], start)]
                envs = [slot - link.slots[0] for slot in own]
            job = Job(build(envs, slice(start, start + len(own))), own, queued)
            start += len(own)
            if self.lost or not link.ready:
                self._send_with_care(link, job)
            else:
                self._send(link, job)

    def skip(self, slots: list[int]) -> None:
        """Queue slots that have nothing to do."""
        self._queue.update(dict.fromkeys(slots))

    def collect(self, slots: list[int]) -> None:
        self._awaited = awaited = self._busy.intersection(slots)
        while awaited:
            if len(awaited) > self._crowd:
                self._exchange.doze(self._link_of[max(awaited)])
            self._pump()
        if self._queue:
            for slot in slots:
                self._queue.pop(slot, None)

    def first(self, count: int) -> list[int]:
        """Return the `count` queued slots that finished first, so that none starves."""
        if len(self._queue) >= count:  # Or envs that are always ready would keep the rest unseen.
            self._exchange.catch_up()
        while len(self._queue) < count or self._exchange.faulty:
            self._pump()
        return list(itertools.islice(self._queue, count))

    def take_faults(self, slots: list[int]) -> dict[int, Fault]:
        if not self.faults:
            return {}
        return {slot: self.faults.pop(slot) for slot in slots if slot in self.faults}

    def restage(self, slot: int, row: Any) -> None:
        """Put one row of a rollout's trace on the stage."""
        link = self._link_of[slot]
        link.stage([slot - link.slots[0]], row[None])

    def _pump(self) -> None:
        exchange = self._exchange
        if exchange.faulty:
            self._repair(next(iter(exchange.faulty)))
        else:
            exchange.pump()

    def _send(self, link: Link, job: Job) -> None:
        link.send(job)
        if link.journal is not None and link.journal.count(job):
            link.send(Job(m.CloneState(envs=link.envs), []))

    def _send_with_care(self, link: Link, job: Job, again: bool = False) -> None:
        """Send what can be sent, and end the rest with the fault that lost its env."""
        request = job.request
        if not link.ready and type(request) in _REVIVES:
            self._revive(link)
        possible = [
            position
            for position, slot in enumerate(job.slots)
            if link.ready and (slot not in self.lost or _revives(request, position))
        ]
        if len(possible) < len(job.slots):
            kept = [job.slots[position] for position in possible]
            dropped = [slot for slot in job.slots if slot not in kept]
            self.faults.update({slot: self.lost[slot] for slot in dropped})
            self._finish(dropped, job.queued)
            job = dataclasses.replace(job, request=narrowed(request, possible), slots=kept)
        if job.slots:
            link.send(job) if again else self._send(link, job)

    def _deliver(self, link: Link, job: Job, reply: Any) -> None:
        if not link.ready:  # The supervisor is waiting for it.
            job.reply = reply
            return
        if reply is BARE and type(job.request) is m.Step:
            link.stage_shared(job.request.envs)
            if link.journal is not None:
                link.journal.jobs.append(job)
            link.failures = 0
            self._finish(job.slots, job.queued)
            return
        request, slots, kind = job.request, job.slots, type(reply)
        if not slots:
            if link.journal is not None and type(request) is m.CloneState:
                link.journal.restart(reply.states if kind is m.States else [])
            return
        if kind is m.Error:
            self.faults.update(dict.fromkeys(slots, _fault(reply)))
            self._finish(slots, job.queued)
            return
        if kind is m.Result:
            if link.shared is None:
                link.stage(request.envs, reply.rows)
            else:
                link.stage_shared(request.envs)
            if reply.infos is not None:
                self.infos.update(zip(slots, reply.infos, strict=True))
        if type(request) is not m.Step:
            self._note(link, job, reply)
        for failure in reply.failures or ():
            slot = link.slots[failure.env]
            self.faults[slot] = fault = _fault(failure)
            if kind is m.Result and not fault.harmless:
                self._started.discard(slot)
        if link.journal is not None and type(request) not in (m.CloneState, m.Render):
            link.journal.jobs.append(job)
        # Where faults truncate, a reset follows each one and proves nothing.
        if type(request) is not m.Reset or self._settings.on_fault != "truncate":
            link.failures = 0
        self._finish(slots, job.queued)

    def _note(self, link: Link, job: Job, reply: Any) -> None:
        request, failed = job.request, {failure.env for failure in reply.failures or ()}
        answers = link.answers_of(reply)
        for position, (env, slot) in enumerate(zip(request.envs, job.slots, strict=True)):
            if answers is not None:
                self.answers[slot] = answers[position]
            if env not in failed and type(request) in _REVIVES:
                self._started.add(slot)
                self.lost.pop(slot, None)
            elif env not in failed and type(request) is m.SetAttr:
                link.attributes[env, request.name] = request.values[position]

    def _finish(self, slots: list[int], queued: bool) -> None:
        self._busy.difference_update(slots)
        self._awaited.difference_update(slots)
        if queued:
            self.skip(slots)

    def _repair(self, link: Link) -> None:
        unanswered, began = list(link.pending), time.monotonic()
        fault = self._supervisor.retire(link)
        if link.journal is not None:
            try:
                checks = self._supervisor.rebuild(link, fault, replay=True)
            except GaveUpError as failure:
                fault = failure.fault
            else:
                self._resume(link, fault, checks, unanswered, time.monotonic() - began)
                return
        link.pending.clear()
        self.lost.update(dict.fromkeys(link.slots, fault))
        for job in unanswered:
            self.faults.update(dict.fromkeys(job.slots, fault))
            self._finish(job.slots, job.queued)

    def _resume(
        self, link: Link, fault: Fault, checks: dict[int, int], unanswered: list[Job], took_s: float
    ) -> None:
        expected = self.stage.fields["check"]
        cause = f"{fault.cause}, and the episode could not be replayed (the env is not "
        cause += "deterministic, or its action log is past the cap)"
        for env, slot in enumerate(link.slots):
            if slot in self._started and checks.get(env) != expected[slot]:
                self.lost.setdefault(slot, Fault(fault.code, cause, unreplayable=True))
        link.ready = True
        for job in unanswered:
            self._send_with_care(link, job, again=True) if job.slots else link.send(job)
        self.recoveries += 1
        told = faults.describe(dict.fromkeys(link.slots, fault), self.names)
        log.info("%s Replaced in %.3f s.", told, took_s)
        self.notices.append(f"{told} A new worker took over.")

    def _revive(self, link: Link) -> None:
        """Give a link that is down a worker with fresh envs, if its budget allows."""
        if time.monotonic() < link.retry_at and self._settings.on_fault == "truncate":
            return
        if link.retry_at:
            link.retry_at, link.failures = 0.0, 0
        try:
            self._supervisor.rebuild(link, self.lost[link.slots[0]], replay=False)
        except GaveUpError as failure:
            self.lost.update(dict.fromkeys(link.slots, failure.fault))
            return
        if link.journal is not None:
            link.journal.restart([])
        link.ready = True

    def heal(self) -> None:
        """Forget every operation under way, after an interrupt that may have struck anywhere.

        Each worker finishes what it has received. Anything older that still reaches it has too
        low an id, and is refused.
        """
        self._exchange.renew()
        for outcome in (self._busy, self._queue, self.faults, self.infos, self.answers):
            outcome.clear()
        for link in self.links:
            fault = link.fault
            link.pending.clear()
            if link.ready and fault is None:
                self._exchange.connect(link)
                link.send(Job(m.CloneState(envs=link.envs) if link.journal else m.Ping(), []))
            elif link.lease is not None or not self.lost.keys() >= set(link.slots):
                self._exchange.fail(link, ErrorCode.CRASH, "was being replaced at an interrupt")
                self._repair(link)

    def close(self) -> None:
        """Let the envs close. Whatever is still running afterwards, its server kills."""
        try:
            self._exchange.renew()
            closing = [link for link in self.links if link.lease and link.fault is None]
            for link in closing:
                link.ready = False
                self._exchange.connect(link)
                link.send(Job(m.Close(), []))
            deadline = time.monotonic() + _CLOSE_TIMEOUT_S
            while time.monotonic() < deadline and any(
                link.pending and link.fault is None for link in closing
            ):
                self._exchange.pump()
        finally:
            self._exchange.close()
            for link in self.links:
                link.forget_memory()


def _revives(request: Any, position: int) -> bool:
    """Say whether this part of a request needs nothing of the env's past."""
    if type(request) is m.Reset:
        return request.seeds[position] is not None
    return type(request) is m.RestoreState


def _fault(told: m.Error | m.Failure) -> Fault:
    known = ErrorCode.STEP_ERROR <= told.code <= max(ErrorCode)
    return Fault(told.code if known else ErrorCode.PROTOCOL, told.message, told.traceback)
