"""Functions and control flow for generated code.

Python's own `if` and `for` run at compile time, and so decide which code is emitted. `when`,
`if_else`, `loop`, `repeat` and `switch` emit branches that are taken at run time. The `likely`
argument of a branch is a hint for code layout, and never changes a result.

Importing this module imports llvmlite.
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
    """Emit a C function that has the name of the code generator `body`, and returns an int64.

    `arguments` are its parameters' types: `int`, `c_void_p`, or a ctypes structure. A structure is
    passed by address, and reaches `body` as a `View`.
    """
    _define(module, body.__name__, body, arguments)


def subroutine(body: Body) -> Callable[..., Value]:
    """Decorate a code generator, so that it is emitted once as a function and then called.

    An undecorated generator is inlined wherever it is used. Positional arguments are passed at run
    time. Keyword arguments are compile-time constants: each set of them gets its own function.
    """

    @functools.wraps(body)
    def emit_call(*arguments: Int | View, **constants: object) -> Value:
        builder = current_builder.get()
        name = ".".join([body.__module__, body.__name__, *map(str, constants.values())])
        if (function := builder.module.globals.get(name)) is None:
            kinds = [_kind_of(argument) for argument in arguments]
            function = _define(builder.module, name, functools.partial(body, **constants), kinds)
            function.linkage = "internal"
            function.attributes.add("noinline")
        return Value(builder.call(function, [_as_argument(argument) for argument in arguments]))

    return emit_call


def call(address: Value, *arguments: Int | View) -> Value:
    """Emit a call through a pointer to a C function that takes and returns words or pointers."""
    builder, passed = current_builder.get(), [_as_argument(argument) for argument in arguments]
    kind = ir.FunctionType(WORD, [argument.type for argument in passed]).as_pointer()
    return Value(builder.call(builder.inttoptr(builder.ptrtoint(address.raw, WORD), kind), passed))


def call_libc(name: str, *arguments: Int) -> None:
    """Emit a call of a C library function that takes words or pointers. Its result is lost."""
    builder, passed = current_builder.get(), [raw(argument) for argument in arguments]
    kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in passed])
    builder.call(
        builder.module.globals.get(name) or ir.Function(builder.module, kind, name), passed
    )


def ret(value: Int = 0) -> None:
    """Return `value` from the generated function."""
    current_builder.get().ret(raw(value))


def new_label() -> Label:
    """Return a jump target. `place_label` later fixes its position in the code."""
    return current_builder.get().append_basic_block()


def place_label(target: Label) -> None:
    """Put the label at the current position. The code before it falls through to it."""
    jump(target)
    current_builder.get().position_at_end(target)


def jump(target: Label) -> None:
    """Jump to a label. Emits nothing directly after a `ret` or another jump."""
    if not (builder := current_builder.get()).block.is_terminated:
        builder.branch(target)


def jump_if(condition: Bool, target: Label, likely: bool | None = None) -> None:
    _branch(condition, target, otherwise := new_label(), likely)
    place_label(otherwise)


def jump_to_case(value: Int, targets: Mapping[int, Label], otherwise: Label) -> None:
    """Jump to `targets[value]`, or to `otherwise` if there is no such key."""
    table = current_builder.get().switch(raw(value), otherwise)
    for case, target in targets.items():
        table.add_case(case, target)


@contextlib.contextmanager
def when(condition: Bool, likely: bool | None = None) -> Iterator[None]:
    """Run the `with` block only if the condition holds at run time."""
    _branch(condition, then := new_label(), after := new_label(), likely)
    place_label(then)
    yield
    place_label(after)


@contextlib.contextmanager
def if_else(condition: Bool, likely: bool | None = None) -> Iterator[tuple[Any, Any]]:
    """Yield two context managers, for the true and the false branch. Enter each of them once.

    with if_else(x > 0) as (positive, other):
        with positive: ...
        with other: ...
    """
    _branch(condition, then := new_label(), otherwise := new_label(), likely)
    yield _arm(then, after := new_label()), _arm(otherwise, after)
    place_label(after)


@contextlib.contextmanager
def loop(start: Int, stop: Int, step: int = 1) -> Iterator[Value]:
    """Run the `with` block for each value of `range(start, stop, step)`. `step` is positive."""
    counter, body, after = Variables(at=start), new_label(), new_label()
    _branch(start < stop, body, after)
    place_label(body)
    yield counter.at
    counter.at += step
    _branch(counter.at < stop, body, after)
    place_label(after)


@contextlib.contextmanager
def repeat() -> Iterator[Label]:
    """Emit `while True`. Yields the label after the loop: jump to that label to break out."""
    place_label(top := new_label())
    yield (after := new_label())
    jump(top)
    place_label(after)


def switch(value: Int, cases: Iterable[int]) -> Iterator[int]:
    """Emit a `switch` statement, as in `for case in switch(value, (1, 2)): ...`.

    The body of the `for` is emitted once per case, and runs if `value == case`. Cases do not fall
    through, and any other value skips them all.
    """
    arms = {case: new_label() for case in cases}
    jump_to_case(value, arms, after := new_label())
    for case, arm in arms.items():
        with _arm(arm, after):
            yield case
    place_label(after)


@contextlib.contextmanager
def _arm(start: Label, after: Label) -> Iterator[None]:
    """Emit the `with` block at the label `start`, followed by a jump to `after`."""
    place_label(start)
    yield
    jump(after)


def _branch(condition: Bool, yes: Label, no: Label, likely: bool | None = None) -> None:
    branch = current_builder.get().cbranch(raw(condition, BIT), yes, no)
    if likely is not None:
        branch.set_weights([99, 1] if likely else [1, 99])


def _define(module: Any, name: str, body: Body, kinds: Sequence[Any]) -> Any:
    """Emit a function by calling `body` with symbolic arguments of the types `kinds`."""
    signature = ir.FunctionType(WORD, [WORD if kind is int else POINTER for kind in kinds])
    function = ir.Function(module, signature, name)
    function.attributes.add("nounwind")
    outer = current_builder.set(builder := ir.IRBuilder(function.append_basic_block()))
    try:
        place_label(new_label())  # The entry block is reserved for stack allocations.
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


def _as_argument(argument: Int | View) -> Any:
    return raw(argument.address if isinstance(argument, View) else argument)
