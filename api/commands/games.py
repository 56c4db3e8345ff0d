"""`envwire games`."""

from envwire.protocol import names


def games() -> None:
    """List the Atari games that can be served."""
    print("\n".join(names.bundled_roms()))
