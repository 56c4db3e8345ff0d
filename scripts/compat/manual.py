"""Runs the Python examples of a released manual against today's code."""

import re
import subprocess
import sys

from compat import releases


def examples_of(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def pages_with_examples(commit, folder):
    """Extract the manual of `commit` into `folder`, and return the pages that have examples."""
    releases.extract(commit, folder, "README.md", "docs")
    return [page for page in sorted(folder.rglob("*.md")) if examples_of(page)]


def problems_of(page):
    """Run a page's examples in a new folder beside the page, and return what went wrong."""
    examples = examples_of(page)
    if page.stem == "clusters":
        # This example joins whatever Ray cluster it finds, so it must not be run here. The test of
        # Ray runs today's page on an isolated cluster, which covers an example that is unchanged.
        unchanged = examples == examples_of(releases.ROOT / "docs" / page.name)
        return [] if unchanged else ["The example has changed, so no test runs the released one."]
    (folder := page.with_suffix("")).mkdir()
    if page.stem == "testing":  # These examples are pytest modules.
        for number, example in enumerate(examples):
            (folder / f"test_{number}.py").write_text(example)
        arguments = ["-m", "pytest", "-q"]
    else:  # A later example on a page may use the names of an earlier one.
        arguments = ["-c", "\n".join(examples)]
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=releases.TIMEOUT_S,
    )
    return [done.stdout + done.stderr] if done.returncode else []
