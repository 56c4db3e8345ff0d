"""Measures two-player games beside the same games for one player, and beside PettingZoo's envs."""

from __future__ import annotations

import collections
import functools
import importlib.util
from typing import Any

import numpy as np

from envwire.atari.ale.multi_agent import pettingzoo_options
from envwire.atari.games import multi_agent
from envwire.bench.harness import figures
from envwire.bench.harness.bare_emulators import BareEmulator, EmulatorPerCore, precompile
from envwire.bench.harness.contenders import envwire_player
from envwire.bench.harness.figures import Section
from envwire.bench.harness.players import Player, random_actions
from envwire.bench.harness.runner import Runner
from envwire.bench.harness.settings import FRAME_SKIP, Settings
from envwire.multi_agent import make_multi_agent
from envwire.workers.backends import multi_agent_names

_ONE, _TWO, _PEER = "one player", "two players", "PettingZoo, a process per core"
_SIDE, _STACK = 84, 4


class _TwoPlayers(Player):
    """Counts a step of an env once, and not once for each seat."""

    def _advance(self, actions: Any) -> int:
        self.env.step(actions)
        return int(self.env.num_envs)


class _PettingZoo(BareEmulator):
    """PettingZoo's env with the pool's frame skip, max-pooling, resizing and stacking.

    These are done once for both seats, and there are no sticky actions, which favors the peer.
    """

    def __init__(self, name: str, settings: Settings, seed: int) -> None:
        import cv2
        import pettingzoo

        options = pettingzoo_options({"obs_type": "grayscale_image"})
        self._env = env = pettingzoo.make(
            "parallel", multi_agent_names.registry_id(name), **options
        )
        env.reset(seed=seed)
        self._resize = functools.partial(
            cv2.resize, dsize=(_SIDE, _SIDE), interpolation=cv2.INTER_AREA
        )
        self._stack = collections.deque([np.zeros((_SIDE, _SIDE), np.uint8)] * _STACK, _STACK)
        plan = random_actions(env.action_space(env.agents[0]).n, len(env.agents)).tolist()
        self._plan = collections.deque(dict(zip(env.agents, row, strict=True)) for row in plan)

    def step(self) -> int:
        self._plan.rotate()
        screens = []
        for _ in range(FRAME_SKIP):
            screens.append(next(iter(self._env.step(self._plan[0])[0].values())))
            if not self._env.agents:
                self._env.reset()
        frame: Any = self._resize(np.maximum(*screens[-2:]))
        self._stack.append(frame)
        self.observation = np.stack(self._stack)
        return 1


def _two_players(name: str, settings: Settings) -> Player:
    options = {"envs_per_worker": "auto", "sticky_p": settings.sticky_p, "policies": [0, 1]}
    pool = make_multi_agent(name, settings.num_envs, seed=0, **options)  # type: ignore[arg-type]
    pool.reset()
    return _TwoPlayers(pool, pool.single_action_space, pool.lineup.num_rows, settings)


def measure(runner: Runner) -> Section:
    section = Section(f'Two players, {runner.settings.large_envs} envs, "auto"')
    for settings in runner.settings.large().by_game():
        section.group, spec = settings.game, multi_agent_names.game(settings.game)
        if spec is None or spec.name not in multi_agent.envs():
            section.note(f"{settings.game} is left out. PettingZoo has no env of that name.")
            continue
        precompile(spec.name)
        starts: dict[str, Any] = {
            _ONE: functools.partial(envwire_player, settings, envs_per_worker="auto"),
            _TWO: functools.partial(_two_players, spec.name, settings),
        }
        if all(map(importlib.util.find_spec, ("cv2", "multi_agent_ale_py"))):
            starts[_PEER] = functools.partial(
                EmulatorPerCore, settings, functools.partial(_PettingZoo, spec.name)
            )
        else:
            section.note("PettingZoo is left out. It needs the extras pettingzoo and bench.")
        with runner.started(starts) as processes:
            timings = runner.measure(processes)
        for case, slices in timings.items():
            section.add(case, "steps/s", figures.rate(slices))
            if case != _TWO:
                section.add(_TWO, f"x {case}", figures.ratio(timings[_TWO], slices))
    for case in (_ONE, _PEER):
        section.summarize(_TWO, f"x {case}")
    return section
