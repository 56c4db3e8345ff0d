"""An Atari 2600 of our own, which gives ALE's bytes. Its machine code is generated from Python.

Read `machine`, the state, and `board`, what lies around it. `chips` says what the hardware does.
The `interpreter` runs any program at once, and the `translator` one ROM much faster. `frames`
plays frames with either, and `scoring` applies the game's rules. `core` compiles all that, and
`emulator` drives it from Python, with `resets` and `palettes`.
"""
