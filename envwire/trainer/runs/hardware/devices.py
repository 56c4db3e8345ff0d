"""Hides the differences between a CPU and a GPU: device choice, precision, streams, uploads."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from envwire.protocol.errors import UsageError
from envwire.trainer.runs.settings import device_name

# The CUDA stream priority for choosing actions. That work is small, and the envs wait for it, so it
# goes ahead of the update's kernels.
HIGH_PRIORITY = -1
log = logging.getLogger("envwire.trainer")


def find_device(name: str, local_rank: int = 0) -> torch.device:
    """Return the device of a rank on this host, without making a CUDA context on it.

    The ranks take one GPU each, counting from the N of `cuda:N`, or else from 0.

    Raises:
        UsageError: There is no such GPU.
    """
    name = device_name(name)
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0) + local_rank
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if index >= count:
        whose, fewer = (f" for rank {local_rank}", "fewer ranks or ") if local_rank else ("", "")
        raise UsageError(
            f"There is no CUDA device {index}{whose}: torch {torch.__version__} sees {count}. Use "
            f"{fewer}--device cpu, or check the driver, CUDA_VISIBLE_DEVICES and torch's build."
        )
    return torch.device("cuda", index)


def choose_device(name: str, local_rank: int = 0) -> torch.device:
    """Like `find_device`, but also set this process up to compute there."""
    device = find_device(name, local_rank)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        # For reproducible runs, cuDNN must not choose algorithms by timing, nor use any that is
        # nondeterministic.
        torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic = False, True
        # By default cuDNN rounds the inputs of a float32 convolution to TF32's 10-bit mantissa.
        torch.backends.cudnn.allow_tf32 = False
    return device


def choose_precision(name: str, device: torch.device) -> str:
    """Return "float32" or "bfloat16" for a CNN. "auto" takes bfloat16 where hardware has it."""
    if name == "auto":
        is_quick = has_bfloat16(device) and works("bfloat16", _convolve_in_bfloat16, device)
        return "bfloat16" if is_quick else "float32"
    if name == "bfloat16" and not has_bfloat16(device):
        log.warning(
            "The run computes in bfloat16, which may be many times slower on this %s than "
            "--precision float32.",
            "GPU" if device.type == "cuda" else "CPU",
        )
    return name


def has_bfloat16(device: torch.device) -> bool:
    """Return whether the hardware has bfloat16 instructions.

    "auto" chooses by this check, and not by timing both precisions, so that runs are reproducible.
    """
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    # Not every supported torch has a public function for this, and the private one may be renamed.
    return bool(getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)())


def can_compile(device: torch.device) -> bool:
    return works("torch.compile", _compile_a_sum, device)


@functools.cache
def works(feature: str, check: Callable[[torch.device], bool], device: torch.device) -> bool:
    """Return whether `check(device)` passes. It runs once, and a failure logs one warning."""
    try:
        if check(device):
            return True
        reason = "its results are wrong"
    except Exception as error:  # Drivers and compilers fail in many ways.
        reason = repr(error)
    log.warning("Training without %s, which fails on %s: %.200s", feature, device, reason)
    return False


def _convolve_in_bfloat16(device: torch.device) -> bool:
    images = torch.ones(8, 64, 4, 4, device=device).to(memory_format=torch.channels_last)
    weights = torch.ones(32, 64, 2, 2, device=device, requires_grad=True)
    with torch.enable_grad(), torch.autocast(device.type, torch.bfloat16):
        maps = torch.nn.functional.conv2d(images, weights)
        (gradient,) = torch.autograd.grad(maps.sum(), weights)
    return bool((maps == 256).all() and (gradient == 72).all())


def _compile_a_sum(device: torch.device) -> bool:
    doubled = torch.compile(lambda values: (values * 2).sum())
    return bool(doubled(torch.ones(8, device=device)) == 16)


def keep_freed_memory() -> None:
    """Make glibc's malloc keep large freed blocks for reuse. This affects the whole process.

    By default malloc returns each large block to the kernel, which costs 8,000 page faults for a
    minibatch of 256 Atari stacks.
    """
    trim_threshold, mmap_max = -1, -4  # M_TRIM_THRESHOLD and M_MMAP_MAX in glibc's malloc.h.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(mmap_max, 0)
        mallopt(trim_threshold, 1 << 30)


class BackgroundThread:
    """Runs calls in a second thread, and on a GPU in their own CUDA stream."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._thread = device, ThreadPoolExecutor(1, "envwire collecting")
        self._stream: Any = None
        if device.type == "cuda":
            self._stream = torch.cuda.Stream(device, priority=HIGH_PRIORITY)  # type: ignore[no-untyped-call]

    def submit(self, function: Callable[..., None], *arguments: Any) -> Future[None]:
        """Start `function(*arguments)` in the background thread.

        The call's GPU work runs after the GPU work that the caller has already queued. The future
        completes only when the call's GPU work has finished too.
        """
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self._device))
        return self._thread.submit(self._run, function, arguments)

    def _run(self, function: Callable[..., None], arguments: tuple[Any, ...]) -> None:
        torch.set_num_threads(1)
        if self._stream is None:
            return function(*arguments)
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            function(*arguments)
        self._stream.synchronize()


class Uploader:
    """Copies batches from shared memory to the device. On a GPU it uses a separate stream."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        cuda = device.type == "cuda"
        self._stream = torch.cuda.Stream(device) if cuda else None  # type: ignore[no-untyped-call]

    @contextlib.contextmanager
    def copying(self, source: torch.Tensor, target: torch.Tensor) -> Iterator[None]:
        """Copy `source` to `target`, overlapping with the host's work in the `with` block.

        GPU work that the block queues runs after the copy. Once the block has ended, the copy is
        complete, and `source` may be overwritten.
        """
        if self._stream is None:
            target.copy_(source)
            yield
            return
        main = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(main)  # Queued work may still read the target's old content.
        with torch.cuda.stream(self._stream):
            target.copy_(source, non_blocking=True)
        main.wait_stream(self._stream)
        try:
            yield
        finally:
            self._stream.synchronize()
