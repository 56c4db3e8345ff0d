"""PPO and PQN for a single agent. Self-play reuses the base learner and the training loop.

PQN (parallelised Q-network) is Q-learning on fresh rollouts, with no replay buffer.

Read the modules in this order:

- `run`: the training loop, which iterates, logs and saves.
- `learner`: one iteration, which collects a rollout and updates the agent.
- `rollout`: playing the envs to collect a rollout, whose tensors are defined in `experience`.
- `maths`: the advantages, the losses and the gradient steps.

`start` creates a learner with its envs. `overlap` is a learner that collects during its updates.
"""
