"""weiss-sim, a Weiss Schwarz card game simulator, as a Gymnasium env. See docs/weiss.md."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.wrappers import TimeLimit

from envwire.protocol import checks, limits
from envwire.protocol.errors import UsageError, UsageTypeError
from envwire.system.extras import remedy
from envwire.workers.backends import names

_DECK_SIZE = 50
_DECKS = ("deck", "opponent_deck")
_COUNTS = ("max_decisions", "max_ticks")
_RULES = (
    *_COUNTS,
    "rules_profile",
    "card_pool",
    "curriculum",
    "reward",
    "end_condition_policy",
    "observation_visibility",
    "reveal_opponent_hand_stock_counts",
)
_OPTIONS = (*_DECKS, *_RULES, "db_path", "max_episode_steps", "render_mode")


def make_weiss(**options: Any) -> gymnasium.Env[Any, Any]:
    """Return one game as a Gymnasium env. `db_path` is the only option that names a file."""
    game, max_steps = weiss_game(options)
    return game if max_steps is None else TimeLimit(game, max_steps)


def weiss_game(options: dict[str, Any]) -> tuple[WeissEnv, int | None]:
    """Return the game without a time limit, and its `max_episode_steps` separately."""
    checks.keywords(names.WEISS, options, _OPTIONS)
    options = {name: value for name, value in options.items() if value is not None}
    for name in options.keys() & {*_COUNTS, "max_episode_steps"}:
        options[name] = checks.integer(name, options[name], 1, 2**32 - 1)
    max_steps = options.pop("max_episode_steps", None)
    return WeissEnv(options.pop("render_mode", None), options), max_steps


class WeissEnv(gymnasium.Env[Any, Any]):
    """One agent moves for both seats. A step's reward belongs to the seat that made the move."""

    def __init__(self, render_mode: str | None, options: dict[str, Any]) -> None:
        library = _library()
        self.metadata = {"render_modes": ["ansi"]}
        self.render_mode = render_mode and checks.choice("render_mode", render_mode, ["ansi"])
        decks = {n: _deck(n, options[n], library.cards.presets()) for n in _DECKS if n in options}
        try:
            game = library.make(
                **options | decks,
                num_envs=1,
                num_threads=1,
                seed=0,
                legal_repr="mask_u8",
                obs_dtype="i32",
                error_policy="terminate",
            )
        except (library.WeissSimError, ValueError, TypeError, RuntimeError, OSError) as error:
            raise UsageError(f"weiss-sim refuses these options: {error}") from None
        # The spec decides which snapshots this env accepts. It lists the resolved cards, so that
        # the same deck matches whether it was given as a preset, a list or a dict.
        config = game.effective_config()
        self.spec = EnvSpec(
            names.WEISS,
            kwargs={name: config[name] for name in (*_RULES, "resolved_decks", "spec_hash")}
            | {"db": config["db"]["db_sha256"]},
        )
        actions, wide = library.ACTION_SPACE_SIZE, np.iinfo(np.int32)
        self.action_space = gymnasium.spaces.Discrete(actions)
        self.observation_space = gymnasium.spaces.Box(
            wide.min, wide.max, (library.OBS_LEN,), np.int32
        )
        self.action_metadata_size = library.ACTION_META_WIDTH
        self._engine, self._out = game.pool, library.BatchOutMinimal(1)
        self._action = np.zeros(1, np.uint32)
        self._packed = np.zeros((actions, self.action_metadata_size), np.uint16)
        self._unused = library.ACTION_META_UNUSED
        self.seat = 0  # The seat that the latest observation is for.

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        if seed is None:  # Always pass a seed: the engine's own sequence could not be replayed.
            seed = int(self.np_random.integers(limits.MAX_SEED, dtype=np.uint64, endpoint=True))
        self._engine.reset_indices_with_episode_seeds_into([0], [seed], self._out)
        return self._observe()

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        out = self._out
        self._action[0] = action
        self._engine.step_into(self._action, out)
        obs, info = self._observe()
        return obs, float(out.rewards[0]), bool(out.terminated[0]), bool(out.truncated[0]), info

    def _observe(self) -> tuple[np.ndarray, dict[str, Any]]:
        out = self._out
        if (seat := int(out.actor[0])) >= 0:
            self.seat = seat
        status = int(out.engine_status[0])
        return out.obs[0].copy(), {"engine_status": status} if status else {}

    def action_masks(self) -> np.ndarray:
        return np.array(self._out.masks[0], np.bool_)

    def action_metadata(self) -> np.ndarray:
        """Return each action's family and three arguments, or "unused" for illegal actions."""
        count = self._engine.legal_action_meta_into(self._packed)
        table = np.full(self._packed.shape, self._unused, np.int32)
        table[self.action_masks()] = self._packed[:count]
        return table

    def render(self) -> Any:
        return self._engine.render_ansi(0, self.seat) if self.render_mode else None


def _library() -> Any:
    try:
        import weiss_sim
    except ImportError:
        raise UsageError(
            f"weiss-sim is not installed where the workers run. {remedy('weiss')}"
        ) from None
    return weiss_sim


def _deck(option: str, deck: Any, presets: list[str]) -> Any:
    """Validate a deck: cards or a preset's name. weiss-sim would open any other text as a path."""
    if isinstance(deck, str):
        return "preset:" + checks.choice(option, deck.strip().removeprefix("preset:"), presets)
    if isinstance(deck, Mapping):
        size = sum(checks.integer(f"A count in {option}", n, 0, _DECK_SIZE) for n in deck.values())
    elif isinstance(deck, list | tuple | np.ndarray):
        deck = [checks.integer(f"A card id in {option}", card, 0, 2**32 - 1) for card in deck]
        size = len(deck)
    else:
        raise UsageTypeError(
            f"{option} must be a preset's name, a list of card ids or a dict of counts by card, "
            f"not {deck!r:.80}."
        )
    if size != _DECK_SIZE:
        raise UsageError(f"{option} must have {_DECK_SIZE} cards, not {size}.")
    return deck
