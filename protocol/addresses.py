"""Parses and formats socket addresses: `tcp://host:port` and `ipc://path`."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass

from envwire.protocol import checks
from envwire.protocol.errors import UsageError, UsageTypeError

# A unix socket's path can have 107 bytes on Linux, and 103 on macOS and the BSDs. Three are
# reserved for the ".fd" of `Address.side_path`.
MAX_PATH_BYTES = (107 if sys.platform == "linux" else 103) - 3


@dataclass(frozen=True, slots=True)
class Address:
    """A unix socket if `path` is set, else a TCP host and port."""

    path: str = ""
    host: str = ""
    port: int = 0

    def __str__(self) -> str:
        if self.path:
            return f"ipc://{self.path}"
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"tcp://{host}:{self.port}"

    @property
    def side_path(self) -> str:
        """The path of a worker's second socket, on which it receives file descriptors."""
        return self.path + ".fd"


def parse_address(text: str | os.PathLike[str]) -> Address:
    """Parse an address. If it has no scheme, it is ipc if it contains a slash, and else TCP."""
    if not isinstance(text, str | os.PathLike):
        raise UsageTypeError(f"An address is a string such as 'tcp://host:5555', not {text!r}.")
    given = f"ipc://{os.fspath(text)}" if isinstance(text, os.PathLike) else text.strip()
    scheme, separator, rest = given.partition("://")
    if not separator:
        scheme, rest = ("ipc" if "/" in given else "tcp"), given
    if scheme.lower() == "ipc" and rest and rest.isprintable():
        if rest.startswith("@"):
            raise UsageError(f"{given!r} is an abstract socket, open to every user. Give a path.")
        path = os.path.abspath(checks.path("The socket", rest))
        if (length := len(os.fsencode(path))) > MAX_PATH_BYTES:
            raise UsageError(
                f"The socket path {path!r} has {length} bytes; the limit is {MAX_PATH_BYTES}. "
                "Choose a shorter one."
            )
        return Address(path=path)
    host, _, port = rest.rstrip("/").rpartition(":")
    port = "0" if port == "*" else port
    numeric = port.isascii() and port.isdigit() and len(port) <= 5 and int(port) <= 65535
    if scheme.lower() == "tcp" and host and host.isprintable() and numeric:
        return Address(host="0.0.0.0" if host == "*" else host.strip("[]"), port=int(port))
    raise UsageError(
        f"{given!r} is no address. Write tcp://HOST:PORT, with a port up to 65535, or ipc://PATH."
    )
