"""The multi-agent pool: one row per agent.

Read `pool`, then `lineup` (rows), `seating` (games) and `versions` (swaps). `saved` is the stored
format.
"""
