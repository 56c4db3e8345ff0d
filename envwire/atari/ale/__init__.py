"""ALE, the reference that our console must equal.

`plain` drives it through its public API. `exact` adds snapshots, with what `ale_layout` and
`ale_memory` know of its memory. `multi_player` drives PettingZoo's build, whose states `ale_state`
checks.
"""
