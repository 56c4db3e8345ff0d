"""Wraps a pool's methods as JAX callbacks, so that they work under `jit` and `lax.scan`.

The pool itself stays on the host.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from envwire.system import extras

Traced = Callable[..., Any]


class Functions(NamedTuple):
    """EnvPool's XLA interface.

    The handle carries no data. Passing it from call to call makes XLA keep the calls in order.
    """

    handle: Any
    recv: Traced  # (handle) -> (handle, results)
    send: Traced  # (handle, actions, env_id=None) -> handle
    step: Traced  # (handle, actions, env_id=None) -> (handle, results)


def functions(
    recv: Callable[[], Any],
    send: Callable[[Any, Any], None],
    step: Callable[[Any, Any], Any],
    example: Callable[[int | None], Any],
) -> Functions:
    """Wrap three host functions for JAX.

    `example(n)` must return arrays shaped like the results of `step` on `n` envs, and
    `example(None)` like those of `recv` or of a step without env ids.
    """

    def traced_recv(handle: Any) -> Any:
        return call(recv, example(None), handle)

    def traced_send(handle: Any, action: Any, env_id: Any = None) -> Any:
        return call(send, None, handle, action, env_id)[0]

    def traced_step(handle: Any, action: Any, env_id: Any = None) -> Any:
        return call(step, example(None if env_id is None else len(env_id)), handle, action, env_id)

    return Functions(new_handle(), traced_recv, traced_send, traced_step)


def new_handle() -> Any:
    extras.require("jax", "xla()", "jax")
    import jax

    return jax.numpy.zeros(8, np.uint8)


def call(function: Callable[..., Any], example: Any, handle: Any, *arguments: Any) -> Any:
    """Trace a call of `function(*arguments)` on the host. Return a new handle and the results.

    `example` is a pytree of arrays with the structure, shapes and dtypes of the results.
    """
    import jax
    from jax.experimental import io_callback
    from jax.experimental.buffer_callback import buffer_callback

    as_arrays = jax.tree.map(jax.numpy.asarray, arguments, is_leaf=lambda x: isinstance(x, list))
    given, given_tree = jax.tree.flatten(as_arrays)
    leaves, result_tree = jax.tree.flatten(example)
    shapes = [
        jax.ShapeDtypeStruct(leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype))
        for leaf in (handle, *leaves)
    ]

    def call_on_host(handle: Any, *arrays: Any) -> list[np.ndarray]:
        results = function(*given_tree.unflatten(np.asarray(each).copy() for each in arrays))
        return [np.asarray(handle), *result_tree.flatten_up_to(results)]

    def fill(context: Any, targets: list[Any], *arrays: Any) -> None:
        for target, result in zip(targets, call_on_host(*arrays), strict=True):
            np.asarray(target)[...] = result

    def with_jax_dtypes(*arrays: Any) -> list[np.ndarray]:
        pairs = zip(call_on_host(*arrays), shapes, strict=True)
        return [np.asarray(result, shape.dtype) for result, shape in pairs]

    # On the CPU we can write into JAX's own arrays, which saves a third of a step's time.
    if jax.default_backend() == "cpu":
        handle, *results = buffer_callback(fill, shapes, has_side_effect=True)(handle, *given)
    else:
        handle, *results = io_callback(with_jax_dtypes, shapes, handle, *given)
    return handle, result_tree.unflatten(results)
