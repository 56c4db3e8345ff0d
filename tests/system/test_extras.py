"""A missing extra's error gives a command that works wherever envwire came from."""

import importlib.metadata
import shlex
import tomllib

import pytest
from helpers import ROOT
from packaging.requirements import Requirement

from envwire.system import extras

EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


@pytest.mark.parametrize("extra", sorted(EXTRAS.keys() - {"dev", "docs"}))
def test_the_remedy_installs_the_extras_packages_and_never_envwire(extra):
    expected = {*EXTRAS[extra]}
    for included in EXTRAS:
        if f"envwire[{included}]" in expected:
            expected = expected - {f"envwire[{included}]"} | {*EXTRAS[included]}

    pip, install, *packages = shlex.split(extras.remedy(extra).partition(": ")[2])

    assert (pip, install) == ("pip", "install")
    assert set(map(Requirement, packages)) == set(map(Requirement, expected))
    assert not any(package.startswith("envwire") for package in packages)


def test_without_metadata_the_remedy_points_to_the_checkout(monkeypatch):
    def not_installed(name):
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(importlib.metadata, "requires", not_installed)
    assert extras.remedy("ray").endswith("from envwire's checkout with: pip install '.[ray]'")
