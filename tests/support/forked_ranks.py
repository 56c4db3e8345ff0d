"""Runs `envwire` commands on two ranks each, with the variables that torchrun would set.

The argument is a JSON list of commands, each a list of words. The ranks are forks of this process,
so torch is imported once, and not three times a command. Each rank also saves its own weights in
the run's folder, as weightsRANK.pt.
"""

import functools
import json
import multiprocessing
import os
import sys
import tempfile

import matplotlib.figure  # noqa: F401
import torch
import torch._dynamo  # Adam imports this.
import torch.distributed as dist

from envwire.cli import app
from envwire.trainer.ppo import run


def run_and_save_weights(learner, task, folder, ranks, real=run.run):
    real(learner, task, folder, ranks)
    torch.save(learner.agent.state_dict(), folder / f"weights{ranks.rank}.pt")


def be_rank(rank, words, store):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    dist.init_process_group = functools.partial(
        dist.init_process_group, init_method=f"file://{store}", rank=rank, world_size=2
    )
    run.run, sys.argv = run_and_save_weights, ["envwire", *words]
    app.main()


if __name__ == "__main__":
    fork = multiprocessing.get_context("fork").Process
    for words in json.loads(sys.argv[1]):
        with tempfile.TemporaryDirectory() as folder:
            ranks = [fork(target=be_rank, args=(r, words, f"{folder}/store")) for r in range(2)]
            for rank in ranks:
                rank.start()
            for rank in ranks:
                rank.join(100)
                rank.kill()
        assert [rank.exitcode for rank in ranks] == [0, 0], words
