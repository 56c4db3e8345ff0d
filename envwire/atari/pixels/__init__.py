"""Atari image preprocessing: max-pool the last two screens, convert their colors, and resize.

We call this the pixel reduction. A "screen" is the emulator's output, with one palette index per
pixel, and a "frame" is the result, such as 84 x 84 gray levels.

- `plan` turns the options into lookup tables and resampling weights.
- `reducer` is the entry point, and holds the reference implementation in numpy.
- `code` generates a compiled kernel that gives the same bytes, and `kernel` loads and calls it.
- `layout` has the C structures that the kernel works on.
"""
