"""A pool's step as a custom torch operator, which `torch.compile` traces without a graph break."""

from __future__ import annotations

import itertools
import weakref
from typing import Any

from envwire.client.pool import Pool
from envwire.client.state.type_aliases import Seeds
from envwire.protocol import spaces
from envwire.protocol.errors import UsageError
from envwire.system import extras

extras.require("train", __name__, "torch")

import torch  # noqa: E402
from torch.utils import _pytree as pytree  # noqa: E402

__all__ = ["TorchPool"]

Tensors = torch.Tensor | dict[str, Any] | tuple[Any, ...]  # Nested like a Dict or Tuple space.

# A custom operator cannot take a Python object, so `_step` looks its pool up here by name.
_pools: weakref.WeakValueDictionary[str, TorchPool] = weakref.WeakValueDictionary()
_numbers = itertools.count()


class TorchPool:
    """Steps a pool with tensors, also inside a function under `torch.compile(fullgraph=True)`.

    The info has the same keys in every step, as it does under `Pool.xla`.

    Args:
        pool: The pool to step. The caller still owns it, and must close it.
        device: The device of the returned tensors.

    Raises:
        UsageError: The pool was made with `copy=False`, or its results have no fixed shape.

    Examples:
        >>> import envwire, torch
        >>> from envwire.compat.torch import TorchPool
        >>> with envwire.make("CartPole-v1", 2) as pool:
        ...     envs = TorchPool(pool)
        ...     obs, info = envs.reset(seed=0)
        ...     obs, *_ = envs.step(torch.tensor([0, 1]))
        >>> obs.shape
        torch.Size([2, 4])
    """

    def __init__(self, pool: Pool, device: torch.device | str = "cpu") -> None:
        if not pool.copy:
            raise UsageError("Torch takes results to be its own. Make the pool without copy=False.")
        self.pool, self.device = pool, torch.device(device)
        self._fixed = pool._fixed_results("TorchPool")
        self._example, self._result_tree = pytree.tree_flatten(self._fixed.example(pool.num_envs))
        self._action_tree = spaces.join(pool.single_action_space, itertools.repeat(None))
        # Torch caches compiled code on disk, and only this name identifies the pool in the cache
        # key. The name must therefore include the device and the results' shapes and dtypes.
        signature = [(leaf.shape, leaf.dtype.name) for leaf in self._example]
        self._name, self._token = f"{next(_numbers)} {self.device} {signature}", torch.zeros(1)
        _pools[self._name] = self

    def reset(
        self, *, seed: Seeds = None, options: dict[str, Any] | None = None
    ) -> tuple[Tensors, dict[str, Tensors]]:
        """Reset the envs. Call this method outside compiled code.

        Args:
            seed: As for `Pool.reset`.
            options: As for `Pool.reset`.

        Returns:
            `(obs, info)` as tensors, with one row per env.
        """
        obs, info = self.pool.reset(seed=seed, options=options)
        tensors = self._tensors((obs, 0, 0, 0, info))
        obs, *_, info = pytree.tree_unflatten(tensors, self._result_tree)
        return obs, info

    def step(
        self, actions: Tensors
    ) -> tuple[Tensors, torch.Tensor, torch.Tensor, torch.Tensor, dict[str, Tensors]]:
        """Advance all envs by one step.

        Args:
            actions: A tensor with one action per env, on any device. For a `Dict` or `Tuple` space,
                a dict or tuple of such tensors.

        Returns:
            `(obs, reward, terminated, truncated, info)` as tensors, with one row per env.
        """
        leaves = _leaves(self._action_tree, actions)
        self._token, *results = _step(self._token, leaves, self._name)
        return tuple(pytree.tree_unflatten(results, self._result_tree))

    def _tensors(self, stepped: Any) -> list[torch.Tensor]:
        leaves = self._result_tree.flatten_up_to(self._fixed.of(stepped))
        return [torch.as_tensor(leaf, device=self.device) for leaf in leaves]


def _leaves(tree: Any, actions: Any) -> list[torch.Tensor]:
    """List the tensors in nested `actions`, like `spaces.split`, which torch cannot trace."""
    if tree is None:
        return [actions]
    keys = list(tree) if isinstance(tree, dict) else range(len(tree))
    return [leaf for key in keys for leaf in _leaves(tree[key], actions[key])]


# Each step takes the dummy `token` that the previous step returned. This data dependency keeps the
# compiler from dropping or reordering steps.
@torch.library.custom_op("envwire::step", mutates_args=())
def _step(token: torch.Tensor, actions: list[torch.Tensor], name: str) -> list[torch.Tensor]:
    torch_pool = _pools[name]
    arrays = (each.numpy(force=True) for each in actions)
    stepped = torch_pool.pool.step(spaces.join(torch_pool.pool.single_action_space, arrays))
    return [token.clone(), *torch_pool._tensors(stepped)]


@_step.register_fake
def _(token: torch.Tensor, actions: list[torch.Tensor], name: str) -> list[torch.Tensor]:
    """Tell the compiler the shapes and dtypes of the results, without stepping."""
    torch_pool = _pools[name]
    return [token.clone()] + [
        torch.empty(leaf.shape, dtype=getattr(torch, leaf.dtype.name), device=torch_pool.device)
        for leaf in torch_pool._example
    ]
