"""Pack what the GPU checks need, for a machine that has Python, torch and numpy but no network.

On that machine, `sh gpu-kit/run.sh --out FOLDER` unpacks the kit and runs scripts/gpu_checks.py.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from check_install import ROOT, build_wheel

MAX_BYTES = 56 << 20  # Leaves room for a checkout within 64 MiB.
PACKAGES = ["matplotlib", "tensorboard", "pytest", "pytest-timeout", "hypothesis"]
GLIBC_VERSIONS = ("2014", *(f"_2_{minor}" for minor in (17, 24, 26, 27, 28, 31, 34)))
# Left out of the kit. The machine has numpy. The rest is for TensorBoard's web pages, or for fonts
# and image formats that the checks do not use.
UNUSED = ["numpy*", "grpc*", "tensorboard_data_server*", "tensorboard/webfiles.zip", "bin"]
UNUSED += ["fontTools/**/*.c", "fontTools/**/*.so", "matplotlib/tests", "llvmlite/tests"]
UNUSED += ["matplotlib/mpl-data/sample_data", "matplotlib/mpl-data/fonts/ttf/DejaVuSerif*"]
UNUSED += ["PIL/_avif*", "pillow.libs/libavif*", "setuptools*", "_distutils_hack", "*.pth"]
TO_STRIP = ["llvmlite/binding/*.so", "kiwisolver/*.so"]
CHECKS = ["scripts/gpu_checks.py", "tests/conftest.py", "tests/trainer/test_gpu.py"]
CHECKS += ["tests/support/helpers.py", "tests/support/tape.py", "pyproject.toml"]
CHECKS += ["tests/support/threaded_collector.py"]
RUN = """#!/bin/sh
set -eu
unpacked=$(mktemp -d)
trap 'rm -rf "$unpacked"' EXIT
python3 -m tarfile --filter data --extract "$(dirname "$0")/kit.tar.xz" "$unpacked"
PYTHONPATH="$unpacked/site" PYTHONUNBUFFERED=1 python3 "$unpacked/scripts/gpu_checks.py" "$@"
"""


def gather(folder, python):
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile"]
        command += ["--only-binary=:all:", "--python-version", python, "--target", folder / "site"]
        command += [f"--platform=manylinux{version}_x86_64" for version in GLIBC_VERSIONS]
        subprocess.run([*command, build_wheel(Path(scratch)), *PACKAGES], check=True)
    for path in [path for pattern in UNUSED for path in (folder / "site").glob(pattern)]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    libraries = [path for pattern in TO_STRIP for path in (folder / "site").glob(pattern)]
    subprocess.run(["strip", *libraries], check=True)
    for name in CHECKS:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default="3.12", help="The version on that machine.")
    parser.add_argument("--out", type=Path, default=ROOT / "gpu-kit")
    flags = parser.parse_args()
    flags.out.mkdir(parents=True, exist_ok=True)
    archive = flags.out.absolute() / "kit.tar.xz"
    with tempfile.TemporaryDirectory() as name:
        gather(Path(name), flags.python)
        # Wheels compress too little: llvmlite's wheel alone would take nearly all of MAX_BYTES.
        pack = ["tar", "--use-compress-program", "xz --x86 --lzma2=preset=9"]
        subprocess.run([*pack, "-cf", archive, "-C", name, "."], check=True)
    (flags.out / "run.sh").write_text(RUN)
    size = archive.stat().st_size
    print(f"{flags.out} takes {size / 2**20:.1f} MiB.")
    if size > MAX_BYTES:
        sys.exit(f"That is over {MAX_BYTES >> 20} MiB. Add to UNUSED.")


if __name__ == "__main__":
    main()
