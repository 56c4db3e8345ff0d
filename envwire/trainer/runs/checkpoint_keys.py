"""The names of the entries in a training checkpoint.

These names are part of the file format, which docs/training.md and docs/self-play.md describe. The
following Python names also end up in checkpoints, so renaming any of them needs a migration.
test_checkpoint_keys.py lists them.

- The fields of `TrainingTask`, `Counters`, `TrainSettings`, `SelfPlaySettings` and `Opponent`.
- The keys that the `carried_state` methods return.
- The networks' attributes, through torch's `state_dict`.
"""

# Entries of the .npz that hold one array. `str.format` fills in each {}.
RUN = "run"  # JSON with the run's task, settings and counters.
RATE = "rate"  # The learning rate, if --target-kl adapts it.
RANK_ENV = "rank{}/env{}"  # One env's state, from `Batches.clone_state`.
SELF_PLAY = "self_play"  # JSON with self-play's settings, Elo rating and opponents.
SELF_PLAY_ENVS = "envs"  # The multi-agent pool's `clone_all()`.

# Prefixes of entries that are named PREFIX/NAME.
AGENT = "agent"  # The agent's state_dict.
ACTOR = "actor"  # With --overlap, the state_dict that collects the next rollout.
ADAM = "adam/{}"  # The optimizer's state for the named parameter.
REWARD_SCALER = "rank{}/rewards"  # A rank's `RewardScaler`.
RANK = "rank{}"  # `SingleAgentRollout.carried_state`.
OPPONENT = "opponent{}"  # The state_dict of the past version with this number.
INPUTS = "rollout/inputs"  # `NetworkInputs.carried_state`.
DECISIONS = "rollout/decisions"  # `DecisionBuffer.carried_state`.

# In self-play, ranks other than 0 store SELF_PLAY_ENVS, INPUTS and DECISIONS as "rankR/ENTRY".
RANK_SELF_PLAY = "rank{}/{}"

# Keys in the JSON of both RUN and SELF_PLAY.
FORMAT = "format"
SETTINGS = "settings"

# Keys in the JSON of RUN.
TASK = "task"
COUNTERS = "counters"
ARRAY_COUNT = "arrays"

# Keys in the JSON of SELF_PLAY.
ELO = "elo"
OPPONENTS = "opponents"
