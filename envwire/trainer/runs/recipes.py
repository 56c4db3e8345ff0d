"""Recipes: named sets of training settings, for `--recipe`. Flags and options override them."""

from __future__ import annotations

from typing import Any, NamedTuple

from envwire.protocol import checks
from envwire.protocol.errors import UsageError


class Recipe(NamedTuple):
    settings: dict[str, Any]
    on_atari: dict[str, Any]  # Settings that are added for Atari envs.
    options: dict[str, Any]  # Keywords for `make`, also only for Atari envs.


_NORMALIZED = {"normalize_obs": True, "normalize_values": True, "target_kl": 0.01}
RECIPES = {
    # The settings of rl_games for Pong, plus overlap.
    "fast": Recipe(
        {"num_envs": 64, "rollout_steps": 128, "epochs": 4, "minibatches": 4, "clip": 0.2}
        | {"learning_rate": 3e-4, "value_weight": 2.0, "max_grad_norm": 1.0, "overlap": True}
        | _NORMALIZED,
        {},
        {},
    ),
    # CleanRL's ppo.py and ppo_atari.py, except that the value loss is not clipped.
    "cleanrl": Recipe(
        {"num_envs": 4, "rollout_steps": 128, "epochs": 4, "minibatches": 4, "groups": 1}
        | {"learning_rate": 2.5e-4},
        {"num_envs": 8, "clip": 0.1},
        {"preset": "sb3"},
    ),
    # A small network that reads the Atari's RAM, for training on a CPU.
    "ram": Recipe(
        {"num_envs": 256, "rollout_steps": 32, "epochs": 2, "minibatches": 8, "clip": 0.2}
        | {"learning_rate": 1e-3, "hidden_size": 128, "normalize_obs": True}
        | {"normalize_values": True, "total_steps": 16_000_000, "entropy_weight": 0.005},
        {},
        {"obs_type": "ram", "frame_stack": 2},
    ),
}


def with_recipe(
    given: dict[str, Any], options: dict[str, Any], atari: bool
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Fill in the user's settings (`given`) and `make` keywords (`options`) from a recipe.

    `given["recipe"]` names the recipe. Returns the completed settings and keywords.
    """
    given = dict(given)
    if (name := given.pop("recipe", None)) is None:
        return given, options
    name = checks.choice("--recipe", str(name).strip().casefold(), RECIPES)
    recipe = RECIPES[name]
    if atari:
        return recipe.settings | recipe.on_atari | given, recipe.options | options
    if name == "ram":
        raise UsageError("--recipe ram is for Atari games. Leave it out, or try --recipe fast.")
    return recipe.settings | given, options
