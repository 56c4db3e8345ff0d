"""An Atari worker for thrust-rl, an RL library in Rust that talks to a Python script over pipes.

`worker` is that script. `pipe_protocol` decodes requests and encodes replies, and `atari_env` plays
the game. docs/other-languages.md describes the format and the settings.
"""
