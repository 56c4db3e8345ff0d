"""Small sections, each with its own baseline: a single env, TCP, and Gymnasium's envs."""

from __future__ import annotations

import dataclasses
import importlib.util
from functools import partial

from envwire.bench.harness import figures, peers, usage
from envwire.bench.harness.contenders import PEERS, envwire_player
from envwire.bench.harness.figures import Measurement, Section
from envwire.bench.harness.players import Player
from envwire.bench.harness.runner import Runner
from envwire.bench.harness.slices import repeated
from envwire.client.inspection import workers_of
from envwire.testing import server_process

_CHEAP_ENV = "CartPole-v1"
# Other people's envs, by the module that each needs.
_GYMNASIUM_ENVS = {
    "mujoco": "HalfCheetah-v5",
    "Box2D": "LunarLander-v3",
    "minigrid": "minigrid:MiniGrid-DoorKey-8x8-v0",
}


def measure_single(runner: Runner) -> Section:
    """Compare a pool of one env with Gymnasium's Atari wrappers in the caller's process."""
    section = Section("One env, against Gymnasium's wrappers in the caller's process")
    for settings in dataclasses.replace(runner.settings, num_envs=1).by_game():
        section.group = settings.game
        if not runner.available(["gymnasium"], settings, section):
            break
        starts = {
            "gymnasium": partial(peers.gymnasium_single, settings),
            "envwire": partial(envwire_player, settings),
        }
        runner.compare(starts, section)
    return section


def measure_tcp(runner: Runner) -> Section:
    """Compare a daemon on loopback TCP with shared memory, and with the fastest local peer."""
    section = Section(f'TCP on loopback, {runner.settings.large_envs} envs, "auto"')
    with server_process(bind="tcp://127.0.0.1:0") as daemon:
        for settings in runner.settings.large().by_game():
            section.group = settings.game
            start = partial(envwire_player, settings, envs_per_worker="auto")
            starts = {"shared memory": start, "tcp": partial(start, address=daemon.address)}
            rivals = [name for name in settings.contenders if name in PEERS and name != "gymnasium"]
            with (
                runner.tuned(rivals, settings, section, ", large") as others,
                runner.started(starts) as processes,
            ):
                timings = runner.measure(others | processes)
                cpu = runner.records(processes["tcp"], "cpu")
                size = Measurement.exact(processes["tcp"].call(_bytes_per_env_step))
            if timed := [timings.pop(name) for name in others]:
                fastest = max(timed, key=lambda slices: figures.rate(slices).value)
                timings = {"fastest peer": fastest} | timings
            section.add_comparison(timings)
            section.add("tcp", "steps per client CPU second", figures.rate(cpu))
            section.add("tcp", "bytes per env step", size)
    section.note("The bytes are TCP's payload both ways, over a span with one checkpoint.")
    return section


def _bytes_per_env_step(player: Player) -> float:
    """Measure TCP traffic over one whole interval between recovery checkpoints.

    Recovery checkpoints are a large share of the traffic, so the measured steps must include
    exactly one checkpoint.
    """
    before = usage.tcp_bytes()
    steps = repeated(player.step, workers_of(player.env)[0].checkpoint_interval).done
    return float((usage.tcp_bytes() - before) / steps / player.env.num_envs)


def measure_cartpole(runner: Runner) -> Section:
    """Compare a pool with Gymnasium's vector envs on an env whose step is very cheap."""
    settings = runner.settings.large()
    section = Section(f"{_CHEAP_ENV}, {settings.num_envs} envs")
    starts = {
        "SyncVectorEnv": partial(peers.gymnasium_vector, settings, _CHEAP_ENV, "sync"),
        "AsyncVectorEnv": partial(peers.gymnasium_vector, settings, _CHEAP_ENV, "async"),
        "envwire-auto": partial(envwire_player, settings, env=_CHEAP_ENV, envs_per_worker="auto"),
    }
    runner.compare(starts, section)
    return section


def measure_gymnasium(runner: Runner) -> Section:
    """Compare a pool with Gymnasium's vector envs, on envs with infos or nested observations."""
    settings = runner.settings
    section = Section(f"Gymnasium's envs, {settings.num_envs} at a time")
    for module, env in _GYMNASIUM_ENVS.items():
        if importlib.util.find_spec(module) is None:
            section.note(f"{env} is left out, because {module} is not installed.")
            continue
        section.group = env
        starts = {
            "SyncVectorEnv": partial(peers.gymnasium_vector, settings, env, "sync"),
            "AsyncVectorEnv": partial(peers.gymnasium_vector, settings, env, "async"),
            "envwire": partial(envwire_player, settings, env=env),
            "envwire-auto": partial(envwire_player, settings, env=env, envs_per_worker="auto"),
        }
        with runner.started(starts) as processes:
            timings = runner.measure(processes)
        for name, slices in timings.items():
            section.add(name, "steps/s", figures.rate(slices))
            for peer in ("SyncVectorEnv", "AsyncVectorEnv") if name.startswith("envwire") else ():
                section.add(name, f"x {peer}", figures.ratio(slices, timings[peer]))
    return section
