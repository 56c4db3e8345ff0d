"""Evaluates one policy in a single-agent env, over whole games."""

from __future__ import annotations

import inspect
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from envwire.client.pool import Pool
from envwire.client.preprocessing.presets import PRESETS
from envwire.client.state.layout import Layout
from envwire.protocol import rows
from envwire.protocol.errors import UsageTypeError
from envwire.trainer.batches.scores import ScoreTracker
from envwire.trainer.evaluation.rules import check_faults, game_quotas, random_legal_actions
from envwire.trainer.evaluation.settings import MAX_DEFAULT_ENVS, EvalSettings
from envwire.trainer.evaluation.video import Video

Policy = Callable[[Any, dict[str, Any]], Any]  # (obs, info) -> actions


@dataclass(frozen=True, slots=True, kw_only=True)
class Evaluation:
    """The result of `envwire.evaluate` in one env. `print` shows a summary.

    Attributes:
        mean: The mean of `returns`.
        interval: The 95% confidence interval of the mean (Student's t). None for a single game.
        returns: Each game's unclipped score: first the games of env 0, then of env 1, and so on.
        lengths: Each game's number of steps, in the same order.
        cut_off: How many games reached `max_steps`. They count with their score until then.
    """

    mean: float
    interval: tuple[float, float] | None
    returns: list[float]
    lengths: list[int]
    cut_off: int

    def __str__(self) -> str:
        count = len(self.returns)
        text = f"Mean score {self.mean:.2f} over {count} game{'s' * (count > 1)}"
        if self.interval:
            text += ", 95% interval {:.2f} to {:.2f}".format(*self.interval)
            text += f", lowest {min(self.returns):g}, highest {max(self.returns):g}"
        return text + (f", {self.cut_off} cut off" if self.cut_off else "")


def evaluate_policy(
    make: Callable[..., Pool],
    policy_for: Callable[[Pool], Policy],
    env: Any,
    options: dict[str, Any],
    settings: EvalSettings,
) -> Evaluation:
    """Make a pool, get a policy for it from `policy_for(pool)`, and play the games."""
    games = settings.games
    default_envs = len(env) if isinstance(env, list | tuple) else min(games, MAX_DEFAULT_ENVS)
    options = settings.pool_options(options, "autoreset_mode", "batch_size", "num_envs", "seed")
    preset = PRESETS.get(str(options.get("preset")), {})
    # Evaluation plays whole games, and these `life_loss` modes would stop at the first lost life.
    if (preset | options).get("life_loss") in ("restart", "stop"):
        options["life_loss"] = "ignore"
    with (
        make(env, settings.num_envs or default_envs, seed=settings.seed, **options) as pool,
        settings.open_video(pool.metadata["render_fps"] or 30) as video,
    ):
        played = _play(pool, policy_for(pool), games, settings.max_steps, video)
    returns = [score for score, _, _ in played]
    return Evaluation(
        mean=statistics.fmean(returns),
        interval=confidence_interval(returns),
        returns=returns,
        lengths=[length for _, length, _ in played],
        cut_off=sum(cut for _, _, cut in played),
    )


def confidence_interval(scores: Sequence[float]) -> tuple[float, float] | None:
    """Return the 95% confidence interval of the mean, by Student's t distribution."""
    if len(scores) < 2:
        return None
    freedom = len(scores) - 1
    # Find the quantile without scipy, by integrating the density numerically. After substituting
    # t = sqrt(freedom) * tan(angle), the density is proportional to cos(angle) ** (freedom - 1).
    angles = np.linspace(0, min(math.pi / 2, 10 / math.sqrt(freedom)), 10_001)
    mass = np.cumsum(np.cos((angles[1:] + angles[:-1]) / 2) ** (freedom - 1))
    t = math.sqrt(freedom) * math.tan(np.interp(0.95 * mass[-1], mass, angles[1:]))
    mean, margin = statistics.fmean(scores), t * float(np.std(scores, ddof=1)) / len(scores) ** 0.5
    return mean - margin, mean + margin


def _play(
    pool: Pool, policy: Policy, games: int, max_steps: int, video: Video | None
) -> list[tuple[float, int, bool]]:
    """Play `games` games. Return each one's score, length, and whether it was cut off."""
    count, scores = pool.num_envs, ScoreTracker(pool)
    quotas = game_quotas(games, count)
    played: list[list[tuple[float, int, bool]]] = [[] for _ in quotas]
    running_score = np.zeros(count)
    steps, faults = np.zeros(count, np.int64), np.zeros(count, np.int64)
    layout = pool.config["layout"]
    if layout["legal"] == "none" and rows.masked_actions(pool.single_action_space):
        layout["legal"] = "mask"
    out = pool.buffers(Layout(**layout))
    obs, info = pool.reset(out=out)
    first = np.ones(count, np.bool_)
    if video is not None:
        video.add(pool.render([0])[0])
    while games:
        actions = policy(obs, info | {"first": first})
        obs, reward, terminated, truncated, info = pool.step(actions, out=out)
        step = scores.add(slice(None), reward, terminated | truncated, info)
        first, over, faulted = step["first"], step["game_ended"], info["error_code"] != 0
        running_score += scores.unclipped(reward, info)
        steps += step["valid"]
        if video is not None and not played[0] and not faulted[0]:
            video.add(pool.render([0])[0])
        cut = (steps >= max_steps) & ~over & ~faulted
        for env in np.flatnonzero(over | cut).tolist():
            if len(played[env]) < quotas[env]:
                score = running_score[env] if cut[env] else step["game_return"][env]
                played[env].append((float(score), int(steps[env]), bool(cut[env])))
                games -= 1
        faults = np.where(over | cut, 0, faults + faulted)  # A faulted game is played again.
        check_faults(faults)
        running_score[over | cut | faulted] = steps[over | cut | faulted] = 0
        if cut.any():
            obs, info = pool.reset(options={"reset_mask": cut}, out=out)
            scores.clear(cut)
            first = first | cut
    return [game for of_env in played for game in of_env]


def random_policy(pool: Pool, seed: int) -> Policy:
    """Return a policy that plays uniformly at random, among legal actions if there is a mask."""
    random = np.random.default_rng(seed)
    pool.action_space.seed(seed)

    def policy(obs: Any, info: dict[str, Any]) -> Any:
        if (mask := info.get("legal_mask")) is None:
            return pool.action_space.sample()
        return random_legal_actions(mask, pool.single_action_space, random)

    return policy


def check_policy(policy: Any) -> None:
    """Raise if `policy` cannot be called as `policy(obs, info)`."""
    try:
        inspect.signature(policy).bind(None, None)
    except ValueError:  # A built-in that has no signature.
        pass
    except TypeError:
        raise UsageTypeError(
            f"The policy is called as policy(obs, info), which {policy!r:.80} does not allow. "
            "Pass such a function first, or None for random play, and then the env."
        ) from None
