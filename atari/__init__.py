"""The Atari 2600: `games`, the emulator in `ale`, and what `pixels` makes of its screens."""
