"""Describes functions, classes, commands and messages in the form that surface_rules.py compares.

Annotations, help texts and the modules where things are defined are left out: they may change.
"""

import dataclasses
import enum
import inspect
import re
import typing

import typer
from surface_rules import ITSELF, REQUIRED, traits

import envwire
import envwire.testing
from envwire.protocol import errors

Parameter = inspect.Parameter


def describe_function(name, function, skip=0):
    """`skip` is the number of leading parameters that the caller does not pass, such as `self`."""
    parts = {ITSELF: "callable"}
    parameters = list(inspect.signature(function).parameters.values())[skip:]
    for position, each in enumerate(parameters):
        if each.kind is Parameter.VAR_POSITIONAL:
            parts["*args"] = f"from position {position}"
        elif each.kind is Parameter.VAR_KEYWORD:
            parts["**keywords"] = "taken"
        else:
            parts[f"#{position}" if each.kind is Parameter.POSITIONAL_ONLY else each.name] = traits(
                each.kind is not Parameter.KEYWORD_ONLY and f"position {position}",
                each.kind is not Parameter.POSITIONAL_ONLY and "by name",
                REQUIRED if each.default is Parameter.empty else f"default {each.default!r}",
            )
    return {name: parts}


def describe_class(name, kind, instance=None, constructor=True):
    """Describe a class, with the attributes of `instance`. Each method is a thing of its own."""
    bases = [f"is a {base}" for base in map(_public_name, kind.__mro__[1:]) if base]
    parts = {ITSELF: traits("class", *bases)}
    things = {name: parts}
    if issubclass(kind, enum.Enum):
        parts |= {key: f"value {member.value!r}" for key, member in kind.__members__.items()}
        return things
    if constructor and inspect.isfunction(kind.__init__):
        things |= describe_function(f"{name}()", kind.__init__, skip=1)

    for key in filter(_is_public, getattr(instance, "__dict__", ())):
        parts[key] = "attribute"
    for key, member in _own_members(kind).items():
        if isinstance(member, classmethod | staticmethod):
            parts[key] = "method; callable on the class"
            things |= describe_function(f"{name}.{key}", getattr(kind, key))
        elif inspect.isfunction(member):
            parts[key] = traits(
                "method", key in getattr(kind, "__abstractmethods__", ()) and REQUIRED
            )
            things |= describe_function(f"{name}.{key}", member, skip=1)
        else:
            is_constant = member is None or isinstance(member, int | float | str)
            parts[key] = traits("attribute", is_constant and f"value {member!r}")
    if dataclasses.is_dataclass(kind):
        parts |= {
            f.name: "attribute; field" for f in dataclasses.fields(kind) if _is_public(f.name)
        }
    return things


def describe_commands(app):
    things = {}
    for name, command in typer.main.get_command(app).commands.items():
        parts = things[f"envwire {name}"] = {ITSELF: "command"}
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        for each in command.params:
            # The settings of training default to None, and show their real defaults in the help.
            shown = each.show_default if isinstance(each.show_default, str) else None
            common = traits(
                (each.multiple or each.nargs == -1) and "repeatable",
                REQUIRED if each.required else f"default {shown or repr(each.default)}",
            )
            if each in arguments:
                parts[f"argument {arguments.index(each)}"] = traits(each.name, common)
                continue
            for flag in each.opts:
                parts[flag] = traits("switch" if each.is_flag else "takes a value", common)
            parts |= dict.fromkeys(each.secondary_opts, "switch")
    return things


def describe_record(kind, role, reply=None):
    """Describe a message, or a record within one. Fields travel by name, so order is free."""
    parts = {ITSELF: traits(role, reply and f"answered by {reply.__name__}")}
    hints = typing.get_type_hints(kind)
    for field in dataclasses.fields(kind):
        hint = hints[field.name]
        spelled = re.sub(r"\w+\.", "", hint.__name__ if isinstance(hint, type) else str(hint))
        if field.default_factory is not dataclasses.MISSING:
            presence = f"default {field.default_factory()!r}"
        elif field.default is not dataclasses.MISSING:
            presence = f"default {field.default!r}"
        else:  # A released peer refuses a message without it, so it cannot become optional either.
            presence = traits("always sent", REQUIRED)
        parts[field.name] = traits(spelled, presence)
    return {kind.__name__: parts}


def _is_public(key):
    protocols = ("__enter__", "__exit__", "__len__", "__iter__", "__getitem__", "__call__")
    return key in protocols or not key.startswith("_")


def _own_members(kind):
    """Leave out what other libraries' base classes bring, since it changes with their versions."""
    members = {}
    for base in reversed(kind.__mro__):
        if _package(base) in ("envwire", _package(kind)):
            members |= {key: member for key, member in vars(base).items() if _is_public(key)}
    return dict(sorted(members.items()))


def _package(kind):
    return kind.__module__.partition(".")[0]


def _public_name(base):
    name, package = base.__name__, _package(base)
    if package == "envwire":
        homes = (envwire, envwire.testing, errors)
        return name if any(getattr(home, name, None) is base for home in homes) else None
    if base is object or package in ("abc", "typing") or name.startswith("_"):
        return None
    return name if package == "builtins" else f"{package}.{name}"
