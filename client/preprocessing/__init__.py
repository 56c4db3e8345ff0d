"""Preprocessing: turns agents' actions into workers' requests, and workers' rows into results.

Read `pipeline`, then its three parts: `actions` (with `action_sets` and `stickiness`),
`observations` and `scores`. `presets` has the Atari settings.

This numpy code defines the results. `compiled_pipeline` does the same work faster in generated
machine code, on the same arrays, which it finds through `pipeline_struct`.
"""
