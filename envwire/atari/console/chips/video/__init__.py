"""What the TIA, the video chip, does with its registers: collisions and pixels.

- `masks` describes each object by a bit mask, and `hmove` moves the objects.
- `beam` follows their changes. It detects `collisions`, and records the `scanlines` that the
  `painter` paints.
- `overdraw` reproduces two artifacts of ALE's drawing.
"""
