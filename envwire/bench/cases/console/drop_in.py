"""Measures the replacements for ale-py's interface and envs beside ale-py's own, in one process."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import itertools
from typing import Any

import gymnasium

from envwire.bench.harness import figures, peers
from envwire.bench.harness.figures import Section
from envwire.bench.harness.players import Player, SinglePlayer, random_actions
from envwire.bench.harness.runner import Runner
from envwire.bench.harness.settings import FRAME_SKIP, Settings

_ACT, _MAKE, _WRAPPED = "act", "gymnasium.make", "AtariPreprocessing"


class _ActPlayer(Player):
    """Calls the `act` of an env's interface, and reads no screen."""

    def __init__(self, env: Any, settings: Settings) -> None:
        super().__init__(env, 1, 1, settings)
        self._ale, offered = env.unwrapped.ale, env.unwrapped.ale.getMinimalActionSet()
        self._plan = itertools.cycle([offered[i] for i in random_actions(len(offered), 1)[:, 0]])

    def step(self) -> int:
        ale, action = self._ale, next(self._plan)
        for _ in range(FRAME_SKIP):
            ale.act(action)
        if ale.game_over():
            ale.reset_game()
        return 1


def _start(case: str, on_console: bool, settings: Settings) -> Player:
    if on_console:  # This is the contender's own process, so the peer's ids stay as they are.
        importlib.import_module("envwire.compat.ale").register()
    skip = 1 if case == _WRAPPED else FRAME_SKIP
    env: Any = gymnasium.make(f"ale_py:ALE/{peers.task_of(settings)}", frameskip=skip)
    if case == _WRAPPED:
        env = gymnasium.wrappers.AtariPreprocessing(env)
    env.reset(seed=0)
    return (
        _ActPlayer(env, settings)
        if case == _ACT
        else SinglePlayer(env, env.action_space, 1, settings)
    )


def measure(runner: Runner) -> Section:
    section, cases = Section("envwire.compat.ale against ale-py, one env"), [_ACT, _MAKE, _WRAPPED]
    if importlib.util.find_spec("cv2") is None:
        section.note(f"{cases.pop()} is left out. It needs OpenCV.")
    for settings, case in itertools.product(runner.settings.by_game(), cases):
        section.group = settings.game
        starts = {
            f"{who}, {case}": functools.partial(_start, case, who == "envwire", settings)
            for who in ("ale-py", "envwire")
        }
        with runner.started(starts) as processes:
            theirs, ours = runner.measure(processes).values()
        section.add(case, "steps/s", figures.rate(ours))
        section.add(case, "x ale-py", figures.ratio(ours, theirs))
    for case in cases:
        section.summarize(case, "x ale-py")
    return section
