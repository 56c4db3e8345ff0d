"""What self-play adds to a checkpoint. docs/self-play.md describes the entries."""

from __future__ import annotations

import dataclasses
import json

import numpy as np

from envwire.protocol.errors import UsageError
from envwire.trainer.runs.checkpoint import Checkpoint, damaged, typed
from envwire.trainer.selfplay.opponents import Opponent, Opponents
from envwire.trainer.selfplay.settings import SelfPlaySettings

FORMAT = 1
_ENTRY = "self_play"


def is_self_play(checkpoint: Checkpoint) -> bool:
    return _ENTRY in checkpoint.arrays


def to_arrays(settings: SelfPlaySettings, opponents: Opponents) -> dict[str, np.ndarray]:
    record = {
        "format": FORMAT,
        "settings": dataclasses.asdict(settings),
        "elo": opponents.learner_elo,
        "opponents": [dataclasses.asdict(each) for each in opponents.members.values()],
    }
    arrays = {_ENTRY: np.frombuffer(json.dumps(record).encode(), np.uint8)}
    for version, weights in opponents.weights.items():
        arrays |= {f"opponent{version}/{name}": array for name, array in weights.items()}
    return arrays


def from_checkpoint(checkpoint: Checkpoint) -> tuple[SelfPlaySettings, Opponents]:
    try:
        record = json.loads(checkpoint.arrays[_ENTRY].tobytes())
        if (version := record["format"]) == FORMAT:
            settings = SelfPlaySettings(**record["settings"])
            members = [typed(Opponent(**each)) for each in record["opponents"]]
            if min(each.version for each in members) < 1:
                raise ValueError("versions begin at 1")
            opponents = Opponents(settings.opponents)
            opponents.learner_elo = float(record["elo"])
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        raise damaged(checkpoint.path, f"{error!r:.120}") from None
    if version != FORMAT:
        raise UsageError(
            f"The checkpoint {str(checkpoint.path)!r} has self-play format {version!r:.20}, and "
            f"this envwire reads {FORMAT}. Upgrade envwire."
        )
    shapes = {
        name.removeprefix("agent/"): array.shape
        for name, array in checkpoint.arrays.items()
        if name.startswith("agent/")
    }
    for each in members:
        opponents.members[each.version] = each
        opponents.weights[each.version] = {
            name: checkpoint.array(f"opponent{each.version}/{name}", shape)
            for name, shape in shapes.items()
        }
    return settings, opponents
