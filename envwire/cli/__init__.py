"""The `envwire` command line. `app` maps each command to the module that implements it.

A command imports its dependencies only when it runs, so that start-up is fast.
"""

from envwire.cli.app import main

__all__ = ["main"]
