"""The examples in the public docstrings run, and print what they show."""

import doctest
import importlib
import inspect
import re
import textwrap

import pytest
from helpers import ROOT

from envwire import factory, multi_agent

REFERENCE = "".join(page.read_text() for page in sorted((ROOT / "docs").glob("api*.md")))
PUBLIC = re.findall(r"^::: ([\w.]+)\.(\w+)$", REFERENCE, re.MULTILINE)
# The envs of the examples that the tests' shared daemon serves.
SHARED = ("pong", "breakout", "mock", "CartPole-v1", "Taxi-v4")


@pytest.fixture(autouse=True)
def _on_the_shared_daemon(ipc, monkeypatch, tmp_path):
    """Spare each example the start of a private server."""
    start_core = factory.start_core

    def start(env, *args, address=None, **options):
        if address is None and env in SHARED:
            address = ipc
        return start_core(env, *args, address=address, **options)

    monkeypatch.setattr(factory, "start_core", start)
    monkeypatch.setattr(multi_agent, "start_core", start)
    monkeypatch.chdir(tmp_path)


def docstrings_of(thing):
    members = vars(thing).items() if inspect.isclass(thing) else ()
    public = [getattr(thing, name) for name, _ in members if not name.startswith("_")]
    return [each.__doc__ or "" for each in (thing, *public) if callable(each)]


@pytest.mark.parametrize("module", dict(PUBLIC))
def test_examples_run(module, own_registry):
    runner, examples = doctest.DocTestRunner(verbose=False), 0
    for name in (name for home, name in PUBLIC if home == module):
        for text in docstrings_of(getattr(importlib.import_module(module), name)):
            test = doctest.DocTestParser().get_doctest(text, {}, name, None, 0)
            assert runner.run(test).failed == 0
            blocks = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
            for block in blocks:
                exec(textwrap.dedent(block), {})
            examples += len(test.examples) + len(blocks)
    assert examples or module == "envwire.ray"  # Ray's example needs a cluster: see test_ray.py.
