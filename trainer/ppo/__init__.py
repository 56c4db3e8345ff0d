"""PPO, for one agent. Self-play builds on its learner and runs in its loop.

Read `run`, the loop, then `learner`, `rollout` and `maths`. `start` gives a learner its envs.
"""
