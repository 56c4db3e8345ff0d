"""PPO. Read `run`, the loop, then `learner`, `rollout` and `maths`."""
