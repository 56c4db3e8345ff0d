"""The names in a checkpoint file, for its writers and its readers.

They are a stored format: docs/training.md and docs/self-play.md describe it. To rename a field in
Python, keep its key here and give the field's new name, as in `Keys("env", old_key="new_field")`.
Below `AGENT` come the names of torch's `state_dict`, so the networks' attributes are stored too.
"""

from __future__ import annotations

import string
from collections.abc import Mapping
from typing import Any, TypeVar

T = TypeVar("T")


class Keys:
    """The keys of one record. Each is also its field's name in Python, unless `renamed`."""

    def __init__(self, *keys: str, **renamed: str) -> None:
        self._field_of = {key: key for key in keys} | renamed
        self._key_of = {field: key for key, field in self._field_of.items()}

    def to_stored(self, fields: Mapping[str, T]) -> dict[str, T]:
        """A field that is not declared is a KeyError. One may be numbered, as in obs0 and obs1."""
        stored = {}
        for name, value in fields.items():
            stem = name.rstrip(string.digits)
            stored[self._key_of[stem] + name.removeprefix(stem)] = value
        return stored

    def from_stored(self, stored: Any) -> dict[str, Any]:
        """Return keywords for the record's class, which refuses those that it does not know."""
        return {self._field_of.get(key, key): value for key, value in {**stored}.items()}


# The entries of the .npz. Those with a {} are numbered or named by `str.format`.
RUN = "run"  # JSON.
AGENT = "agent"  # Then / and a weight's name.
ADAM = "adam/{}"  # A weight's name. Then / and torch's name for a part of the optimizer's state.
ACTOR = "actor"  # As AGENT: with overlap, the weights that play the next rollout.
RATE = "rate"  # The learning rate, if it is adapted.
REWARD_SCALER = "rank{}/rewards"  # Then / and a buffer's name.
RANK_SELF_PLAY = "rank{}/{}"  # Past rank 0, then SELF_PLAY_ENVS, INPUTS or DECISIONS.
RANK = "rank{}"  # Then / and one of PPO_ROLLOUT_KEYS.
RANK_ENV = "rank{}/env{}"
SELF_PLAY = "self_play"  # JSON.
OPPONENT = "opponent{}"  # A version. Then / and a weight's name.
SELF_PLAY_ENVS = "envs"
INPUTS = "rollout/inputs"  # Then / and one of INPUTS_KEYS.
DECISIONS = "rollout/decisions"  # Then / and one of DECISIONS_KEYS.

PPO_ROLLOUT_KEYS = Keys("obs", "first", "memory")
INPUTS_KEYS = Keys("reward", "terminated", "truncated", "faulted", "first", "memory")
DECISIONS_KEYS = Keys(
    *("obs", "legal", "first", "memory", "actions", "log_probs", "values"),
    *("rewards", "terminated", "truncated", "valid", "counts", "open"),
)

# In both JSON entries.
FORMAT = "format"
SETTINGS = "settings"

# In the JSON of RUN.
TASK = "task"
COUNTERS = "counters"
ARRAY_COUNT = "arrays"
TASK_KEYS = Keys("env", "options", "identity", "interface", "ranks")
COUNTERS_KEYS = Keys("updates", "steps", "games", "seconds", "recent_returns", "recent_lengths")
# Format 1 has none of these, and stands for their defaults.
FORMAT_2_SETTINGS = (
    *("algorithm", "overlap", "normalize_obs", "normalize_rewards", "normalize_values"),
    *("target_kl", "final_epsilon", "exploration"),
)
TRAIN_SETTINGS_KEYS = Keys(
    *FORMAT_2_SETTINGS,
    *("total_steps", "seed", "num_envs", "groups", "rollout_steps", "epochs", "minibatches"),
    *("learning_rate", "anneal", "gamma", "gae_lambda", "clip", "entropy_weight", "value_weight"),
    *("max_grad_norm", "reward_scale", "hidden_size", "lstm", "precision", "checkpoint_every_s"),
    *("time_limit_s", "device", "compile", "graphs", "threads"),  # Read, but not written.
)

# In the JSON of SELF_PLAY.
ELO = "elo"
OPPONENTS = "opponents"
OPPONENT_KEYS = Keys("version", "frozen_at", "elo", "wins", "draws", "losses", "recent_win_rate")
SELF_PLAY_SETTINGS_KEYS = Keys(
    *("opponents", "opponent_share", "opponent_slots", "opponent_sampling"),
    *("freeze_every", "swap_every", "swap_mode"),
)
