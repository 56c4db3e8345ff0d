"""All that batches need of torch. It is imported only when a consumer asks for tensors."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from envwire.protocol.errors import UsageError
from envwire.steppath.ring import BlockLayout


def shared_tensor(raw: np.ndarray) -> Tensor:
    return torch.from_numpy(raw)


def tensor_views(layout: BlockLayout, raw: Tensor) -> dict[str, Tensor]:
    """Like `BlockLayout.views`, for a tensor of bytes on any device, with any leading axes."""
    return {
        name: torch.unflatten(raw[..., layout.spans[name]].view(getattr(torch, dtype)), -1, shape)
        for name, (dtype, shape) in layout.fields.items()
    }


@contextlib.contextmanager
def pinned(memory: np.ndarray) -> Iterator[bool]:
    """Register `memory` with CUDA for the block, and yield whether that worked."""
    if not torch.cuda.is_available():
        raise UsageError("Pinning needs CUDA, and torch sees no device. On a CPU, leave it out.")
    runtime = torch.cuda.cudart()  # type: ignore[no-untyped-call]
    probe = torch.zeros(1, device="cuda")  # Also makes the context that registering needs.
    portable = 1  # Pinned for every device.
    if code := int(runtime.cudaHostRegister(memory.ctypes.data, memory.nbytes, portable)):
        # The runtime keeps the error for the next kernel launch to find, so let it be this one.
        with contextlib.suppress(RuntimeError):
            probe.add_(1)
        warnings.warn(
            f"CUDA cannot pin the batches (error {code}), so uploads will be slower. A higher "
            "`ulimit -l` may help.",
            RuntimeWarning,
            stacklevel=2,
        )
        yield False
        return
    try:
        yield True
    finally:
        with contextlib.suppress(RuntimeError):  # An earlier CUDA error is the one to show.
            torch.cuda.synchronize()
        runtime.cudaHostUnregister(memory.ctypes.data)
