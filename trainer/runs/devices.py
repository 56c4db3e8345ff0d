"""Choosing the CPU or CUDA, and uploading to either. The learners are the same on both."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator

import torch

from envwire.protocol.errors import UsageError
from envwire.trainer.runs.settings import device_name

Device = torch.device


def choose_device(name: str, local_rank: int = 0) -> torch.device:
    name = device_name(name)
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or local_rank)
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if index >= count:
        raise UsageError(
            f"There is no CUDA device {index}: torch {torch.__version__} sees {count}. Use "
            "--device cpu, or check the driver, CUDA_VISIBLE_DEVICES and torch's build."
        )
    torch.cuda.set_device(index)
    # Runs would not repeat if cuDNN timed its algorithms, or took one that sums in any order.
    torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic = False, True
    return torch.device("cuda", index)


def uses_bfloat16(precision: str, device: torch.device) -> bool:
    if precision != "auto":
        return precision == "bfloat16"
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


def keep_freed_memory() -> None:
    """Make malloc reuse large blocks, as CUDA's allocator does. This holds for the whole process.

    By default it returns each to the kernel: 8,000 page faults for a minibatch of 256 Atari stacks.
    """
    trim_threshold, most_mappings = -1, -4  # From glibc's malloc.h.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(most_mappings, 0)
        mallopt(trim_threshold, 1 << 30)


class Uploader:
    """Copies from the ring to the device, on a side stream if the device has streams."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        cuda = device.type == "cuda"
        self._side = torch.cuda.Stream(device) if cuda else None  # type: ignore[no-untyped-call]

    @contextlib.contextmanager
    def copying(self, source: torch.Tensor, target: torch.Tensor) -> Iterator[None]:
        """Work queued in the block sees the copy. After the block, `source` may be overwritten."""
        if self._side is None:
            target.copy_(source)
            yield
            return
        main = torch.cuda.current_stream(self._device)
        self._side.wait_stream(main)  # Work that still reads the target's old content.
        with torch.cuda.stream(self._side):
            target.copy_(source, non_blocking=True)
        main.wait_stream(self._side)
        try:
            yield
        finally:
            self._side.synchronize()
