"""Data-parallel training under torchrun. Each process is a rank, with its own envs and device."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from envwire.protocol.errors import ConnectError

T = TypeVar("T")


class Ranks:
    """This process's place among the ranks. Without torchrun, it is rank 0 of 1.

    `rank` and `size` count the processes on all hosts, and `local_rank` and `local_size` those on
    this host. Every rank must call `average` and `gather` in the same order.
    """

    def __init__(self) -> None:
        # Only torchrun sets this variable. RANK and WORLD_SIZE may come from an unrelated launcher.
        launched = "LOCAL_WORLD_SIZE" in os.environ

        def read(name: str, default: int) -> int:
            return int(os.environ.get(name, default)) if launched else default

        self.rank, self.size = read("RANK", 0), read("WORLD_SIZE", 1)
        self.local_rank, self.local_size = read("LOCAL_RANK", 0), read("LOCAL_WORLD_SIZE", 1)

    @contextlib.contextmanager
    def joined(self, device: torch.device) -> Iterator[None]:
        """Join torch's process group for the duration of the `with` block."""
        if self.size == 1:
            yield
            return
        with _reporting_lost_ranks():
            dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
        try:
            yield
        finally:
            dist.destroy_process_group()

    def average(self, tensors: list[Tensor]) -> None:
        """Replace each tensor by its mean over the ranks, in one exchange."""
        if self.size > 1:
            flat = torch.cat([tensor.flatten() for tensor in tensors])
            with _reporting_lost_ranks():
                dist.all_reduce(flat)
            parts = torch.split(flat.div_(self.size), [tensor.numel() for tensor in tensors])
            for tensor, part in zip(tensors, parts, strict=True):
                tensor.copy_(part.view(tensor.shape))

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, on every rank."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            with _reporting_lost_ranks():
                dist.all_gather_object(values, value)
        return values


@contextlib.contextmanager
def _reporting_lost_ranks() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise ConnectError(
            f"Lost the other ranks ({error!r:.200}). Their output says why; go on with --resume."
        ) from None
