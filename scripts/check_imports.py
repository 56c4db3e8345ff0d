"""Check which parts may import which. docs/architecture.md gives the rules."""

import ast
import sys
from pathlib import Path

MAY_IMPORT = {
    "protocol": set(),
    "workers": {"protocol"},
    "server": {"protocol", "workers"},
    "client": {"protocol"},
    "trainer": {"protocol", "client"},
}
# Importing any of these loads torch. `compat` stands in for the makers of the same libraries.
TORCH = ("torch", "tensordict", "torchrl", "stable_baselines3")
TORCH_ADAPTERS = {
    f"{folder}/{library}.py"
    for folder in ("client/adapters", "api/compat")
    for library in ("sb3", "torchrl")
}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            yield from ((node.lineno, f"{module}.{alias.name}") for alias in node.names)


def is_allowed(path, name):
    folder = path.parts[0]
    top, part, *_ = [*name.split("."), ""]
    if top == "envwire":
        return folder == "api" or part in MAY_IMPORT[folder] | {folder}
    if top in TORCH:
        return folder == "trainer" or path.as_posix() in TORCH_ADAPTERS
    if folder == "protocol" and top in ("socket", "zmq"):
        return part in ("utils", "curve_public")  # The encoding and arithmetic of keys: no socket.
    return top != ""  # A relative import would get past these rules.


def breaches(root):
    return [
        f"{path.relative_to(root)}:{line}: {folder} may not import {name}"
        for folder in (*MAY_IMPORT, "api")
        for path in sorted((root / folder).rglob("*.py"))
        for line, name in imported(path)
        if not is_allowed(path.relative_to(root), name)
    ]


if __name__ == "__main__":
    sys.exit("\n".join(breaches(Path(__file__).resolve().parents[1])) or None)
