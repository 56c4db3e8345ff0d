"""ALE as the emulator, and all that reaches into its memory.

Read `emulator` first. `ale_layout`, `ale_memory` and `ale_state` make its snapshots exact, and
`fast_core` installs the other `fast_*` modules. `multi_player` drives PettingZoo's build of ALE.
"""
