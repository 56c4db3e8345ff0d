"""Check which folders may import which. docs/architecture.md explains the layers."""

import ast
import functools
import sys
from pathlib import Path

# A folder may import itself, what it lists, and all that those may import. A package's name
# stands for the files directly in it.
MAY_IMPORT = {
    "protocol": [],
    "system": ["protocol"],  # For the errors.
    "native": ["system"],
    "steppath": ["native"],
    "atari/games": ["protocol"],
    "atari/pixels": ["native"],
    "atari/console": ["atari/games", "atari/pixels"],
    "atari/ale": ["atari/console"],
    "atari": ["atari/ale"],
    "workers/backends": ["atari"],
    "workers": ["workers/backends", "steppath"],
    "server": ["workers"],
    "client/state": ["steppath"],
    "client/transport": ["steppath"],
    "client/recovery": ["client/transport", "client/state"],
    "client/preprocessing": ["client/state", "atari/pixels"],
    "client/stepping": ["client/preprocessing", "client/recovery"],
    "client/multi_agent": ["client/stepping"],
    "client/planning": ["client/stepping"],
    "client": ["client/multi_agent", "client/planning", "atari/games"],
    "trainer/batches": ["client"],
    "trainer/evaluation": ["trainer/batches"],
    "trainer/runs": ["trainer/evaluation"],
    "trainer/networks": ["trainer/runs"],
    "trainer/ppo": ["trainer/networks"],
    "trainer/selfplay": ["trainer/ppo"],
    "trainer": ["trainer/selfplay"],
    "api": ["server", "trainer"],
    "api/compat": ["api"],
    "api/testing": ["api"],
    "api/thrust": ["api"],
    "api/bench/harness": ["api"],
    "api/bench/cases": ["api/bench/harness", "api/testing"],
    "api/bench": ["api/bench/cases"],
    "api/cli": ["api/bench"],
}
# These only group files, and are one layer with the folder above them.
PART_OF_PARENT = {"workers/backends/gym", "workers/backends/seats", "api/compat/adapters"}
PART_OF_PARENT |= {"system/memory", "trainer/runs/hardware"}
PART_OF_PARENT |= {f"atari/console/{part}" for part in ("chips", "states", "translator")}
PART_OF_PARENT |= {"workers/backends/gym/state", "system/processes"}
# Users reach these by a path that puts them below what they offer.
FACES = {
    "api/__init__.py": "api/compat",
    "api/__main__.py": "api/cli",
    "api/multi_agent.py": "api/compat",
    "api/pytest_plugin.py": "api/testing",
}
PACKAGES = [folder for folder in MAY_IMPORT if "/" not in folder]
NOT_SOURCE = {
    "tests",
    "scripts",
    "examples",
    "docs",
    "build",
    "dist",
    "runs",
    "gpu-kit",
    "gpu-report",
}
MAX_MODULES = 13

TORCH = ("torch", "tensordict", "torchrl", "stable_baselines3")  # Each of these loads torch.
MAY_LOAD_TORCH = (
    *(f"trainer/{folder}/" for folder in ("runs", "networks", "ppo", "selfplay")),
    "trainer/batches/tensors.py",  # Imported only when a consumer asks for tensors.
    *(f"api/compat/{at}{name}.py" for at in ("", "adapters/") for name in ("sb3", "torchrl")),
    "api/compat/torch.py",
)


@functools.cache
def reach(layer):
    return {layer}.union(*map(reach, MAY_IMPORT[layer]))


def layer_of(folder):
    return layer_of(folder.rpartition("/")[0]) if folder in PART_OF_PARENT else folder


def home(name):
    """Return the layer of a dotted name that begins with envwire."""
    parts = name.split(".")[1:]
    if not parts or parts[0] not in PACKAGES:
        parts.insert(0, "api")
    while layer_of("/".join(parts)) not in MAY_IMPORT:
        parts.pop()
    return layer_of("/".join(parts))


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            yield from ((node.lineno, f"{module}.{alias.name}") for alias in node.names)


def is_allowed(path, layer, name):
    top, part, *_ = [*name.split("."), ""]
    if top == "envwire":
        return home(name) in reach(FACES.get(path, layer))
    if top in TORCH:
        return path.startswith(MAY_LOAD_TORCH)
    if layer.startswith("protocol") and top in ("socket", "zmq"):
        return part in ("utils", "curve_public")  # The encoding and arithmetic of keys: no socket.
    return top != ""  # A relative import would get past these rules.


def short_path(path, root):
    top, *rest = path.relative_to(root).parts
    if top == "envwire":
        return "/".join(rest if rest and rest[0] in PACKAGES else ["api", *rest])
    return "/".join([top, *rest])


def modules_by_folder(root):
    found = {}
    for top in sorted(root.iterdir()):
        if top.is_dir() and top.name not in NOT_SOURCE and not top.name.startswith("."):
            for path in sorted(top.rglob("*.py")) if not (top / "pyvenv.cfg").exists() else ():
                found.setdefault(short_path(path.parent, root), []).append(path)
    return found


def breaches(root):
    found = []
    for folder, paths in modules_by_folder(root).items():
        if (layer := layer_of(folder)) not in MAY_IMPORT:
            found.append(f"{folder}: an unknown folder. Give it a place in MAY_IMPORT.")
            continue
        if sum(not path.name.startswith("__") for path in paths) > MAX_MODULES:
            found.append(f"{folder}: more than {MAX_MODULES} modules. Split it by subject.")
        for path in paths:
            short = short_path(path, root)
            found += [
                f"{short}:{line}: {layer} may not import {name}"
                for line, name in imported(path)
                if not is_allowed(short, layer, name)
            ]
    return found


if __name__ == "__main__":
    sys.exit("\n".join(breaches(Path(__file__).resolve().parents[1])) or None)
