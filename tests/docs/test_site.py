"""The site builds without a warning, and holds every page, public name and command."""

import html
import importlib
import inspect
import pkgutil
import re
import subprocess
import sys

import griffe
import pytest
from helpers import ROOT
from site_docstrings import undocumented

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
        if getattr(thing, "__name__", None) != name:  # A table, or another name for a function.
            continue
        if thing.__doc__ and not thing.__doc__.startswith(f"{name}("):  # A dataclass makes one up.
            assert thing.__doc__.splitlines()[0].replace("`", "") in entries[path]
        if inspect.isclass(thing):
            members = {f"{path}.{member}" for member in vars(thing) if not member.startswith("_")}
            assert members <= entries.keys()
        else:
            assert all(each in entries[path] for each in inspect.signature(thing).parameters)


def test_a_fields_description_is_under_its_name(site):
    after = (site / "api.html").read_text().partition('id="envwire.Game.returns"')[2]
    assert "unclipped return" in after.partition('id="envwire.Game.length"')[0]


def test_an_argument_or_field_that_is_left_out_of_a_docstring_is_found():
    source = '''
        from dataclasses import dataclass

        @dataclass
        class Thing:
            """A thing.

            Attributes:
                size: Documented.
            """
            size: int
            weight: int

            def move(self, here, there, **options):
                """Move it.

                Args:
                    here: Documented.
                    **options: Documented.
                """
    '''
    with griffe.temporary_visited_package("toy", {"__init__.py": source}) as toy:
        assert set(undocumented(toy["Thing"])) == {"toy.Thing.weight", "toy.Thing.move(there)"}


def test_each_command_is_in_the_reference(site):
    text = text_of((site / "commands.html").read_text())
    assert all(f"$ envwire {name} " in text for name in _COMMANDS)
    assert "--slice-seconds" in text


def test_a_link_to_a_source_file_shows_that_file(site):
    assert 'href="source/examples/planner.py.html"' in (site / "snapshots.html").read_text()
    source = " ".join((ROOT / "examples/planner.py").read_text().split())
    assert source in text_of((site / "source/examples/planner.py.html").read_text())
