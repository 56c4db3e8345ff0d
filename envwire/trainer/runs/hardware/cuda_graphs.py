"""CUDA graphs. A small network keeps a GPU waiting for Python; a graph is launched as a whole."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch

from envwire.protocol.errors import Error
from envwire.trainer.runs.hardware import devices

_MAX_GRAPHS = 4096  # Each holds memory of the driver's. Further calls run as they are.
_FINDS_GENERATORS = torch.__version__ >= "2.14"  # By itself. Torch compares these as versions.


class CudaGraphs:
    """Runs a call as it is the first time, records it the second time, and replays it from then on.

    A replay runs no Python. So the function must do the same for the same arguments, wait for no
    result, and read and write only tensors that stay where they are. A generator that it draws
    from must be among the arguments. Without CUDA, or unless `wanted`, calls are only passed on.
    """

    def __init__(self, device: torch.device, wanted: bool = True, priority: int = 0) -> None:
        """Kernels keep the `priority` of the stream that they are recorded on."""
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph | None] = {}
        self._stream: Any = None
        if wanted and device.type == "cuda" and devices.works("CUDA graphs", _replay, device):
            self._turn_on(device, priority)

    def _turn_on(self, device: torch.device, priority: int = 0) -> None:
        self._stream = torch.cuda.Stream(device, priority=priority)  # type: ignore[no-untyped-call]
        # Replays never overlap and leave nothing behind, so they can share their scratch.
        self._scratch = torch.cuda.graph_pool_handle()

    def run(self, function: Callable[..., None], *arguments: Hashable) -> None:
        # Not the bound method: that would tie its owner, and the owner's GPU memory, into a cycle.
        call = (function.__qualname__, *arguments)
        if call in self._graphs and self._graphs[call] is None:
            try:
                self._graphs[call] = self._record(function, arguments)
            except RuntimeError as error:  # Recording runs nothing, so the call can start anew.
                devices.log.warning(
                    "Going on without CUDA graphs: %.200r", error.__context__ or error
                )
                self._graphs, self._stream = {}, None
                return _after_a_failed_recording(function, arguments)
        if graph := self._graphs.get(call):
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
            if isinstance(argument, torch.Generator) and not _FINDS_GENERATORS:
                graph.register_generator_state(argument)
        # torch.cuda.graph would empty the allocator's cache for each of our many graphs.
        with self._on_own_stream(), contextlib.ExitStack() as cleanup:
            if gc.isenabled():  # Freeing somebody's old graph would spoil the recording.
                gc.disable()
                cleanup.callback(gc.enable)
            graph.capture_begin(self._scratch, capture_error_mode="thread_local")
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


def _after_a_failed_recording(function: Callable[..., None], arguments: tuple[Any, ...]) -> None:
    try:
        for each in arguments:
            if isinstance(each, torch.Generator) and each.device.type == "cuda":
                each.graphsafe_set_state(each.clone_state())  # It believes that it still records.
        function(*arguments)
    except RuntimeError as error:
        raise Error(
            f"A CUDA graph failed, and left the device unusable ({error!r:.200}). Train with "
            "--no-graphs."
        ) from error


def _replay(device: torch.device) -> bool:
    """Say whether a graph learns from random numbers exactly as plain calls do."""

    def learned(recorded: bool) -> torch.Tensor:
        weights, generator = (
            torch.ones(8, device=device, requires_grad=True),
            torch.Generator(device),
        )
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
