"""Turns one ROM into machine code. What it does not find is left to the interpreter.

`profile` plays the game for a moment, `discovery` follows its code from there, and `blocks` writes
that code. `translation` compiles it into the cache, and `background` has that done while envs play.
"""
