"""The console: envwire's own Atari 2600 emulator, whose results equal ALE's byte for byte.

Most modules here do not emulate when they are called. They generate LLVM code, in the notation of
`envwire.native`. Read them in this order:

- `machine` defines the emulated state, and `board` the other structures that the code works on.
- `chips` generates the behavior of the hardware.
- `interpreter` runs any ROM, with no wait for a compiler. `translator` compiles one ROM to native
  code, called its translation, which runs much faster.
- `frames` plays frames with the interpreter or a translation. `scoring` applies the game's rules.
- `envs` and `state_buffers` step, clone and restore all the envs of a worker in one call.
- `core` compiles all of the above, except the translations. `driver` and `emulator` call the
  compiled code from Python, with the help of `resets`, `palettes` and the formats in `states`.
"""
