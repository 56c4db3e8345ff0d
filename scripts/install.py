"""`pip install` through uv, which unpacks the 3 GB of the dev extra several times faster.

Run it with the Python to install into. uv does not read pip's settings, so this passes them on:
a mirror or a folder of wheels must hold for both.
"""

import ast
import functools
import os
import subprocess
import sys
from pathlib import Path

UV = Path(sys.executable).with_name("uv")


@functools.cache
def pip_settings():
    """Return those in force for `pip install`: the environment's, else a file's."""
    listed = subprocess.check_output([sys.executable, "-m", "pip", "config", "list"], text=True)
    found = dict(line.split("=", 1) for line in listed.splitlines())
    return {
        key.removeprefix(section): ast.literal_eval(value)
        for section in ("global.", "install.", ":env:.")
        for key, value in found.items()
        if key.startswith(section)
    }


def uv(*arguments):
    if not UV.exists():
        subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", "uv>=0.8"], check=True)
    settings = pip_settings()
    variables = {"UV_INDEX_STRATEGY": "unsafe-best-match"}  # pip's rule for several indexes.
    for name, variable, separator in [
        ("index-url", "UV_INDEX_URL", " "),
        ("extra-index-url", "UV_EXTRA_INDEX_URL", " "),
        ("find-links", "UV_FIND_LINKS", ","),
    ]:
        if name in settings:
            variables[variable] = separator.join(settings[name].split())
    if "cert" in settings:
        variables["SSL_CERT_FILE"] = settings["cert"]
    subprocess.run([UV, "--quiet", *arguments], env=variables | dict(os.environ), check=True)


if __name__ == "__main__":
    uv("pip", "install", "--python", sys.executable, *sys.argv[1:])
