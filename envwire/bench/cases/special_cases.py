"""Benchmark cases with baselines of their own: one env, TCP, and a cheap env."""

from __future__ import annotations

import dataclasses
import operator
from functools import partial

from envwire.bench.harness import figures, peers, usage
from envwire.bench.harness.contenders import PEERS, envwire_player
from envwire.bench.harness.figures import Estimate, Section
from envwire.bench.harness.lineup import Lineup
from envwire.bench.harness.players import Player
from envwire.bench.harness.slices import Slice, repeated
from envwire.client.inspection import workers_of
from envwire.testing import server_process

_CHEAP_ENV = "CartPole-v1"


def measure_single(lineup: Lineup) -> Section:
    section = Section("One env, against Gymnasium's wrappers in the caller's process")
    for settings in dataclasses.replace(lineup.settings, num_envs=1).by_game():
        section.group = settings.game
        if not lineup.available(["gymnasium"], settings, section):
            break
        starts = {
            "gymnasium": partial(peers.gymnasium_single, settings),
            "envwire": partial(envwire_player, settings),
        }
        with lineup.started(starts) as remotes:
            add_race(section, lineup.race(remotes))
    return section


def measure_tcp(lineup: Lineup) -> Section:
    section = Section(f'TCP on loopback, {lineup.settings.large_envs} envs, "auto"')
    with server_process(bind="tcp://127.0.0.1:0") as daemon:
        for settings in lineup.settings.large().by_game():
            section.group = settings.game
            start = partial(envwire_player, settings, envs_per_worker="auto")
            starts = {"shared memory": start, "tcp": partial(start, address=daemon.address)}
            rivals = [name for name in settings.contenders if name in PEERS and name != "gymnasium"]
            with (
                lineup.tuned(rivals, settings, section, ", large") as others,
                lineup.started(starts) as remotes,
            ):
                taken = lineup.race(others | remotes)
                cpu = remotes["tcp"].ask(operator.attrgetter("cpu"))[-settings.slices :]
                size = Estimate.exact(remotes["tcp"].ask(_bytes_per_env_step))
            if timed := [taken.pop(name) for name in others]:
                taken = {"fastest peer": max(timed, key=lambda x: figures.rate(x).value)} | taken
            add_race(section, taken)
            section.add("tcp", "steps per client CPU second", figures.rate(cpu))
            section.add("tcp", "bytes per env step", size)
    section.note("The bytes are TCP's payload both ways, over a span with one checkpoint.")
    return section


def _bytes_per_env_step(player: Player) -> float:
    """Count over the steps from one checkpoint to the next, since these weigh much."""
    before = usage.tcp_bytes()
    steps = repeated(player.step, workers_of(player.env)[0].checkpoint_interval).done
    return float((usage.tcp_bytes() - before) / steps / player.env.num_envs)


def measure_cartpole(lineup: Lineup) -> Section:
    settings = lineup.settings.large()
    section = Section(f"{_CHEAP_ENV}, {settings.num_envs} envs")
    starts = {
        "SyncVectorEnv": partial(peers.gymnasium_vector, settings, _CHEAP_ENV, "sync"),
        "AsyncVectorEnv": partial(peers.gymnasium_vector, settings, _CHEAP_ENV, "async"),
        "envwire-auto": partial(envwire_player, settings, env=_CHEAP_ENV, envs_per_worker="auto"),
    }
    with lineup.started(starts) as remotes:
        add_race(section, lineup.race(remotes))
    return section


def add_race(section: Section, taken: dict[str, list[Slice]]) -> None:
    """Add each rate, and the ratio of the last, which is ours, to each of the others."""
    for name, slices in taken.items():
        section.add(name, "steps/s", figures.rate(slices))
    *baselines, ours = taken
    for baseline in baselines:
        section.add(ours, f"x {baseline}", figures.ratio(taken[ours], taken[baseline]))
