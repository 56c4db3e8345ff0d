"""Reports where a pool runs generated machine code, and where it has fallen back to slower code.

The report is in `pool.config`, and a fallback is also logged as a warning.
"""

from __future__ import annotations

import functools
import logging
from typing import Any

from envwire.client.state.settings import PoolSettings
from envwire.client.transport.worker_handle import WorkerHandle
from envwire.native.settings import SWITCHED_OFF, fallback_reason
from envwire.protocol.messages import Open

log = logging.getLogger("envwire.client")


def in_client(request: Open, settings: PoolSettings, is_compiled: bool) -> dict[str, Any]:
    """Return `pool.config["machine_code"]`: whether the client uses machine code, or why not."""
    reduces_pixels = bool(request.reduction and request.observe == "screens")
    reason = fallback_reason() if reduces_pixels or settings.preprocess_at != "client" else None
    return {"used": is_compiled or (reduces_pixels and reason is None), "fallback_reason": reason}


def in_worker(worker: WorkerHandle) -> dict[str, Any]:
    """Return the same entry as `in_client`, for one worker."""
    return {"used": worker.schema.machine_code, "fallback_reason": worker.schema.fallback_reason}


def log_fallbacks(client_reason: str | None, workers: list[WorkerHandle]) -> None:
    """Log one line for the client and all its workers, if any of them has fallen back."""
    places: dict[str, list[str]] = {client_reason: ["this process"]} if client_reason else {}
    slow = [worker for worker in workers if worker.schema.fallback_reason]
    reasons = ((each.schema.fallback_reason or "", each.server.address.host) for each in slow)
    for reason, host in dict.fromkeys(reasons):
        places.setdefault(reason, []).append(f"the workers on {host or 'this host'}")
    if SWITCHED_OFF in places and fallback_reason() == SWITCHED_OFF:
        del places[SWITCHED_OFF]  # The user switched machine code off on purpose.
    if places:
        causes = "; ".join(f"in {' and '.join(where)}, {why}" for why, where in places.items())
        on_ale = any(worker.schema.emulator == "ale" for worker in slow)
        effect = "Atari games run on ALE, and steps are" if on_ale else "Steps are"
        _warn_once(f"{effect} slower without machine code: {causes}. Results are the same.")


@functools.cache  # A trainer makes many pools, and should see each warning once.
def _warn_once(line: str) -> None:
    log.warning("%s", line)
