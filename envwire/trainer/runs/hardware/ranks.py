"""Data-parallel training under torchrun. A lone process is a world of one rank."""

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
    def __init__(self) -> None:
        launched = "LOCAL_WORLD_SIZE" in os.environ  # Other launchers set only RANK and WORLD_SIZE.

        def read(name: str, alone: int) -> int:
            return int(os.environ.get(name, alone)) if launched else alone

        self.rank, self.size = read("RANK", 0), read("WORLD_SIZE", 1)
        self.local_rank, self.local_size = read("LOCAL_RANK", 0), read("LOCAL_WORLD_SIZE", 1)

    @contextlib.contextmanager
    def joined(self, device: torch.device) -> Iterator[None]:
        if self.size == 1:
            yield
            return
        with _talking():
            dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
        try:
            yield
        finally:
            dist.destroy_process_group()

    def average(self, tensors: list[Tensor]) -> None:
        """Replace each tensor by its mean over the ranks, in one exchange."""
        if self.size > 1:
            flat = torch.cat([tensor.flatten() for tensor in tensors])
            with _talking():
                dist.all_reduce(flat)
            parts = torch.split(flat.div_(self.size), [tensor.numel() for tensor in tensors])
            for tensor, part in zip(tensors, parts, strict=True):
                tensor.copy_(part.view(tensor.shape))

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, on every rank."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            with _talking():
                dist.all_gather_object(values, value)
        return values


@contextlib.contextmanager
def _talking() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise ConnectError(
            f"Lost the other ranks ({error!r:.200}). Their output says why; go on with --resume."
        ) from None
