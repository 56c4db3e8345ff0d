"""Cases with rivals of their own: one env, TCP, and a cheap env."""

from __future__ import annotations

import dataclasses
import operator
from functools import partial

from envwire.bench import figures, meters, peers
from envwire.bench.contenders import envwire_player
from envwire.bench.figures import Estimate, Section, Target
from envwire.bench.lineup import Lineup
from envwire.bench.slices import Slice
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
            _add(section, lineup.race(remotes), {"gymnasium": 0.9})
    return section


def measure_tcp(lineup: Lineup) -> Section:
    section = Section(f'TCP on loopback, {lineup.settings.large_envs} envs, "auto"')
    with server_process(bind="tcp://127.0.0.1:0") as daemon:
        for settings in lineup.settings.large().by_game():
            section.group = settings.game
            start = partial(envwire_player, settings, envs_per_worker="auto")
            starts = {"shared memory": start, "tcp": partial(start, address=daemon.address)}
            with lineup.started(starts) as remotes:
                tcp = remotes["tcp"]
                before = tcp.ask(meters.tcp_bytes)
                taken = lineup.race(remotes)
                carried = tcp.ask(meters.tcp_bytes) - before
                steps = sum(each.done for each in tcp.ask(operator.attrgetter("cpu")))
            _add(section, taken, {"shared memory": 0.9})
            size = Estimate.exact(carried / steps)
            section.add("tcp", "bytes per env step", size, Target("at most", 2000))
    section.note("The bytes are TCP's payload both ways, with resets and checkpoints.")
    return section


def measure_cartpole(lineup: Lineup) -> Section:
    settings = lineup.settings.large()
    section = Section(f"{_CHEAP_ENV}, {settings.num_envs} envs")
    starts = {
        "SyncVectorEnv": partial(peers.gymnasium_vector, settings, _CHEAP_ENV, "sync"),
        "AsyncVectorEnv": partial(peers.gymnasium_vector, settings, _CHEAP_ENV, "async"),
        "envwire-auto": partial(envwire_player, settings, env=_CHEAP_ENV, envs_per_worker="auto"),
    }
    with lineup.started(starts) as remotes:
        _add(section, lineup.race(remotes), {"SyncVectorEnv": 1, "AsyncVectorEnv": 5})
    return section


def _add(section: Section, taken: dict[str, list[Slice]], least: dict[str, float]) -> None:
    """Add each rate, and how many times the rivals' rates the last case must reach at `least`."""
    for name, slices in taken.items():
        section.add(name, "steps/s", figures.rate(slices))
    *_, ours = taken
    for rival, bound in least.items():
        ratio = figures.ratio(taken[ours], taken[rival])
        section.add(ours, f"x {rival}", ratio, Target("at least", bound))
