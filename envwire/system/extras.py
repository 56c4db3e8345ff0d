"""Names a missing extra, and how to install it."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import re
import shlex

from envwire.protocol.errors import Error


class MissingExtraError(Error, ImportError):
    """An optional package is not installed."""


def require(extra: str, purpose: str, *modules: str) -> None:
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise MissingExtraError(
                f"{purpose} needs {module}, which is not installed. {remedy(extra)}"
            )


def remedy(extra: str) -> str:
    """Return a sentence that ends in the command that installs `extra`.

    envwire is on no index, and the checkout or wheel that it came from may be gone. So the command
    names the extra's own packages, which works in any folder and leaves envwire as it is.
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
