"""`envwire keygen`: makes a key pair for encrypted connections."""

from pathlib import Path
from typing import Annotated

import typer


def keygen(
    name: Annotated[Path, typer.Argument(help="Writes NAME.key and NAME.key_secret.")],
) -> None:
    """Make a key pair for a daemon or a client."""
    from envwire.server.keygen import write_key_pair

    public, secret = write_key_pair(name)
    print(f"Public key, to hand out: {public}\nSecret key, to keep:     {secret}")
