"""The types of arguments and results that the pools' methods have in common."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

# A batch of observations is an array for most spaces, and a dict or tuple of batches for a Dict or
# Tuple space. `Any` stands for those, so that users need no `isinstance` to satisfy a type checker.
ObsBatch: TypeAlias = np.ndarray | Any
ActionBatch: TypeAlias = ArrayLike | Mapping[str, Any] | Sequence[Any]  # Nested likewise.
EnvIds: TypeAlias = ArrayLike | set[int] | None  # Distinct env indices. None means all envs.
Seeds: TypeAlias = int | Sequence[int | None] | np.ndarray | None

StepResult: TypeAlias = tuple[ObsBatch, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]
ResetResult: TypeAlias = tuple[ObsBatch, dict[str, Any]]
