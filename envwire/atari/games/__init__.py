"""What is known about each Atari game without running it.

- `roms` finds a game's ROM by name, and `rom_file` reads a ROM and identifies its game.
- `games.toml` describes every game, and `game` parses an entry into a `Game`. `multi_agent` does
  so for PettingZoo's envs. `cartridges` lists the kinds of cartridge.
- `formulas` parses the entry's formulas for reward, lives and game over into `expressions`.
- `rules` orders those expressions by dependency, as assignments that run after each frame.
- `menu` selects a game's mode during a reset, and `actions` lists ALE's action codes.
- `suites` has the benchmark sets of games, such as Atari-57, and their baseline scores.
"""
