"""Everything about the Atari 2600: the games, two emulators, and the preprocessing of screens.

- `games` finds ROMs, and describes each game as data.
- `console` is envwire's own emulator. `ale` wraps ALE, the reference that the console must equal.
- `emulators` defines the interface of both, and chooses one for a ROM.
- `verification` compares the two frame by frame, and `trace` instruction by instruction.
- `search` finds states deep in a game, for those comparisons and for the benchmark.
- `pixels` reduces screens to observations.
"""
