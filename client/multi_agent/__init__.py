"""The multi-agent pool, whose batches have one row per agent.

Read `pool` first. `lineup` maps rows to envs, seats and policies. `seating` tracks each game's
seats and rewards, and `versions` the policy versions that play. `results` has the types that the
pool returns, and `file_format` what `save` writes.
"""
