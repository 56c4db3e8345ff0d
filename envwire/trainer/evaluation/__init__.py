"""Evaluates any policy over whole games. Nothing here needs torch.

Read `settings`, then `single_agent` for one policy and `match` for two policies that play each
other. Both use the helpers in `rules`, and can write a `video`. `suite` aggregates the scores of
many Atari games.
"""
