"""Decides which source is asked for a link's next worker, and how long one is waited for."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from envwire.client.link import Link
from envwire.client.sources import Source

_DOUBT_S = 60.0  # Asking a host that has vanished costs a timeout, so for this long it comes last.


@dataclass(slots=True)
class _Absence:
    """It belongs to the source, or each of the source's links would wait again in turn."""

    since: float
    last_asked: float


class Placement:
    def __init__(self, links: list[Link], reconnect_timeout_s: float) -> None:
        self._links, self._timeout_s = links, reconnect_timeout_s
        # A worker that stands alone has room for no more than the link that it began with.
        self._servers = [s for s in dict.fromkeys(link.source for link in links) if s.is_server]
        self._absences: dict[Source, _Absence] = {}
        self._refusals: dict[tuple[Link, Source], float] = {}

    def choices(self, link: Link) -> Iterator[Source]:
        """Yield the link's own source and, once that has had its grace, the least loaded others.

        The caller reports how each has fared before it takes the next.
        """
        home = link.source
        if asked_first := not (self._is_doubted(home) and self._had_grace(home)):
            yield home
        if asked_first and not self._had_grace(home):
            return
        envs: Counter[Source] = Counter()
        for each in self._links:
            envs[each.source] += len(each.slots)
        others = [s for s in self._servers if s is not home and not self._has_refused(link, s)]
        others.sort(key=lambda s: (self._is_doubted(s), envs[s] / max(1, s.welcome.cores)))
        yield from others
        if not asked_first:
            yield home

    def answered(self, source: Source) -> None:
        self._absences.pop(source, None)

    def failed(self, source: Source) -> None:
        """Note that it is away or full."""
        now = time.monotonic()
        self._absences.setdefault(source, _Absence(now, now)).last_asked = now

    def refused(self, link: Link, source: Source) -> None:
        """Note that it gave a worker, which could not make the link's envs."""
        self._refusals[link, source] = time.monotonic()

    def is_overdue(self, source: Source) -> bool:
        absence = self._absences.get(source)
        return absence is not None and time.monotonic() - absence.since >= self._timeout_s

    def _had_grace(self, source: Source) -> bool:
        absence = self._absences.get(source)
        return absence is not None and (
            self.is_overdue(source) or time.monotonic() - absence.since >= source.grace_s()
        )

    def _is_doubted(self, source: Source) -> bool:
        absence = self._absences.get(source)
        return absence is not None and time.monotonic() - absence.last_asked < _DOUBT_S

    def _has_refused(self, link: Link, source: Source) -> bool:
        return time.monotonic() - self._refusals.get((link, source), -_DOUBT_S) < _DOUBT_S
