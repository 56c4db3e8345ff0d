"""The examples for other libraries, each with the real one."""

import re
import subprocess
import sys

import pytest
from helpers import ROOT

EXAMPLES = ROOT / "examples"


def output_of(path, *flags):
    done = subprocess.run([sys.executable, path, *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("name", ["ppo_torch.py", "ppo_jax.py"])
def test_a_script_for_envpool_learns_the_same_with_only_its_import_changed(name, tmp_path):
    ours = (EXAMPLES / name).read_text()
    theirs = ours.replace("\nfrom envwire.compat import envpool\n", "\nimport envpool\n")
    assert theirs != ours
    (tmp_path / name).write_text(theirs)
    flags = ["--num-envs=2", "--num-steps=36", "--updates=2", "--noop-max=1"]
    learned = [
        re.findall(r"points (-?\d+), loss (\S+);", output_of(folder / name, *flags))
        for folder in (EXAMPLES, tmp_path)
    ]
    assert learned[0] == learned[1]
    assert int(learned[0][1][0]) < 0  # The first rallies are lost by then.


def test_a_compiled_rollout_has_no_graph_break_and_plays_the_same():
    plain, compiled = output_of(EXAMPLES / "compiled_rollout.py").splitlines()
    assert re.match(r"plain: -\d+ points", plain)
    assert compiled == plain.replace("plain", "compiled")


def test_rllib_learns_on_a_pool_in_its_env_runner():
    told = output_of(EXAMPLES / "rllib_ppo.py", "--iterations=4")
    scores = [*map(float, re.findall(r"mean return (\S+)", told))]
    assert len(scores) == 4
    assert scores[-1] > 1.5 * scores[0]
