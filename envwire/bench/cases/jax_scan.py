"""Measures steps inside `jax.lax.scan` against ordinary calls of `step`."""

from __future__ import annotations

from functools import partial
from typing import Any

from envwire.bench.harness.contenders import Start, envwire_player
from envwire.bench.harness.figures import Section
from envwire.bench.harness.players import Player, random_actions
from envwire.bench.harness.runner import Runner
from envwire.bench.harness.settings import Settings
from envwire.system import extras

_STEPS = 32  # The steps in one scan.


def measure(runner: Runner) -> Section:
    settings = runner.settings.large()
    section = Section(f'Under lax.scan, {settings.num_envs} envs, "auto"', group=settings.game)
    try:
        extras.require("jax", "This section", "jax")
    except extras.MissingExtraError as error:
        section.note(str(error))
        return section
    starts: dict[str, Start] = {
        "plain": partial(envwire_player, settings, envs_per_worker="auto"),
        "scanned": partial(_Scanner, settings),
    }
    runner.compare(starts, section)
    return section


class _Scanner(Player):
    """Plays one scan per `step` call. Like `Player`, it keeps only the latest results."""

    def __init__(self, settings: Settings) -> None:
        import jax

        pool, count = envwire_player(settings, envs_per_worker="auto").env, settings.num_envs
        super().__init__(pool, choices := pool.single_action_space.n, count, settings)
        handle, _, _, step = pool.xla()

        def one_step(carry: Any, actions: Any) -> Any:
            return step(carry[0], actions), None

        scan = jax.jit(partial(jax.lax.scan, one_step))
        self._scan: Any = lambda *given: jax.block_until_ready(scan(*given)[0])
        self._plans = random_actions(int(choices), count).reshape(-1, _STEPS, count)
        self._carry, self._played = step(handle, self._plans[0, 0]), 0

    def step(self) -> int:
        self._played += 1
        plan = self._plans[self._played % len(self._plans)]
        self._carry = self._scan(self._carry, plan)
        return int(plan.size)
