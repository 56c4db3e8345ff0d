"""The multi-agent pool: one row per agent, on top of a pool of whole envs."""
