"""Looking ahead in envs, and editing them: rollouts, branches for tree search, and RAM edits.

Read `rollouts`, then `branching`. `kept_states` holds the states, and keeps older ones in a
`record_store`. `ram` edits Atari games. `common_methods` offers these in both kinds of pool.
"""
