"""The site builds without a warning, and holds every page, public name and command."""

import html
import importlib
import inspect
import pkgutil
import re
import subprocess
import sys

import pytest
from helpers import ROOT

import envwire.compat
from envwire.cli.app import _COMMANDS

COMPAT_HELPERS = {"adapters", "pools"}
PUBLIC_MODULES = ["envwire", "envwire.ray", "envwire.testing"] + [
    f"envwire.compat.{module.name}"
    for module in pkgutil.iter_modules(envwire.compat.__path__)
    if module.name not in COMPAT_HELPERS
]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", folder]
    subprocess.run(command, cwd=ROOT, check=True)
    return folder


def text_of(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", markup)).split())


def test_each_page_is_in_the_navigation(site):
    links = re.findall(r'href="([^"#]+)" class="md-nav__link', (site / "index.html").read_text())
    pages = {"index.html", *(f"{page.stem}.html" for page in (ROOT / "docs").glob("*.md"))}
    assert set(links) == pages


@pytest.mark.parametrize("module_name", PUBLIC_MODULES)
def test_each_public_name_is_in_the_reference_with_its_signature_and_docstring(site, module_name):
    reference = "".join(page.read_text() for page in site.glob("api*.html"))
    _, *parts = re.split(r'<h\d id="(envwire\.[\w.]+)"', reference)
    entries = dict(zip(parts[::2], map(text_of, parts[1::2]), strict=True))
    module = importlib.import_module(module_name)
    for name in module.__all__:
        path, thing = f"{module_name}.{name}", getattr(module, name)
        assert path in entries
        if not callable(thing):  # A table.
            continue
        if thing.__doc__ and not thing.__doc__.startswith(f"{name}("):  # A dataclass makes one up.
            assert thing.__doc__.splitlines()[0].replace("`", "") in entries[path]
        if inspect.isclass(thing):
            members = {f"{path}.{member}" for member in vars(thing) if not member.startswith("_")}
            assert members <= entries.keys()
        elif thing.__name__ == name:  # An alias only names the function that it stands for.
            assert all(each in entries[path] for each in inspect.signature(thing).parameters)


def test_a_fields_comment_is_its_documentation(site):
    assert "Unclipped." in (site / "api.html").read_text().partition('id="envwire.Game.returns"')[2]


def test_each_command_is_in_the_reference(site):
    text = text_of((site / "commands.html").read_text())
    assert all(f"$ envwire {name} " in text for name in _COMMANDS)
    assert "--slice-seconds" in text


def test_a_link_to_a_source_file_shows_that_file(site):
    assert 'href="source/examples/planner.py.html"' in (site / "snapshots.html").read_text()
    source = " ".join((ROOT / "examples/planner.py").read_text().split())
    assert source in text_of((site / "source/examples/planner.py.html").read_text())
