"""Restores the states that version 0.1 stored for Gymnasium and PettingZoo envs.

Such a state has the episode's log, every `set_attr` and `call` of the env's life, and the values of
the attributes that those calls had changed. It has no other state that outlives an episode.
"""

from __future__ import annotations

import contextlib
import copy
import zlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from gymnasium.wrappers import TimeLimit

from envwire.protocol import values
from envwire.protocol.errors import Error, NotDeterministicError
from envwire.workers.backends.base import CloneableEnv
from envwire.workers.backends.gym import episode_log
from envwire.workers.backends.gym.edits import Edit
from envwire.workers.backends.gym.state.scope import layers_of

if TYPE_CHECKING:
    from envwire.workers.backends.gym.backend import GymBackend

FORMAT = 1


def restore(
    backend: GymBackend,
    saved: dict[str, Any],
    native: CloneableEnv | None,
    may_set: Callable[[str], bool],
) -> None:
    """Restore `saved`, from a CloneableEnv's bytes if it has them, else by replaying its episode.

    The env must have had no edits (`set_attr` or `call`), since a restore cannot undo them.
    `may_set` tells whether an attribute may be written. Raises NotDeterministicError.
    """
    name, layers = backend.description.name, layers_of(backend.env)
    if not backend.has_episode:  # Gives the env its generator, and satisfies OrderEnforcing.
        backend.begin(0, None)
    backend.redo(map(Edit.from_blob, saved["edits"]))
    if native is not None and "native" in saved:
        native.restore_state(saved["native"])
        episode_log.load_random_state(backend.env, saved["random"])
        limits = [layer for layer in layers if type(layer) is TimeLimit]
        for limit, elapsed in zip(limits, saved["elapsed"], strict=True):
            limit._elapsed_steps = elapsed
        backend.load_row(saved["row"])
    else:
        _set_attributes(layers, saved.get("attributes_at_start", []), may_set)
        episode = saved | {"check_before": 0, "earlier": None}
        if backend.replay(episode, has_episode=True) != saved["check"]:
            raise NotDeterministicError(
                f"{name} is not deterministic, or keeps state across episodes, which a snapshot of "
                "version 0.1 does not hold: its replay led elsewhere. Reset the env."
            )
    if denied := _set_attributes(layers, saved.get("attributes", []), may_set):
        raise NotDeterministicError(
            f"{name} has changed {denied} since a method set them, and they cannot be put back. "
            "Have the daemon's operator list them with --allow-attribute."
        )


def _set_attributes(
    layers: list[Any], saved: list[Any], may_set: Callable[[str], bool]
) -> list[str]:
    """Set the saved attributes. Return the names of those that differ but may not be set."""
    denied = []
    for depth, name, crc, blob in saved:
        attributes = vars(layers[depth])
        if blob is not None and may_set(name):
            attributes[name] = copy.deepcopy(values.from_blob(blob.tobytes()))
            continue
        with contextlib.suppress(Error):
            if zlib.crc32(values.to_blob(attributes.get(name))) == crc:
                continue
        denied.append(name)
    return denied
