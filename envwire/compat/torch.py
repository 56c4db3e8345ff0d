"""A pool's step as an operator of torch, which `torch.compile` traces without a graph break."""

from __future__ import annotations

import itertools
import weakref
from typing import Any

from envwire.client.pool import Pool
from envwire.protocol import spaces
from envwire.protocol.errors import UsageError
from envwire.system import extras

extras.require("train", __name__, "torch")

import torch  # noqa: E402
from torch.utils import _pytree as pytree  # noqa: E402

__all__ = ["TorchPool"]

_pools: weakref.WeakValueDictionary[str, TorchPool] = weakref.WeakValueDictionary()
_numbers = itertools.count()


class TorchPool:
    """Steps a pool with tensors, and returns tensors on `device`. `info` is as under `xla()`."""

    def __init__(self, pool: Pool, device: torch.device | str = "cpu") -> None:
        if not pool.copy:
            raise UsageError("Torch takes results to be its own. Make the pool without copy=False.")
        self.pool, self.device = pool, torch.device(device)
        self._fixed = pool._fixed_results("TorchPool")
        self._example, self._form = pytree.tree_flatten(self._fixed.example(pool.num_envs))
        self._action_form = spaces.join(pool.single_action_space, itertools.repeat(None))
        # Torch keeps compiled code between runs, and tells pools apart by this name alone.
        forms = [(leaf.shape, leaf.dtype.name) for leaf in self._example]
        self._name, self._order = f"{next(_numbers)} {self.device} {forms}", torch.zeros(1)
        _pools[self._name] = self

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        """As the pool's. Call it outside compiled code."""
        obs, info = self.pool.reset(seed=seed, options=options)
        obs, *_, info = pytree.tree_unflatten(self._tensors((obs, 0, 0, 0, info)), self._form)
        return obs, info

    def step(self, actions: Any) -> Any:
        """Return `obs, reward, terminated, truncated, info` for all envs."""
        leaves = _leaves(self._action_form, actions)
        self._order, *results = _step(self._order, leaves, self._name)
        return pytree.tree_unflatten(results, self._form)

    def _tensors(self, stepped: Any) -> list[torch.Tensor]:
        leaves = self._form.flatten_up_to(self._fixed.of(stepped))
        return [torch.as_tensor(leaf, device=self.device) for leaf in leaves]


def _leaves(form: Any, actions: Any) -> list[torch.Tensor]:
    """As `spaces.split`, which torch cannot trace."""
    if form is None:
        return [actions]
    keys = list(form) if isinstance(form, dict) else range(len(form))
    return [leaf for key in keys for leaf in _leaves(form[key], actions[key])]


# Each takes the `order` that the last one returned, which keeps steps from being dropped or moved.
@torch.library.custom_op("envwire::step", mutates_args=())
def _step(order: torch.Tensor, actions: list[torch.Tensor], name: str) -> list[torch.Tensor]:
    face = _pools[name]
    arrays = (each.numpy(force=True) for each in actions)
    stepped = face.pool.step(spaces.join(face.pool.single_action_space, arrays))
    return [order.clone(), *face._tensors(stepped)]


@_step.register_fake
def _(order: torch.Tensor, actions: list[torch.Tensor], name: str) -> list[torch.Tensor]:
    face = _pools[name]
    return [order.clone()] + [
        torch.empty(leaf.shape, dtype=getattr(torch, leaf.dtype.name), device=face.device)
        for leaf in face._example
    ]
