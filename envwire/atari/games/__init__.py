"""What is known of each game without running it.

`roms` finds a game's ROM by its name. `games.toml` describes every game, and `game` reads it.
Its formulas are written in `notation`, which lowers them to the trees of `expressions`. `rules`
puts those in order for a frame, and `menu` selects a game's mode during a reset.
"""
