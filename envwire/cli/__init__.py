"""The `envwire` command. Read `app`, which finds each command in a module beside it.

A command imports what it needs when it runs, so that start-up is quick.
"""

from envwire.cli.app import main

__all__ = ["main"]
