"""Errors for missing optional dependencies ("extras"), with the command that installs them."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import re
import shlex

from envwire.protocol.errors import Error


class MissingExtraError(Error, ImportError):
    """An optional package is not installed."""


def require(extra: str, purpose: str, *modules: str) -> None:
    """Raise MissingExtraError unless all `modules` are installed. `purpose` says who needs them."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise MissingExtraError(
                f"{purpose} needs {module}, which is not installed. {remedy(extra)}"
            )


def remedy(extra: str) -> str:
    """Return a sentence that ends in the command that installs `extra`.

    Installing the extra by name would not work: envwire is not on a package index, and its checkout
    or wheel may be gone. So the command lists the extra's own packages, which works from any folder
    and does not reinstall envwire.
    """
    if packages := _packages(extra):
        return f"Install the extra '{extra}' with: pip install {shlex.join(packages)}"
    return f"Install the extra '{extra}' from envwire's checkout with: pip install '.[{extra}]'"


def _packages(extra: str) -> list[str]:
    """Return what `extra` requires, or nothing if the installation's metadata does not say."""
    try:
        lines = importlib.metadata.requires("envwire") or []
    except importlib.metadata.PackageNotFoundError:
        return []
    packages = []
    for line in lines:
        requirement, _, marker = (part.strip() for part in line.partition(";"))
        if marker.replace("'", '"') != f'extra == "{extra}"':
            continue
        if included := re.fullmatch(r"envwire\[(.*)\]", requirement):
            packages += [each for name in included[1].split(",") for each in _packages(name)]
        else:
            packages.append(requirement)
    return list(dict.fromkeys(packages))
