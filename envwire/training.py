"""Entry points of `envwire train` and `envwire eval`.

`envwire.trainer` is a lower layer than `make` and may not import it. This module bundles the env
constructors in an `EnvFactory`, and binds the trainer's functions to that factory.
"""

from __future__ import annotations

import functools
from typing import Any

from envwire.collecting import open_batches
from envwire.env_specs import keys_left_to_ids
from envwire.factory import make
from envwire.multi_agent import make_multi_agent
from envwire.trainer import checkpoint_evaluation, training
from envwire.trainer.runs.env_factory import EnvFactory
from envwire.workers.backends import multi_agent_names, names


def _settings_of_id(env: str, options: dict[str, Any]) -> dict[str, Any]:
    """Return the `make` keywords that an Atari id implies, less those that `options` override."""
    return {k: v for k, v in names.settings_of_id(env).items() if k in keys_left_to_ids(options)}


FACTORY = EnvFactory(
    make=make,
    make_multi_agent=make_multi_agent,
    open_batches=open_batches,
    resolve=names.resolve,
    settings_of_id=_settings_of_id,
    multi_agent_game=multi_agent_names.game,
    known_seats=multi_agent_names.known_seats,
)

train = functools.partial(training.train, FACTORY)
evaluate_checkpoint = functools.partial(checkpoint_evaluation.evaluate_checkpoint, FACTORY)
evaluate_runs = functools.partial(checkpoint_evaluation.evaluate_runs, FACTORY)
