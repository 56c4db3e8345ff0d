"""A stand-in for torch.cuda.CUDAGraph on the CPU, which holds its user to the same rules."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

WAITS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Tape(TorchDispatchMode):
    """Replays torch's operations on the very same tensors and numbers, and none of the Python."""

    def __init__(self):
        super().__init__()
        self.operations, self.generators, self.played = [], [], False

    def register_generator_state(self, generator):
        self.generators.append(generator._cdata)

    def capture_begin(self, *_, **__):
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        self.played = True  # Unlike CUDA's, this recording also runs what it records.

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        # Indexing carries such a tag for the sake of masks.
        indexes = operation is torch.ops.aten.index.Tensor and args[1][0].dtype == torch.int64
        if WAITS.intersection(operation.tags) and not indexes:
            raise RuntimeError(f"{operation} would wait for the device")
        if torch.Tag.nondeterministic_seeded in operation.tags:
            assert kwargs["generator"]._cdata in self.generators
        result = operation(*args, **kwargs)
        self.operations.append((operation, (args, kwargs), result))
        return result

    @torch.no_grad()
    def replay(self):
        for operation, (args, kwargs), recorded in [] if self.played else self.operations:
            result = operation(*args, **kwargs)
            for old, new in zip(tree_leaves(recorded), tree_leaves(result), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)
        self.played = False
