"""Copies tensors to and from the arrays of a training checkpoint."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from envwire.protocol import spaces
from envwire.trainer.runs.checkpoint import Checkpoint


def interface_of(observation_space: spaces.Space, action_space: spaces.Space) -> str:
    """Describe the spaces' dtypes and shapes. Weights fit any env with the same description."""

    def describe(space: spaces.Space) -> str:
        return " ".join(
            f"{np.dtype(leaf.dtype).name}{list(leaf.shape or ())}"
            + (f" of {getattr(leaf, 'n', 0)}" if hasattr(leaf, "n") else "")
            for leaf in spaces.leaves(space)
        )

    text = f"observations {describe(observation_space)}, actions {describe(action_space)}"
    counts = getattr(action_space, "nvec", None)
    return text if counts is None else f"{text} of {counts.tolist()}"


def load_into(tensors: Mapping[str, Tensor], checkpoint: Checkpoint, prefix: str) -> None:
    """Overwrite each of `tensors` in place with the checkpoint's array "`prefix`/name"."""
    for name, tensor in tensors.items():
        tensor.copy_(torch.tensor(checkpoint.array(f"{prefix}/{name}", tuple(tensor.shape))))


def to_numpy(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    """Copy `tensors` to numpy arrays that are named "`prefix`/name"."""
    return {f"{prefix}/{name}": tensor.cpu().numpy().copy() for name, tensor in tensors.items()}
