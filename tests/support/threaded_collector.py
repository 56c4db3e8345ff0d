"""A collector in a thread, for tests that start many learners: a process takes a second each."""

import contextlib
import dataclasses
import functools
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest

import envwire
from envwire import training
from envwire.trainer.training import train


@contextlib.contextmanager
def open_batches(env, num_envs, groups, **options):
    with (
        tempfile.TemporaryDirectory() as folder,
        envwire.make(env, num_envs, **options) as pool,
        ThreadPoolExecutor() as threads,
    ):
        served = threads.submit(envwire.serve_batches, pool, f"ipc://{folder}/s", groups=groups)
        with envwire.attach_batches(f"ipc://{folder}/s", connect_timeout_s=100) as batches:
            yield batches
        served.result()


THREADED_FACTORY = dataclasses.replace(training.FACTORY, open_batches=open_batches)


@pytest.fixture
def collect_in_a_thread(monkeypatch):
    """Makes `training.train`, and so `envwire train` in this process, use such a collector."""
    monkeypatch.setattr(training, "train", functools.partial(train, THREADED_FACTORY))
