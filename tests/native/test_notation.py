"""Compile small programs in the notation, and compare them with the same logic in Python."""

import ctypes
import itertools

import pytest

from envwire.native import jit
from envwire.native.codegen import (
    export,
    if_else,
    jump_if,
    loop,
    new_label,
    place_label,
    repeat,
    ret,
    subroutine,
    switch,
    when,
)
from envwire.native.memory import Variables, stack_array
from envwire.native.values import as_int, in_range, maximum, minimum, select, sign_extend

PROGRAMS = {}


def same_as(reference):
    return lambda program: PROGRAMS.update({program: reference})


@same_as(lambda a, b: (10 if a > b else 1) + (100 if a == 0 else 0))
def conditional_blocks(a, b):
    local = Variables(result=1)
    with when(a > b, likely=False):
        local.result = 10
    with when(a == 0, likely=True):
        local.result += 100
    return local.result


@same_as(lambda a, b: 7 if a < 0 else 8 if b < 0 else 9)
def nested_branches_with_a_return(a, b):
    local = Variables(result=0)
    with if_else(a < 0) as (negative, other):
        with negative:
            ret(7)
        with other, if_else(b < 0) as (inner_negative, inner_other):
            with inner_negative:
                local.result = 8
            with inner_other:
                local.result = 9
    return local.result


@same_as(lambda a, b: sum(1000 + i * j for i in range(a, b) for j in range(i, 4, 3)))
def nested_loops_that_may_be_empty(a, b):
    local = Variables(total=0)
    with loop(a, b) as i, loop(i, 4, 3) as j:
        local.total += 1000 + i * j
    return local.total


@same_as(lambda a, b: next((i for i in range(a, 5) if i * i == b), -99))
def return_from_a_loop(a, b):
    with loop(a, 5) as i, when(i * i == b):
        ret(i)
    return -99


@same_as(lambda a, b: next(n for n in itertools.count(a + 2, 2) if n > b))
def repeat_runs_at_least_once(a, b):
    local = Variables(n=a)
    with repeat() as done:
        local.n += 2
        jump_if(local.n > b, done)
    return local.n


@same_as(lambda a, b: 50 if a == 4 else b + {-1: -10, 0: 0, 1: 10}.get(a, 0) + (a in (-1, 0, 1)))
def switch_without_fall_through(a, b):
    local = Variables(result=b)
    for case in switch(a, (-1, 0, 1, 4)):
        if case == 4:
            ret(50)
        else:
            local.result += 10 * case + 1
    return local.result


@same_as(lambda a, b: 1 if a == b else 2)
def forward_jump(a, b):
    local, skip = Variables(result=1), new_label()
    jump_if(a == b, skip)
    local.result = 2
    place_label(skip)
    return local.result


@subroutine
def scaled(number, *, factor):
    with when(number < 0):
        ret(0)  # Leaves the subroutine, not its caller.
    return number * factor


@same_as(lambda a, b: 1 + 12 * max(a, 0) + 10 * max(b, 0))
def subroutine_calls(a, b):
    return 1 + scaled(a, factor=2) + scaled(b, factor=10) + scaled(a, factor=10)


@same_as(lambda a, b: 1000 * min(a, b) + 100 * max(a, b) + (5 if -1 <= a < 4 else 0) + (a < b))
def branchless_choices(a, b):
    chosen = select(in_range(a, -1, 4), 5, 0)
    return 1000 * minimum(a, b) + 100 * maximum(a, b) + chosen + as_int(a < b)


@same_as(lambda a, b: 1000 * (a % 256) + b + (a + 4) % 8 - 4)
def narrow_integers(a, b):
    unsigned, signed = stack_array(ctypes.c_uint8, 1), stack_array(ctypes.c_int8, 1)
    unsigned[0], signed[0] = a, b
    return 1000 * unsigned[0] + signed[0] + sign_extend(a, 3)


def compile_program(program):
    code = jit.compile_module(lambda module: export(module, program, int, int))
    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)(jit.link(code)(program.__name__))


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_generated_code_agrees_with_python(program):
    compiled = compile_program(program)
    for a, b in itertools.product(range(-3, 7), repeat=2):
        assert compiled(a, b) == PROGRAMS[program](a, b), (a, b)


def test_pythons_if_on_a_run_time_value_is_refused():
    def program(a, b):
        return a if a < b else b

    with pytest.raises(TypeError, match="Use `when` or `select`"):
        compile_program(program)
