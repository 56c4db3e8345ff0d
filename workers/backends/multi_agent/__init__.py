"""Back ends for multi-agent envs. A "seat" is one player's place in such an env.

Read `backend`, then `building`, which chooses among `pettingzoo_envs`, `atari` and `mock`. `weiss`
is built by the catalog.
"""
