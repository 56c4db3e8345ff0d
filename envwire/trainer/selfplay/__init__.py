"""Self-play: PPO in a multi-agent env, against frozen past versions of the agent.

A multi-agent pool has one row for each seat of each env, and each row belongs to a policy. Policy 0
is the learner. Every other policy is an opponent slot, which plays one past version at a time.
To freeze is to save the agent's current weights as a new past version. A swap gives a slot another
version, either as each of its games ends, or at once by cutting those games short.

Read `settings` and `start`, then `learner`. `rollout` collects experience: it keeps the networks'
`inputs`, and records the learner's `decisions`. `opponents` rates and samples the past versions.
`logs` and `stored` add self-play's data to the logs and the checkpoint. `evaluation` plays a match
between two `players`.
"""
