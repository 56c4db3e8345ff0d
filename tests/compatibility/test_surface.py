"""Today's names, signatures, commands and messages against those of the release."""

import abc
import dataclasses
import enum
import json
from typing import Annotated

import pytest
import surface
import typer
from surface_describers import describe_class, describe_commands, describe_function, describe_record
from surface_rules import breaks

# Changed defaults that no program can tell by its results. test_gpu.py shows that for this one.
HARMLESS = {
    "envwire train: --graphs was [switch; default False] and is now [switch; default True]."
}


@pytest.mark.parametrize("section", surface.SECTIONS)
def test_what_was_released_is_still_there(section, ipc):
    released = json.loads((surface.STORED / f"{section}.json").read_text())
    found = [x for x in breaks(released, surface.SECTIONS[section](ipc)) if x not in HARMLESS]
    if found:
        advice = "These changes break users of the release. Keep the old form beside the new:"
        pytest.fail("\n  ".join([advice, *found]), pytrace=False)


# The rest shows that the comparison notices each kind of break, and lets additions pass.


def assert_verdict(released, today, complaint):
    found = breaks(released, today)
    assert any(complaint in each for each in found) if complaint else not found, found


@pytest.mark.parametrize(
    ("today", "complaint"),
    [
        (lambda a, b=1, *, c=2, **options: 0, None),
        (lambda a, b=1, new=0, *, c=2, **options: 0, None),
        (lambda a, b=1, *, new=0, c=2, **keywords: 0, None),
        (lambda a=0, b=1, c=2, **options: 0, None),
        (lambda a, *, c=2, **options: 0, "f: b is gone"),
        (lambda a, renamed=1, *, c=2, **options: 0, "f: b is gone"),
        (lambda a, b=1, *, c=2: 0, "f: **keywords is gone"),
        (lambda a, new=0, b=1, *, c=2, **options: 0, "is now [position 2; by name; default 1]"),
        (lambda a, *, b=1, c=2, **options: 0, "is now [by name; default 1]"),
        (lambda a, /, b=1, *, c=2, **options: 0, "f: a is gone"),
        (lambda a, b=True, *, c=2, **options: 0, "is now [position 1; by name; default True]"),
        (lambda a, b=1, *, c, **options: 0, "f: c was [by name; default 2] and is now"),
        (lambda a, b=1, *, c=2, new, **options: 0, "f: new is new and required"),
    ],
)
def test_changes_to_a_function(today, complaint):
    released = describe_function("f", lambda a, b=1, *, c=2, **options: 0)
    assert_verdict(released, describe_function("f", today), complaint)


def test_a_name_may_come_but_not_go():
    one, other = describe_function("f", lambda a: 0), describe_function("g", lambda a: 0)
    assert breaks(one, one | other) == []
    assert breaks(one, other) == ["f is gone."]


def a_class(base=dict, attribute="size", **changes):
    members = {"step": lambda self, actions: 0, "config": property(lambda self: 0)} | changes
    kind = abc.ABCMeta("C", (base,), {key: each for key, each in members.items() if each})
    instance = type("Instance", (), {})()
    setattr(instance, attribute, 0)
    return describe_class("C", kind, instance)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"new": lambda self, needed: 0}, None),
        ({"attribute": "_size", "size": property(lambda self: 0)}, None),
        ({"step": None}, "C.step is gone"),
        ({"step": lambda self, actions, more: 0}, "C.step: more is new and required"),
        ({"config": lambda self: 0}, "C: config was [attribute] and is now [method]"),
        ({"attribute": "length"}, "C: size is gone"),
        ({"base": list}, "C was [class; is a dict] and is now [class; is a list]"),
        ({"new": abc.abstractmethod(lambda self: 0)}, "C: new is new and required"),
    ],
)
def test_changes_to_a_class(changes, complaint):
    assert_verdict(a_class(), a_class(**changes), complaint)


@pytest.mark.parametrize(
    ("today", "complaint"),
    [("A B NEW", None), ("A", "E: B is gone"), ("B A", "E: A was [value 1] and is now [value 2]")],
)
def test_changes_to_an_enum(today, complaint):
    released, today = (describe_class("E", enum.IntEnum("E", each)) for each in ("A B", today))
    assert_verdict(released, today, complaint)


ID, SEED = ("id", int), ("seed", int, 0)


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ([ID, SEED, ("new", int, 0)], None),
        ([ID], "D: seed is gone"),
        ([("id", int, 0), SEED], None),
        ([SEED, ("id", int, 0)], "D(): id was [position 0"),
        ([ID, ("seed", int, 1)], "default 1]"),
    ],
)
def test_changes_to_a_dataclass(fields, complaint):
    released, today = (
        describe_class("D", dataclasses.make_dataclass("D", each)) for each in ([ID, SEED], fields)
    )
    assert_verdict(released, today, complaint)


def a_message(fields=(ID, SEED), name="Ask", reply=dict):
    return describe_record(dataclasses.make_dataclass(name, fields, kw_only=True), "message", reply)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"fields": [("new", int, 0), SEED, ID]}, None),
        ({"name": "Request"}, "Ask is gone"),
        ({"fields": [ID]}, "Ask: seed is gone"),
        ({"fields": [ID, SEED, ("new", int)]}, "Ask: new is new and required"),
        ({"fields": [ID, ("seed", int, 1)]}, "is now [int; default 1]"),
        ({"fields": [ID, ("seed", list[int], 0)]}, "is now [list[int]; default 0]"),
        ({"fields": [("id", int, 0), SEED]}, "Ask: id was [int; always sent; required]"),
        ({"reply": list}, "is now [message; answered by list]"),
    ],
)
def test_changes_to_a_message(changes, complaint):
    assert_verdict(a_message(), a_message(**changes), complaint)


def released_command(game: str, port: int = 1): ...
def with_an_optional_flag(game: str, new: int = 0, port: int = 1): ...
def with_a_required_flag(game: str, new: Annotated[int, typer.Option()], port: int = 1): ...
def with_a_renamed_flag(game: str, port: Annotated[int, typer.Option("--bind")] = 1): ...
def with_another_default(game: str, port: int = 2): ...
def with_an_earlier_argument(new: str, game: str, port: int = 1): ...


def a_command(function):
    app = typer.Typer(add_completion=False)
    app.callback()(lambda: None)
    app.command("run")(function)
    return describe_commands(app)


@pytest.mark.parametrize(
    ("today", "complaint"),
    [
        (with_an_optional_flag, None),
        (with_a_required_flag, "envwire run: --new is new and required"),
        (with_a_renamed_flag, "envwire run: --port is gone"),
        (with_another_default, "is now [takes a value; default 2]"),
        (with_an_earlier_argument, "argument 0 was [game; required] and is now [new; required]"),
    ],
)
def test_changes_to_a_command(today, complaint):
    assert_verdict(a_command(released_command), a_command(today), complaint)
