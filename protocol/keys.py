"""Loads the CURVE keys that encrypt and authenticate connections.

They are stored as ZeroMQ certificates. NAME.key has the public key, and NAME.key_secret has both.
"""

from __future__ import annotations

import codecs
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from zmq import curve_public
from zmq.utils import z85

from envwire.protocol import checks
from envwire.protocol.errors import UsageError

KeyFile = str | os.PathLike[str]
_MAX_FILE_BYTES = 1 << 16


@dataclass(frozen=True, slots=True)
class Keys:
    """Our own key pair, and the public keys of the peers that we trust. All are Z85 text."""

    public: bytes
    secret: bytes = field(repr=False)
    trusted: tuple[bytes, ...]


def load_keys(own: KeyFile, trusted: list[KeyFile]) -> Keys:
    """Load our secret key file `own`, and the `trusted` public key files or folders of them."""
    paths: list[Path] = []
    for each in (checks.path("The public key", each) for each in trusted):
        paths += sorted(each.glob("*.key")) if each.is_dir() else [each]
    if not paths:
        raise UsageError("No public key to trust was found. Give a NAME.key file or their folder.")
    peers = tuple(_read(path, "public-key") for path in paths)
    path = checks.path("The secret key", own)
    keys = Keys(_read(path, "public-key"), _read(path, "secret-key"), peers)
    if curve_public(keys.secret) != keys.public:
        raise UsageError(
            f"The two keys in {str(path)!r} do not belong together. Use the file as `envwire "
            "keygen` wrote it."
        )
    return keys


def _read(path: Path, entry: str) -> bytes:
    """Return a certificate's "public-key" or "secret-key". Accepts UTF-16, a BOM and CRLF."""
    try:
        with path.open("rb") as file:
            text = file.read(_MAX_FILE_BYTES)
    except OSError as error:
        raise UsageError(
            f"Cannot read the key file {str(path)!r}: {error.strerror}. `envwire keygen NAME` "
            "makes a pair."
        ) from None
    if text.startswith((b"\xff\xfe", b"\xfe\xff")):
        text = text.decode("utf-16", "replace").encode()
    text = text.removeprefix(codecs.BOM_UTF8)
    found = re.search(rb"""(?:^|[\r\n])[ \t]*%b\s*=\s*["'](.{40})["']""" % entry.encode(), text)
    try:
        if found and z85.decode(found[1]):
            return found[1]
    except Exception:  # z85 raises KeyError, ValueError or struct.error.
        pass
    wanted = "NAME.key_secret" if entry == "secret-key" else "NAME.key"
    raise UsageError(
        f"{str(path)!r} holds no valid {entry}. Give a {wanted} from `envwire keygen`."
    )
