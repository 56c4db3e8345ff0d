"""Failures as plain data, kept until the pool decides whether to raise or to truncate."""

from __future__ import annotations

from dataclasses import dataclass

from envwire.protocol import messages as m
from envwire.protocol.errors import Error, ErrorCode, error_for, printable

Names = list[str] | dict[int, str]  # The envs' names, by slot (index in the pool).


@dataclass(frozen=True, slots=True)
class Fault:
    """Why a request failed for one env. `code` is an ErrorCode."""

    code: int
    cause: str
    traceback: str = ""
    unreplayable: bool = False  # The worker was replaced, but this env's episode was lost.

    @property
    def harmless(self) -> bool:
        """Whether the request was only refused, so that the env's state is unchanged."""
        return self.code >= ErrorCode.BAD_REQUEST and self.code != ErrorCode.NOT_DETERMINISTIC


Faults = dict[int, Fault]  # By slot.


def from_reply(error: m.Error | m.Failure) -> Fault:
    """Convert an error that a worker reported. An unknown code counts as a protocol violation."""
    known = ErrorCode.STEP_ERROR <= error.code <= max(ErrorCode)
    return Fault(error.code if known else ErrorCode.PROTOCOL, error.message, error.traceback)


def name_envs(slots: list[int], names: Names) -> str:
    """Return a short label such as "Envs 0, 3 (pong)"."""
    listed = ", ".join(map(str, slots[:8])) + (f" and {len(slots) - 8} more" * (len(slots) > 8))
    kinds = ", ".join(sorted({names[slot] for slot in slots})[:8])
    return f"Env{'s' * (len(slots) > 1)} {listed} ({kinds})"


def describe(faults: Faults, names: Names) -> str:
    """Return one sentence for each cause, which names the envs that it affected."""
    by_cause: dict[str, list[int]] = {}
    for slot, fault in sorted(faults.items()):
        by_cause.setdefault(printable(fault.cause).rstrip("."), []).append(slot)
    return " ".join(f"{name_envs(s, names)}: {cause}." for cause, s in list(by_cause.items())[:8])


def as_error(faults: Faults, names: Names, remedy: str = "") -> Error:
    """Return one exception for all faults. The lowest slot's fault decides its class."""
    first = faults[min(faults)]
    message = f"{describe(faults, names)} {remedy}".strip()
    return error_for(first.code, message, first.traceback, sorted(faults))
