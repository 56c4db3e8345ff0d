"""From a worker's rows to an agent's observations, and from its actions to a worker's.

Read `pipeline`, then its three parts: `actions` (with `action_sets` and `stickiness`),
`observations` and `scores`. `presets` has the Atari settings. These are the definition, and
`compiled_pipeline` (with `pipeline_struct`) is their compiled form.
"""
