"""Each command answers a mistake in its arguments, whatever the version of typer."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("words", "told"),
    [
        (["keygen"], "Missing argument"),
        (["demo", "--nothing"], "No such option"),
        (["--help"], "eval"),
    ],
)
def test_a_mistake_or_a_question_gets_no_traceback(words, told):
    done = subprocess.run([sys.executable, "-m", "envwire", *words], capture_output=True, text=True)
    assert told in done.stdout + done.stderr
    assert "Traceback" not in done.stderr
