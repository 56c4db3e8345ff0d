"""PPO and PQN for a single agent. Self-play reuses the base learner and the training loop.

Read them in this order:

- `run`: the training loop, which iterates, logs and saves.
- `learner`: one iteration, which collects a rollout and updates the agent.
- `rollout`: the collection. Its result is an `experience`.
- `maths`: the advantages, the losses and the gradient steps.

`start` creates a learner with its envs. `overlap` is a learner that collects during its updates.
"""
