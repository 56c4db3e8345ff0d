"""Writes and reads self-play's entries in a training checkpoint. See `checkpoint_keys`."""

from __future__ import annotations

import dataclasses
import json

import numpy as np

from envwire.protocol.errors import UsageError
from envwire.trainer.runs import checkpoint_keys as keys
from envwire.trainer.runs.checkpoint import Checkpoint, check_field_types, damaged
from envwire.trainer.selfplay.opponents import Opponent, Opponents
from envwire.trainer.selfplay.settings import SelfPlaySettings

FORMAT = 1


def is_self_play(checkpoint: Checkpoint) -> bool:
    return keys.SELF_PLAY in checkpoint.arrays


def to_arrays(settings: SelfPlaySettings, opponents: Opponents) -> dict[str, np.ndarray]:
    record = {
        keys.FORMAT: FORMAT,
        keys.SETTINGS: dataclasses.asdict(settings),
        keys.ELO: opponents.learner_elo,
        keys.OPPONENTS: [dataclasses.asdict(each) for each in opponents.members.values()],
    }
    arrays = {keys.SELF_PLAY: np.frombuffer(json.dumps(record).encode(), np.uint8)}
    for version, weights in opponents.weights.items():
        prefix = keys.OPPONENT.format(version)
        arrays |= {f"{prefix}/{name}": array for name, array in weights.items()}
    return arrays


def from_checkpoint(checkpoint: Checkpoint) -> tuple[SelfPlaySettings, Opponents]:
    """Read self-play's settings and the past versions. Raises UsageError if they are damaged."""
    try:
        record = json.loads(checkpoint.arrays[keys.SELF_PLAY].tobytes())
        if (version := record[keys.FORMAT]) == FORMAT:
            settings = SelfPlaySettings(**record[keys.SETTINGS])
            members = [check_field_types(Opponent(**each)) for each in record[keys.OPPONENTS]]
            if min(each.version for each in members) < 1:
                raise ValueError("versions begin at 1")
            opponents = Opponents(settings.opponents)
            opponents.learner_elo = float(record[keys.ELO])
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        raise damaged(checkpoint.path, f"{error!r:.120}") from None
    if version != FORMAT:
        raise UsageError(
            f"The checkpoint {str(checkpoint.path)!r} has self-play format {version!r:.20}, and "
            f"this envwire reads {FORMAT}. Upgrade envwire."
        )
    # Every past version must have the agent's arrays.
    agent, arrays = f"{keys.AGENT}/", checkpoint.arrays.items()
    shapes = {name.removeprefix(agent): a.shape for name, a in arrays if name.startswith(agent)}
    for each in members:
        opponents.members[each.version] = each
        opponents.weights[each.version] = {
            name: checkpoint.array(f"{keys.OPPONENT.format(each.version)}/{name}", shape)
            for name, shape in shapes.items()
        }
    return settings, opponents
