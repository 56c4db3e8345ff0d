"""The stored formats of an emulator's state. Both emulators use them; no llvmlite or ALE is needed.

- `state` defines what a state holds, and `rng` its random generators.
- `format2` is the console's format, of a few kilobytes.
- `format1` is ALE's own serialization plus both screens in full. `ale_fields` has its layout, and
  `ale_machine` converts its fields to and from the console's `Machine`.
- `multi_agent1` is the same for PettingZoo's ALE, which plays the games with several players.
"""
