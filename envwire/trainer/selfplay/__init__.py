"""Self-play: a learner, a pool of its past versions, and the games between them.

Read `settings` and `start`, then `learner`, then `rollout` with its `inputs` and `decisions`, then
`opponents`. `logs` and `stored` are what the logs and a checkpoint gain. `evaluation` sets two
`players` against each other.
"""
