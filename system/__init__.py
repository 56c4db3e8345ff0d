"""The operating system and the installation. It knows nothing of envs.

The modules stand alone: `machine` (cores and limits), `memfd`, `spin`, `files`, `extras`, and
`backlog`, which bounds what TCP peers can queue.
"""
