"""Trains RLlib's PPO on CartPole. Each of RLlib's env runners steps an envwire pool."""

import argparse

import ray
from ray.rllib.algorithms.ppo import PPOConfig

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--iterations", type=int, default=20)
parser.add_argument(
    "--env-runners", type=int, default=1, help="0 steps the envs from this process."
)
args = parser.parse_args()

config = (
    PPOConfig()
    # The part before the colon makes each runner import the module that registers envwire's ids.
    .environment(
        "envwire.compat.gymnasium:envwire/CartPole-v1", env_config={"envs_per_worker": "auto"}
    )
    .env_runners(
        num_env_runners=args.env_runners,
        num_envs_per_env_runner=8,
        gym_env_vectorize_mode="vector_entry_point",
    )
    .training(train_batch_size_per_learner=2000, num_epochs=4, lr=1e-3)
    .debugging(seed=0)
)
algorithm = config.build_algo()
for _ in range(args.iterations):
    result = algorithm.train()["env_runners"]
    steps, score = result["num_env_steps_sampled_lifetime"], result["episode_return_mean"]
    print(f"{steps:.0f} steps: mean return {score:.1f}")
algorithm.stop()
ray.shutdown()
