"""The scores of any policy over whole games, without torch.

Read `settings`, then `single_agent` for one policy and `match` for two that play each other. Both
keep the same `rules`, and can write a `video`. `suite` sums up many games.
"""
