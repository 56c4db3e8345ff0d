"""A lookahead planner that uses the emulator as its model, and needs no training.

Env 0 is the real game. Before each move, its state is copied into all the other envs, and each of
them tries a random plan. The real game then plays the first steps of the best plan.

    python examples/planner.py [--game boxing] [--steps 300] [--seed 0]
"""

import argparse

import numpy as np

import envwire

PLANS = 16  # The number of plans tried before each move.
HORIZON = 24  # Steps in a plan.
FOLLOWED = 8  # Steps of the best plan that are really played.
HOLD = 4  # A plan repeats each action for this many steps, so that the player really moves.
DISCOUNT = 0.95
LIFE_VALUE = 1000  # The penalty for a plan that loses a life.


def best_plan(pool: envwire.Pool, lives: int, random: np.random.Generator) -> np.ndarray:
    search_envs = range(1, PLANS + 1)
    # With new seeds the plans get their own sticky actions, and cannot foresee the real game's.
    now, seeds = pool.keep_states([0]), random.integers(2**63, size=PLANS)
    plans = random.integers(pool.single_action_space.n, size=(HORIZON // HOLD, PLANS))
    plans = plans.repeat(HOLD, axis=0)
    _, rewards, _, _, info = pool.branch(now, plans, search_envs, seeds=seeds)
    pool.drop_states([*now, *info["state"]])  # A deeper search would branch from these.
    values = DISCOUNT ** np.arange(HORIZON) @ rewards - LIFE_VALUE * (info["lives"] < lives)
    return plans[:, values.argmax()]


def play_planned(pool: envwire.Pool, steps: int, seed: int) -> float:
    random = np.random.default_rng(seed)
    _, info = pool.reset(seed=seed)
    score = 0.0
    for played in range(0, steps, FOLLOWED):
        plan = best_plan(pool, info["lives"][0], random)[: min(FOLLOWED, steps - played)]
        _, rewards, terminated, truncated, info = pool.rollout(plan[:, None], [0])
        score += rewards.sum()
        if terminated[0] or truncated[0]:
            break
    return score


def play_randomly(pool: envwire.Pool, steps: int, seed: int) -> np.ndarray:
    """Return the score of one game in each env. A finished env earns nothing more."""
    pool.reset(seed=seed)
    pool.action_space.seed(seed)
    return np.sum([pool.step(pool.action_space.sample())[1] for _ in range(steps)], axis=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--game", default="boxing")
    parser.add_argument("--steps", type=int, default=300, help="the most steps of each game")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.steps < 1 or args.seed < 0:
        parser.error("--steps must be positive, and --seed must not be negative")

    # The planner never looks at the screen, and RAM is the cheapest observation.
    with envwire.make(
        args.game, PLANS + 1, obs_type="ram", envs_per_worker="auto", autoreset_mode="Disabled"
    ) as pool:
        scores = play_randomly(pool, args.steps, args.seed)
        print(f"{args.game}, up to {args.steps} steps")
        print(f"random:  {scores.mean():.0f} (best of {len(scores)} games: {scores.max():.0f})")
        print(f"planner: {play_planned(pool, args.steps, args.seed):.0f}")


if __name__ == "__main__":
    main()
