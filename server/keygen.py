"""Makes key pairs, in the format that `protocol.keys` reads."""

from __future__ import annotations

import os
from pathlib import Path

import zmq

from envwire.protocol import checks
from envwire.protocol.errors import UsageError


def write_key_pair(name: Path) -> tuple[Path, Path]:
    """Write NAME.key and NAME.key_secret, and return their paths. Never overwrites a file."""
    stem = str(checks.path("The key's name", name)).removesuffix(".key_secret").removesuffix(".key")
    public, secret = (key.decode() for key in zmq.curve_keypair())
    title = "# envwire key, format 1: a ZeroMQ CURVE certificate"
    text = f'{title}\ncurve\n    public-key = "{public}"\n'
    files = {
        Path(f"{stem}.key"): (text, 0o644),
        Path(f"{stem}.key_secret"): (f'{text}    secret-key = "{secret}"\n', 0o600),
    }
    written: list[Path] = []
    for path, (content, mode) in files.items():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "w") as file:
                written.append(path)
                file.write(content)
        except OSError as error:
            for partial in written:
                partial.unlink()
            raise UsageError(
                f"Cannot write {str(path)!r}: {error.strerror}. Choose another name."
            ) from None
    return written[0], written[1]
