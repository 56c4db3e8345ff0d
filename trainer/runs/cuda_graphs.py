"""CUDA graphs. A small network keeps a GPU waiting for Python; a graph is launched as a whole."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch

from envwire.protocol.errors import Error

_MAX_GRAPHS = 4096  # Each holds memory of the driver's. Further calls run as they are.


class CudaGraphs:
    """Runs a call as it is the first time, records it the second time, and replays it from then on.

    A replay runs no Python. So the function must do the same for the same arguments, wait for no
    result, and read and write only tensors that stay where they are. A generator that it draws
    from must be among the arguments. Without CUDA, or unless `wanted`, calls are only passed on.
    """

    def __init__(self, device: torch.device, wanted: bool = True) -> None:
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph | None] = {}
        self._stream: Any = None
        if wanted and device.type == "cuda":
            self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
            # Replays never overlap and leave nothing behind, so they can share their scratch.
            self._scratch = torch.cuda.graph_pool_handle()

    def run(self, function: Callable[..., None], *arguments: Hashable) -> None:
        # Not the bound method: that would tie its owner, and the owner's GPU memory, into a cycle.
        call = (function.__qualname__, *arguments)
        if call in self._graphs:
            graph = self._graphs[call] or self._record(function, arguments)
            self._graphs[call] = graph
            graph.replay()
        elif self._stream is None or len(self._graphs) == _MAX_GRAPHS:
            function(*arguments)
        else:
            # Libraries set themselves up for a stream at its first use, which cannot be recorded.
            with self._on_own_stream():
                function(*arguments)
            self._graphs[call] = None

    def _record(
        self, function: Callable[..., None], arguments: tuple[Hashable, ...]
    ) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        for argument in arguments:
            if isinstance(argument, torch.Generator):
                graph.register_generator_state(argument)
        try:
            # torch.cuda.graph would empty the allocator's cache for each of our many graphs.
            with self._on_own_stream(), contextlib.ExitStack() as cleanup:
                if gc.isenabled():  # Freeing somebody's old graph would spoil the recording.
                    gc.disable()
                    cleanup.callback(gc.enable)
                graph.capture_begin(self._scratch, capture_error_mode="thread_local")
                cleanup.callback(graph.capture_end)
                function(*arguments)
        except RuntimeError as error:
            raise Error(
                f"Cannot record a CUDA graph ({error.__context__ or error!r:.300}). Train with "
                "--no-graphs."
            ) from error
        return graph

    @contextlib.contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        main = torch.cuda.current_stream()
        self._stream.wait_stream(main)
        with torch.cuda.stream(self._stream):
            yield
        main.wait_stream(self._stream)
