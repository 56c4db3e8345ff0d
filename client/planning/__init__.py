"""Batched restore, rollout and clone for tree search: the code behind `Pool.branch`.

Read `branching` first. `kept_states` holds the states, and keeps older ones in a `record_store`.
"""
