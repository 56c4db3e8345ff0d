"""Self-play: a learner, a pool of its past versions, and the games between them.

Read `learner`, then `rollout` with its `inputs` and `decisions`, then `opponents`. `match` and
`players` evaluate, and `stored` is what a checkpoint gains.
"""
