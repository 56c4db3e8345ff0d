"""The console's chips. Each module writes the code for one of them, in the notation of `native`.

The processor is `opcodes` and `instructions`. `bus` leads its reads and writes to `cartridge`,
`riot` or `tia`, the video chip's registers. `beam` turns those into collisions and pixels.
"""
