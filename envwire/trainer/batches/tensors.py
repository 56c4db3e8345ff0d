"""The parts of batches that need torch. Imported only when a consumer asks for tensors."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from envwire.protocol.errors import UsageError
from envwire.steppath.ring import BlockLayout

__all__ = ["Tensor", "pinned", "shared_tensor", "tensor_views"]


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
    """Pin (page-lock) `memory` for CUDA inside the `with` block. Yields whether that worked."""
    if not torch.cuda.is_available():
        raise UsageError("Pinning needs CUDA, and torch sees no device. On a CPU, leave it out.")
    runtime = torch.cuda.cudart()  # type: ignore[no-untyped-call]
    probe = torch.zeros(1, device="cuda")  # Also creates the CUDA context that pinning needs.
    portable = 1  # cudaHostRegisterPortable: pinned for every device.
    if code := int(runtime.cudaHostRegister(memory.ctypes.data, memory.nbytes, portable)):
        # CUDA reports the error again at the next kernel launch. Launch a dummy kernel to clear it.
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
        with contextlib.suppress(RuntimeError):  # Do not hide an earlier CUDA error.
            torch.cuda.synchronize()
        runtime.cudaHostUnregister(memory.ctypes.data)
