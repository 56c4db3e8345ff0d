"""Wrappers around ALE (ale-py), the reference emulator that envwire's console must equal.

- `plain` drives ALE through its public API, and has no snapshots.
- `exact` adds exact snapshots. It reaches into ALE's memory through `ale_memory` and `ale_layout`.
- `patched` asks ALE what hardware an unknown ROM has.
- `ale_cpu` single-steps ALE's CPU, for the instruction trace.
- `multi_agent` drives PettingZoo's build of ALE, and `state_check` validates that build's states.
"""
