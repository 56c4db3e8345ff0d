"""A planner's batched path. Read `branching`, then `kept_states` and its `record_store`."""
