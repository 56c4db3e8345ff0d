"""CUDA graphs. A small network keeps a GPU waiting for Python; a graph is launched as a whole."""

from __future__ import annotations

import gc
from collections.abc import Callable, Hashable
from typing import Any

import torch

_MAX_GRAPHS = 4096  # Each holds memory of the driver's. Further calls run as they are.


class Replays:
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
            self._warm_up(function, arguments)
            self._graphs[call] = None

    def _warm_up(self, function: Callable[..., None], arguments: tuple[Hashable, ...]) -> None:
        """Libraries set themselves up for each stream at first use, which cannot be recorded."""
        main = torch.cuda.current_stream()
        self._stream.wait_stream(main)
        with torch.cuda.stream(self._stream):
            function(*arguments)
        main.wait_stream(self._stream)

    def _record(
        self, function: Callable[..., None], arguments: tuple[Hashable, ...]
    ) -> torch.cuda.CUDAGraph:
        graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        for argument in arguments:
            if isinstance(argument, torch.Generator):
                graph.register_generator_state(argument)
        gc.disable()  # Freeing somebody's old graph would spoil the recording.
        try:
            # torch.cuda.graph would empty the allocator's cache for each of our many graphs.
            with torch.cuda.stream(self._stream):
                graph.capture_begin(self._scratch, capture_error_mode="thread_local")
                try:
                    function(*arguments)
                finally:
                    graph.capture_end()
        finally:
            if collecting:
                gc.enable()
        return graph
