"""Child processes: how they end (`children`), and the `pickles` that a private server exchanges.

`linux_forking` says when a fork is safe. Only Linux has it.
"""
