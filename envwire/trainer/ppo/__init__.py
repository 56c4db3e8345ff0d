"""PPO and PQN, for one agent. Self-play builds on their learner and runs in their loop.

Read `run`, the loop, then `learner`, `rollout` and `maths`. A rollout fills an `experience`, in
a thread of its own with `overlap`. `start` gives a learner its envs.
"""
