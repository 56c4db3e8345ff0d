"""Captures repeated calls as CUDA graphs.

With a small network, the GPU mostly waits for Python to launch the next kernel. A graph launches
all the kernels of a call at once.
"""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch

from envwire.protocol.errors import Error
from envwire.trainer.runs.hardware import devices

_MAX_GRAPHS = 4096  # Each graph holds driver memory. Further distinct calls run eagerly.
# From 2.14 on, torch itself registers the random generators that a graph uses. The comparison is
# sound, because `torch.__version__` compares as a version and not as text.
_TORCH_REGISTERS_GENERATORS = torch.__version__ >= "2.14"


class CudaGraphs:
    """Runs each distinct call eagerly once, captures it the second time, and then replays it.

    A replay runs no Python. So the function must launch the same kernels for the same arguments,
    never synchronize with the GPU, and keep its inputs and outputs in tensors whose addresses stay
    fixed. Any generator that it uses must be among the arguments.

    Without CUDA, or if not `wanted`, every call runs eagerly.
    """

    def __init__(self, device: torch.device, wanted: bool = True, priority: int = 0) -> None:
        """`priority` is the capturing stream's priority. Replayed kernels keep it."""
        # The graphs, keyed by the function's name and the arguments. None marks a call that has run
        # once, and is not yet captured.
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph | None] = {}
        self._stream: Any = None
        on_gpu = wanted and device.type == "cuda"
        if on_gpu and devices.works("CUDA graphs", _graphs_match_eager, device):
            self._turn_on(device, priority)

    def _turn_on(self, device: torch.device, priority: int = 0) -> None:
        self._stream = torch.cuda.Stream(device, priority=priority)  # type: ignore[no-untyped-call]
        # The graphs can share a memory pool: replays never overlap, and keep no temporaries.
        self._memory_pool = torch.cuda.graph_pool_handle()

    def run(self, function: Callable[..., None], *arguments: Hashable) -> None:
        """Call `function(*arguments)`, or replay its graph."""
        # The key holds the function's name, and not the function. A stored bound method would form
        # a reference cycle with its owner, and keep the owner's GPU memory alive.
        call = (function.__qualname__, *arguments)
        if call in self._graphs and self._graphs[call] is None:
            try:
                self._graphs[call] = self._capture(function, arguments)
            # A failed capture has executed no kernels, so the call can safely run again, eagerly.
            except RuntimeError as error:
                cause = error.__context__ or error
                devices.log.warning("Going on without CUDA graphs: %.200r", cause)
                self._graphs, self._stream = {}, None
                return _run_after_failed_capture(function, arguments)
        if graph := self._graphs.get(call):
            graph.replay()
        elif self._stream is None or len(self._graphs) == _MAX_GRAPHS:
            function(*arguments)
        else:
            # Warm up on the capturing stream: libraries initialise themselves at their first use of
            # a stream, and that cannot be captured.
            with self._on_own_stream():
                function(*arguments)
            self._graphs[call] = None

    def _capture(
        self, function: Callable[..., None], arguments: tuple[Hashable, ...]
    ) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        for argument in arguments:
            if isinstance(argument, torch.Generator) and not _TORCH_REGISTERS_GENERATORS:
                graph.register_generator_state(argument)
        # `torch.cuda.graph` is not used, since it empties the allocator's cache for each graph.
        with self._on_own_stream(), contextlib.ExitStack() as cleanup:
            if gc.isenabled():  # Garbage-collecting an old graph now would break the capture.
                gc.disable()
                cleanup.callback(gc.enable)
            graph.capture_begin(self._memory_pool, capture_error_mode="thread_local")
            cleanup.callback(graph.capture_end)
            function(*arguments)
        return graph

    @contextlib.contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        main = torch.cuda.current_stream()
        self._stream.wait_stream(main)
        with torch.cuda.stream(self._stream):
            yield
        main.wait_stream(self._stream)


def _run_after_failed_capture(function: Callable[..., None], arguments: tuple[Any, ...]) -> None:
    try:
        for each in arguments:
            if isinstance(each, torch.Generator) and each.device.type == "cuda":
                # The generator is still in capture mode, so give it a fresh copy of its state.
                each.graphsafe_set_state(each.clone_state())
        function(*arguments)
    except RuntimeError as error:
        raise Error(
            f"A CUDA graph failed, and left the device unusable ({error!r:.200}). Train with "
            "--no-graphs."
        ) from error


def _graphs_match_eager(device: torch.device) -> bool:
    """Return whether a small random update gives the same weights with and without graphs."""

    def learned(recorded: bool) -> torch.Tensor:
        weights = torch.ones(8, device=device, requires_grad=True)
        generator = torch.Generator(device)
        rate = torch.full((), 0.1, device=device)
        adam = torch.optim.Adam([weights], rate, fused=True)

        def learn(generator: torch.Generator) -> None:
            adam.param_groups[0]["capturable"] = torch.cuda.is_current_stream_capturing()
            adam.zero_grad()
            order = torch.randperm(8, generator=generator, device=device)
            (weights * order).square().sum().backward()  # type: ignore[no-untyped-call]
            adam.step()

        graphs = CudaGraphs(device, wanted=False)
        if recorded:
            graphs._turn_on(device)
        for seed in range(3):
            graphs.run(learn, generator.manual_seed(seed))
        if recorded and not graphs._graphs:
            raise RuntimeError("a small update cannot be recorded")
        return weights

    return torch.equal(learned(False), learned(True))
