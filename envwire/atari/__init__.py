"""The Atari 2600: its `games`, the `emulators` in `console` and `ale`, and their `pixels`."""
