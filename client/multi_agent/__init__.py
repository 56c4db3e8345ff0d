"""The multi-agent pool: one row per agent.

Read `pool`, then `lineup` (rows), `seating` (games) and `versions` (swaps). `pipelines` joins the
seating to the core, and `saved` is the stored format.
"""
