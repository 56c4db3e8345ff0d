"""Hands `make` and its kin to the trainer, for `envwire train` and `envwire eval`."""

from __future__ import annotations

import functools

from envwire.collecting import open_batches
from envwire.factory import make
from envwire.multi_agent import make_multi_agent
from envwire.trainer import checkpoint_evaluation, training
from envwire.trainer.runs.env_factory import EnvFactory
from envwire.workers.backends import names, seat_names

FACTORY = EnvFactory(
    make=make,
    make_multi_agent=make_multi_agent,
    open_batches=open_batches,
    resolve=names.resolve,
    multi_agent_game=seat_names.game,
    known_seats=seat_names.known_seats,
)

train = functools.partial(training.train, FACTORY)
evaluate_checkpoint = functools.partial(checkpoint_evaluation.evaluate_checkpoint, FACTORY)
evaluate_runs = functools.partial(checkpoint_evaluation.evaluate_runs, FACTORY)
