"""Measures the client's CPU time with remote workers, which limits how many it can drive."""

from __future__ import annotations

import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from envwire.bench.harness import figures
from envwire.bench.harness.contenders import envwire_player
from envwire.bench.harness.figures import Measurement, Section
from envwire.bench.harness.players import Player
from envwire.bench.harness.runner import Runner
from envwire.bench.harness.settings import Settings
from envwire.server.keygen import write_key_pair
from envwire.testing import server_process

_WORKERS = 8
_RECORDED_FRAMES, _STEPS_BEFORE_RECORDING = 16, 100


@contextlib.contextmanager
def keyed_daemon() -> Iterator[dict[str, Any]]:
    """Run a daemon with keys on loopback TCP. Yield the keywords that connect `make` to it."""
    with tempfile.TemporaryDirectory() as folder:
        server, client = (write_key_pair(Path(folder, name)) for name in ("server", "client"))
        flags = ["--key", str(server[1]), "--allow-client", str(client[0])]
        with server_process(*flags, bind="tcp://127.0.0.1:0") as daemon:
            yield {"address": daemon.address, "key": client[1], "server_key": server[0]}


def measure(runner: Runner) -> Section:
    settings = runner.settings
    section = Section("The client's CPU time, with workers on TCP with keys")
    many, workers = settings.wide_envs, min(_WORKERS, settings.wide_envs)
    with keyed_daemon() as connection:
        connection["connect_timeout_s"] = 120  # A daemon that is loading a game answers nobody.
        for each in settings.by_game():
            section.group = each.game
            sizes = {
                f"{many} envs on {workers} workers": (many, many // workers),
                f"{workers} workers with an env each": (workers, 1),
                f"1 worker with {workers} envs": (workers, workers),
            }
            starts = {
                case: partial(
                    envwire_player, _sized(each, envs), envs_per_worker=size, **connection
                )
                for case, (envs, size) in sizes.items()
            }
            _, spread, packed = _add_cpu(runner, section, starts)
            further = (spread - packed) * workers / (workers - 1)
            section.add(next(iter(sizes)), "us per further worker", Measurement.exact(further))
        section.group, count = settings.game, 16 * settings.large_envs
        case = f"{count} envs on {settings.large_envs} workers that replay recorded frames"
        _add_cpu(runner, section, {case: partial(_replaying, _sized(settings, count), connection)})
    section.note("The times include the kernel's. `further worker` is from the two small pools.")
    return section


def _sized(settings: Settings, envs: int) -> Settings:
    return dataclasses.replace(settings, num_envs=envs)


def _add_cpu(runner: Runner, section: Section, starts: dict[str, Any]) -> list[float]:
    """Time these cases, and add their figures. Return each one's CPU time per env step, in us."""
    totals = []
    with runner.started(starts) as processes:
        runner.measure(processes)
        for case, process in processes.items():
            total, own = (runner.records(process, name) for name in ("cpu", "thread_cpu"))
            section.add(case, "us per env step", spent := figures.duration(total, 1e-6))
            section.add(case, "of those, the caller's thread", figures.duration(own, 1e-6))
            section.add(case, "steps per CPU second of that thread", figures.rate(own))
            totals.append(spent.value)
    return totals


def _replaying(settings: Settings, connection: dict[str, Any]) -> Player:
    """Start mock workers that show frames recorded from the game, and so emulate nothing."""
    with contextlib.closing(envwire_player(_sized(settings, 1), **connection)) as game:
        actions = np.random.default_rng(0).integers(
            game.env.single_action_space.n, size=(_STEPS_BEFORE_RECORDING + _RECORDED_FRAMES, 1)
        )
        frames = np.array([game.env.step(each)[0][0, -1] for each in actions][-_RECORDED_FRAMES:])
    mock: dict[str, Any] = {
        "frames": frames,
        "frame_skip": 1,
        "screen_size": None,
        "episode_length": 10**9,
    }
    return envwire_player(settings, env="mock", envs_per_worker=16, **mock, **connection)
