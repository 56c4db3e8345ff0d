"""Workers and daemons for your tests. docs/testing.md shows how to use them."""

from envwire.testing.processes import Daemon, server_process, worker_process, worker_thread

__all__ = ["Daemon", "server_process", "worker_process", "worker_thread"]
