"""The Atari 2600's chips. Each module generates LLVM code, in the notation of `envwire.native`.

- `opcodes`, `instructions` and `decimal` are the CPU, a 6507.
- `bus` routes the CPU's reads and writes to the RAM, the `cartridge` (with its `dpc` chip), the
  `riot` (timer and ports) or the `tia` (the video chip's registers).
- `video` turns the TIA's registers into collisions and pixels.
"""
