"""A daemon's status as Prometheus metrics."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from envwire.protocol.addresses import Address
from envwire.protocol.errors import UsageError
from envwire.system.extras import remedy
from envwire.workers import binding

try:
    from prometheus_client import CollectorRegistry, start_http_server
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
    from prometheus_client.registry import Collector
except ImportError:
    raise UsageError(f"--metrics needs prometheus_client. {remedy('metrics')}") from None

_FIGURES: dict[str, tuple[Any, str]] = {
    "envs": (GaugeMetricFamily, "Envs hosted"),
    "memory_bytes": (GaugeMetricFamily, "Proportional set size"),
    "steps": (CounterMetricFamily, "Agent steps played"),
    "faults": (CounterMetricFamily, "Workers replaced and exceptions of envs"),
}


class _StatusCollector(Collector):
    def __init__(self, report: Callable[[], dict[str, Any]]) -> None:
        self._report = report

    def collect(self) -> Iterator[Metric]:
        report = self._report()
        yield GaugeMetricFamily("envwire_sessions", "Pools connected.", len(report["sessions"]))
        yield GaugeMetricFamily("envwire_workers", "Worker processes.", report["workers"])
        yield GaugeMetricFamily("envwire_draining", "1 after SIGTERM.", report["draining"])
        for key, (kind, meaning) in _FIGURES.items():
            yield kind(f"envwire_{key}", f"{meaning}, in all.", report[key])
            labels = ["session", "client"]
            family = kind(f"envwire_session_{key}", f"{meaning}, by session.", labels=labels)
            for session in report["sessions"]:
                family.add_metric([str(session["session"]), session["client"]], session[key])
            yield family


@contextlib.contextmanager
def exporting(address: Address, report: Callable[[], dict[str, Any]]) -> Iterator[None]:
    """Serve the metrics over HTTP within the block. Background threads call `report`."""
    registry = CollectorRegistry()
    registry.register(_StatusCollector(report))
    try:
        server, _ = start_http_server(address.port, address.host, registry)
    except OSError as error:
        raise binding.cannot_bind(address, str(error.strerror)) from None
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()
