"""Makes calls on a pool part of a JAX program. The pool itself stays on the host."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from envwire.system import extras

Traced = Callable[..., Any]


class Functions(NamedTuple):
    """As EnvPool has them. The handle means nothing: passing it on keeps the calls in order."""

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
    """`example` gives arrays like the results of a step of so many envs; of a `recv` for None."""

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
    """Return a new handle, and the results of `function` at run time, shaped like `example`."""
    import jax
    from jax.experimental import io_callback
    from jax.experimental.buffer_callback import buffer_callback

    given, given_form = jax.tree.flatten(
        jax.tree.map(jax.numpy.asarray, arguments, is_leaf=_is_list)
    )
    leaves, form = jax.tree.flatten(example)
    shapes = [
        jax.ShapeDtypeStruct(leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype))
        for leaf in (handle, *leaves)
    ]

    def run(handle: Any, *arrays: Any) -> list[np.ndarray]:
        results = function(*given_form.unflatten(np.asarray(each).copy() for each in arrays))
        return [np.asarray(handle), *form.flatten_up_to(results)]

    def fill(context: Any, targets: list[Any], *arrays: Any) -> None:
        for target, result in zip(targets, run(*arrays), strict=True):
            np.asarray(target)[...] = result

    def narrowed(*arrays: Any) -> list[np.ndarray]:
        return [np.asarray(x, shape.dtype) for x, shape in zip(run(*arrays), shapes, strict=True)]

    # On the CPU we can write into JAX's own arrays, which saves a third of a step.
    if jax.default_backend() == "cpu":
        handle, *results = buffer_callback(fill, shapes, has_side_effect=True)(handle, *given)
    else:
        handle, *results = io_callback(narrowed, shapes, handle, *given)
    return handle, form.unflatten(results)


def _is_list(value: Any) -> bool:
    return isinstance(value, list)
