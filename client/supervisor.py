"""Starts a link's worker, and after a fault replaces it and replays its journal."""

from __future__ import annotations

import dataclasses
import logging
import time
from typing import Any

from envwire.client import faults
from envwire.client.exchange import Exchange
from envwire.client.faults import Fault
from envwire.client.journal import Job, narrowed
from envwire.client.link import Link
from envwire.client.memory import offer_memory
from envwire.client.placement import Placement
from envwire.client.schema import read_schema
from envwire.client.settings import PoolSettings
from envwire.client.sources import Source
from envwire.protocol import messages as m
from envwire.protocol.errors import ConnectError, Error, ErrorCode, ProtocolError, error_for
from envwire.protocol.rows import Rows

log = logging.getLogger("envwire.client")

# A kill can hit any request once. One that three workers in a row fail at is the cause itself.
_MAX_STRIKES = 3
_REST_S = 60.0  # How long on_fault="truncate" leaves a link alone once it has given up.


class GaveUpError(Exception):
    def __init__(self, fault: Fault) -> None:
        self.fault = fault


class _FailedAgainError(Exception):
    """The link's `fault` says how."""


class Supervisor:
    def __init__(self, exchange: Exchange, settings: PoolSettings) -> None:
        self._exchange, self._settings = exchange, settings

    def start(self, links: list[Link]) -> None:
        """Bring up a new pool's workers, all at once. Any failure is raised."""
        self._placement = Placement(links, self._settings.reconnect_timeout_s)
        try:
            for source in dict.fromkeys(link.source for link in links):
                self._launch([link for link in links if link.source is source])
            self._open(links)
        except _FailedAgainError:
            link = next(link for link in links if link.fault is not None)
            names = {spec.index: spec.name for spec in link.open_request.envs}
            lost = dict.fromkeys(link.slots, self.retire(link))
            raise faults.as_error(lost, names, "It failed while making its envs.") from None
        for link in links:
            link.ready = True

    def retire(self, link: Link) -> Fault:
        """End the faulty worker, and return its fault with all that is known of the cause."""
        fault, lease = link.fault, link.lease
        assert fault is not None
        link.ready = False
        self._exchange.disconnect(link)
        if lease is not None:
            death = link.source.release(lease, gone=fault.code == ErrorCode.CRASH)
            cause = f"the worker (pid {lease.pid} of {link.source.address}) {death or fault.cause}"
            fault = Fault(ErrorCode.CRASH if death else fault.code, cause)
            if link.pending:
                link.pending[0].strikes += 1
        link.lease = link.shared = None
        link.fault = None
        link.failures += 1
        self._exchange.faulty.pop(link, None)
        return fault

    def rebuild(self, link: Link, fault: Fault, replay: bool) -> dict[int, int]:
        """Give a retired link a new worker. Return the replayed checks by env, or give up."""
        while True:
            if link.pending and link.pending[0].strikes >= _MAX_STRIKES:
                asked = type(link.pending[0].request).__name__
                raise self._give_up(link, fault, f"this came back on each replay of {asked}")
            if link.failures > self._settings.max_restarts:
                raise self._give_up(link, fault, "its restarts are used up (max_restarts)")
            if link.failures > 1:
                time.sleep(min(0.01 * 2 ** min(link.failures - 1, 10), 1.0))
            try:
                self._place(link)
                checks = self._replay(link) if replay else {}
                for (env, name), value in link.attributes.items():
                    if env not in checks:  # The others' states and journal have brought theirs.
                        self._ask(link, Job(m.SetAttr(envs=[env], name=name, values=[value]), []))
                return checks
            except _FailedAgainError:
                fault = self.retire(link)
            except Error as error:
                if link.lease is not None:
                    self._exchange.fail(link, error.code, "")
                    self.retire(link)
                traceback = getattr(error, "remote_traceback", "")
                fault = dataclasses.replace(fault, traceback=traceback)
                raise self._give_up(link, fault, f"no new one started: {error.args[0]}") from None

    def _give_up(self, link: Link, fault: Fault, why: str) -> GaveUpError:
        link.pending.clear()
        link.retry_at = time.monotonic() + _REST_S
        return GaveUpError(dataclasses.replace(fault, cause=f"{fault.cause}, and {why}"))

    def _place(self, link: Link) -> None:
        """Open the link's envs in a new worker: of its own source, or failing that of another."""
        placement, home, pause_s = self._placement, link.source, 0.02
        while True:
            for source in placement.choices(link):
                if source is not home:
                    if self._move(link, source):
                        return
                    continue
                try:
                    self._launch([link])
                except ConnectError as error:
                    placement.failed(home)
                    refusal = error
                else:
                    placement.answered(home)
                    self._open([link])
                    return
            if placement.is_overdue(home):
                raise refusal
            time.sleep(pause_s)
            pause_s = min(2 * pause_s, 1.0)

    def _move(self, link: Link, source: Source) -> bool:
        """Say whether `source` has taken the envs. If not, the link is as it was."""
        home, link.source = link.source, source
        try:
            self._launch([link])
            self._placement.answered(source)
            self._open([link])
        except (Error, _FailedAgainError) as error:
            if link.lease is None:
                self._placement.failed(source)
            else:
                self._placement.refused(link, source)
                self._exchange.fail(link, ErrorCode.CRASH, "")
                self.retire(link)
                link.failures -= 1
            log.info("Envs %s cannot move to %s: %r", link.slots, source.address, error)
            link.source = home
            return False
        log.warning("Envs %s moved from %s to %s.", link.slots, home.address, source.address)
        return True

    def _launch(self, links: list[Link]) -> None:
        orders = [link.order() for link in links]
        for link, lease in zip(links, links[0].source.launch(orders), strict=True):
            link.lease = lease
            link.generation += 1
            self._exchange.connect(link)

    def _open(self, links: list[Link]) -> None:
        openings = [Job(link.open_request, []) for link in links]
        for link, job in zip(links, openings, strict=True):
            link.send(job)
        offers = []
        for link, job in zip(links, openings, strict=True):
            schema = read_schema(link.open_request, _granted(self._wait(link, job)))
            if hasattr(link, "schema"):
                same = [e.identity for e in schema.envs] == [e.identity for e in link.schema.envs]
                if not same or schema.row != link.schema.row:
                    raise ProtocolError(f"{link.source.address} now serves a different env.")
            link.schema = schema
            assert link.lease is not None
            if link.lease.address.path:
                try:
                    memory = offer_memory(link.lease, schema.row.itemsize * len(link.envs))
                except OSError:  # No side socket: rows come in frames, as over TCP.
                    continue
                offers.append((link, Job(m.Share(), []), memory))
                link.send(offers[-1][1])
        for link, job, memory in offers:
            _granted(self._wait(link, job))
            link.shared = Rows(link.schema.row, len(link.envs), memory)

    def _replay(self, link: Link) -> dict[int, int]:
        """Replay blindly. Whether an env has followed shows in the check it ends up with."""
        assert link.journal is not None
        checks: dict[int, int] = {}

        def play(job: Job) -> None:
            envs, reply = job.request.envs, self._ask(link, job)
            if type(reply) is m.Result:
                rows = Rows(link.schema.row, len(envs), link.rows_of(envs, reply))
                checks.update(zip(envs, rows.fields["check"].tolist(), strict=True))
                for failure in reply.failures or ():
                    if not Fault(failure.code, "").harmless:
                        del checks[failure.env]
            elif type(reply) is m.Error and len(envs) > 1:  # One env's detour refused them all.
                for position in range(len(envs)):
                    play(Job(narrowed(job.request, [position]), []))

        for job in filter(None, [link.journal.checkpoint, *link.journal.jobs]):
            play(job)
        return checks

    def _ask(self, link: Link, job: Job) -> Any:
        link.send(job)
        return self._wait(link, job)

    def _wait(self, link: Link, job: Job) -> Any:
        if (reply := self._exchange.wait_for(link, job)) is None:
            raise _FailedAgainError
        return reply


def _granted(reply: Any) -> Any:
    if type(reply) is m.Error:
        raise error_for(reply.code, reply.message, reply.traceback)
    return reply
