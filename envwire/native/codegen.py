"""Functions and control flow of generated code, in Python's own notation.

Python's `if` and `for` run while the code is written. `when`, `if_else`, `loop` and `switch` run in
the code. Importing this module imports llvmlite.
"""

# mypy: disable-error-code="import-untyped"

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from llvmlite import ir

from envwire.native.memory import Variables, View
from envwire.native.values import BIT, POINTER, WORD, Bool, Int, Value, current_builder, raw

Label = Any
Body = Callable[..., "Int | None"]


def export(module: Any, body: Body, *arguments: Any) -> None:
    """Write a C function with the name of `body`, which returns a word.

    Each argument is `int`, `c_void_p`, or a ctypes structure that is passed by its address.
    """
    _define(module, body.__name__, body, arguments)


def subroutine(body: Body) -> Callable[..., Value]:
    """Make calls of `body` into calls in the code. Without this, each use is written out.

    It is written once for each choice of its keyword arguments, which the code does not pass.
    """

    @functools.wraps(body)
    def write_call(*arguments: Int | View, **fixed: object) -> Value:
        builder = current_builder.get()
        name = ".".join([body.__module__, body.__name__, *map(str, fixed.values())])
        if (function := builder.module.globals.get(name)) is None:
            kinds = [_kind_of(argument) for argument in arguments]
            function = _define(builder.module, name, functools.partial(body, **fixed), kinds)
            function.linkage = "internal"
            function.attributes.add("noinline")
        return Value(builder.call(function, [_passed(argument) for argument in arguments]))

    return write_call


def call(address: Value, *arguments: Int | View) -> Value:
    """Call what another module has exported."""
    builder, passed = current_builder.get(), [_passed(argument) for argument in arguments]
    kind = ir.FunctionType(WORD, [argument.type for argument in passed]).as_pointer()
    return Value(builder.call(builder.inttoptr(builder.ptrtoint(address.raw, WORD), kind), passed))


def ret(value: Int = 0) -> None:
    """Return from the function."""
    current_builder.get().ret(raw(value))


def new_label() -> Label:
    return current_builder.get().append_basic_block()


def place_label(target: Label) -> None:
    """Go on writing at a label. The code before falls through to it."""
    jump(target)
    current_builder.get().position_at_end(target)


def jump(target: Label) -> None:
    if not (builder := current_builder.get()).block.is_terminated:
        builder.branch(target)


def jump_if(truth: Bool, target: Label, likely: bool | None = None) -> None:
    _branch(truth, target, onward := new_label(), likely)
    place_label(onward)


def jump_to_case(value: Int, targets: Mapping[int, Label], otherwise: Label) -> None:
    table = current_builder.get().switch(raw(value), otherwise)
    for case, target in targets.items():
        table.add_case(case, target)


@contextlib.contextmanager
def when(truth: Bool, likely: bool | None = None) -> Iterator[None]:
    _branch(truth, then := new_label(), after := new_label(), likely)
    place_label(then)
    yield
    place_label(after)


@contextlib.contextmanager
def if_else(truth: Bool, likely: bool | None = None) -> Iterator[tuple[Any, Any]]:
    """Yield two contexts: for where it holds, and for where it does not."""
    _branch(truth, then := new_label(), otherwise := new_label(), likely)
    yield _arm(then, after := new_label()), _arm(otherwise, after)
    place_label(after)


@contextlib.contextmanager
def loop(start: Int, stop: Int, step: int = 1) -> Iterator[Value]:
    """Count like `range`."""
    counter, body, after = Variables(at=start), new_label(), new_label()
    _branch(start < stop, body, after)
    place_label(body)
    yield counter.at
    counter.at += step
    _branch(counter.at < stop, body, after)
    place_label(after)


@contextlib.contextmanager
def repeat() -> Iterator[Label]:
    """Run the body again and again, until it jumps to the label that this yields."""
    place_label(top := new_label())
    yield (after := new_label())
    jump(top)
    place_label(after)


def switch(value: Int, cases: Iterable[int]) -> Iterator[int]:
    """Yield each case: what is written meanwhile runs if `value` equals it."""
    arms = {case: new_label() for case in cases}
    jump_to_case(value, arms, after := new_label())
    for case, arm in arms.items():
        with _arm(arm, after):
            yield case
    place_label(after)


@contextlib.contextmanager
def _arm(start: Label, after: Label) -> Iterator[None]:
    place_label(start)
    yield
    jump(after)


def _branch(truth: Bool, yes: Label, no: Label, likely: bool | None = None) -> None:
    branch = current_builder.get().cbranch(raw(truth, BIT), yes, no)
    if likely is not None:
        branch.set_weights([99, 1] if likely else [1, 99])


def _define(module: Any, name: str, body: Body, kinds: Sequence[Any]) -> Any:
    signature = ir.FunctionType(WORD, [WORD if kind is int else POINTER for kind in kinds])
    function = ir.Function(module, signature, name)
    function.attributes.add("nounwind")
    outer = current_builder.set(builder := ir.IRBuilder(function.append_basic_block()))
    try:
        place_label(new_label())  # The first block is for variables.
        arguments = [
            Value(argument) if kind in (int, ctypes.c_void_p) else View(Value(argument), kind)
            for argument, kind in zip(function.args, kinds, strict=True)
        ]
        result = body(*arguments)
        if not builder.block.is_terminated:
            ret(0 if result is None else result)
    finally:
        current_builder.reset(outer)
    return function


def _kind_of(argument: Int | View) -> Any:
    if isinstance(argument, View):
        return argument.kind
    return int if raw(argument).type == WORD else ctypes.c_void_p


def _passed(argument: Int | View) -> Any:
    return raw(argument.address if isinstance(argument, View) else argument)
