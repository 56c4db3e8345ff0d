"""The Atari pipeline: sticky actions, reset prologues, lives, scores and the frame stack."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
from gymnasium import spaces as gym_spaces

from envwire.client.preprocessing.pipeline import Pipeline
from envwire.client.preprocessing.presets import AtariSettings
from envwire.client.preprocessing.stack import FrameStack
from envwire.client.preprocessing.stickiness import Stickiness
from envwire.client.state import rng
from envwire.client.state.env_state import EnvState, Index
from envwire.protocol import messages as m
from envwire.protocol.errors import UsageError
from envwire.protocol.rows import Rows

_NOOP, _FIRE = 0, 1


class AtariPipeline(Pipeline):
    def __init__(
        self,
        state: EnvState,
        stage: Rows,
        frame: gym_spaces.Box,
        envs: list[m.Description],
        options: AtariSettings,
    ) -> None:
        self._options = options
        codes = _action_codes(envs, options.full_action_space)
        self.action_meanings = [m.ACTION_MEANINGS[code] for code in codes]
        self._codes = np.array(codes, np.uint8)
        self._actions = np.full(256, -1, np.int64)  # From an ALE code back to an action.
        self._actions[codes] = range(len(codes))
        self._stack = FrameStack(state, frame, options.frame_stack, options.stack_padding)
        super().__init__(state, stage, self._stack.space, gym_spaces.Discrete(len(codes)))
        self.settings = dataclasses.asdict(options)
        del self.settings["info_keys"]
        self._heights = [each.console.screen_size[0] for each in envs if each.console]
        # Some games show zero lives for a while before they end: no game to go on with.
        floors = {"ignore": None, "restart": 0, "continue": 1, "resume": 1}
        self.life_loss_floor = floors[options.life_loss]

        self._sticky = Stickiness(options.sticky_p, options.sticky_per, options.frame_skip)
        self._previous = state.add("previous_action", np.uint8)
        self._executed = state.add("executed_action", np.int64)
        self._lives = state.add("lives", np.int64)
        self._frame_number = state.add("frame_number", np.int64)
        self._raw_reward = state.add("raw_reward", np.float64)
        self._game_over = state.add("game_over", np.bool_)
        self._resumable = state.add("resumable", np.bool_)  # Its episode has ended, its game not.
        self._game_return = state.add("game_return", np.float64)
        self._game_length = state.add("game_length", np.int64)
        self._ended = np.zeros(state.count, np.bool_)
        self._ended_return = np.zeros(state.count, np.float64)
        self._ended_length = np.zeros(state.count, np.int64)

    def _add_observations(self) -> list[str]:
        return ["frames"]

    def settings_of(self, slot: int) -> dict[str, Any]:
        options, rows = self._options, self._options.screen_rows
        cuts = options.obs_type == "pixels" and options.screen_size and rows
        return self.settings | {
            "screen_rows": rows if cuts and cuts < self._heights[slot] else None
        }

    def encode(self, at: Index, actions: list[np.ndarray]) -> list[np.ndarray]:
        stuck = self._sticky.next_step(self._state.stream[at])
        return [np.where(stuck, self._previous[at, None], self._codes.take(actions[0])[:, None])]

    def encode_rollout(self, at: Index, actions: list[np.ndarray]) -> list[np.ndarray]:
        """The draws are used up later, by `after_step`, for the steps that were really played."""
        previous, windows = self._previous[at, None], []
        draws = self._sticky.steps(self._state.stream[at], len(actions[0]))
        for stuck, chosen in zip(draws, self._codes.take(actions[0]), strict=True):
            windows.append(np.where(stuck, previous, chosen[:, None]))
            previous = windows[-1][:, -1:]
        return [np.stack(windows, axis=1)]

    def prepare_reset(self, at: np.ndarray, request: m.Reset, resume: np.ndarray) -> None:
        options, state = self._options, self._state
        self._resumable[at] &= resume
        keep = self._resumable[at]
        noops = np.zeros(len(at), np.int64)
        if options.noop_max:
            noops[:] = rng.peek(state.stream[at], 1)[:, 0] % np.uint64(options.noop_max) + 1
            state.stream[at] += rng.stride(1)
        fire: list[int] = []
        if options.fire_on_reset == "frame" and _FIRE in self._codes:  # As EnvPool does.
            fire, noops = [_FIRE], np.maximum(noops - 1, 0)
        elif options.fire_on_reset is True and list(self._codes[1:2]) == [_FIRE]:
            fire = self._codes[1:3].repeat(options.frame_skip).tolist()  # As in Baselines.
        if options.fire_on_reset != "frame" and options.life_loss != "resume":
            noops[keep] = options.frame_skip  # One idle step leaves the lost life behind.
            request.pool_prologue = (keep | bool(fire)).tolist()
        request.keep_game = keep.tolist()
        if width := int(noops.max()) + len(fire):
            request.prologue = np.full((len(at), width), m.NO_FRAME, np.uint8)
            for row, count in zip(request.prologue, noops.tolist(), strict=True):
                row[: count + len(fire)] = [_NOOP] * count + fire

    def after_step(self, at: Index) -> None:
        state, staged, options = self._state, self._staged, self._options
        raw, lives = staged["reward"][at], staged["lives"][at]
        over, truncated = staged["terminated"][at], staged["truncated"][at]
        terminated = over
        game_ends = over | truncated
        if self.life_loss_floor is not None:
            life_lost = (lives < self._lives[at]) & (lives >= self.life_loss_floor)
            terminated = over | life_lost
            if options.life_loss != "restart":
                self._resumable[at] = life_lost & ~game_ends
            else:
                game_ends |= life_lost
        state.stream[at] += self._sticky.stride
        state.reward[at] = np.sign(raw) if options.reward_clip else raw
        state.terminated[at], state.truncated[at] = terminated, truncated
        self._raw_reward[at], self._game_over[at] = raw, over
        self._previous[at] = code = staged["action"][at]
        self._executed[at] = self._actions.take(code)
        self._lives[at], self._frame_number[at] = lives, staged["frame_number"][at]
        self._game_return[at] += raw
        self._game_length[at] += 1
        self._stack.push(at, staged["obs0"][at])
        self.look(at)
        if np.count_nonzero(game_ends):
            self._end_games(self._stack.slots[at][game_ends])

    def after_reset(self, at: Index) -> None:
        staged, slots = self._staged, self._stack.slots[at]
        gained, kept, restarted = (
            staged["reward"][at],
            self._resumable[at],
            staged["terminated"][at],
        )
        self._game_return[slots[kept]] += gained[kept]
        self._end_games(slots[kept & restarted])  # It ended during the prologue after all.
        new = ~kept | restarted
        self._game_return[slots[new]] = np.where(restarted, 0, gained)[new]
        self._game_length[slots[new]] = 0
        self._previous[at] = _NOOP
        self._resumable[at] = self._game_over[at] = False
        self.after_idle(slots)
        self._show(slots, stacking=~new & (self._options.life_loss == "resume"))

    def after_idle(self, at: np.ndarray) -> None:
        self._raw_reward[at], self._executed[at] = 0, -1

    def after_fault(self, at: np.ndarray) -> None:
        self.after_idle(at)
        self._resumable[at] = self._game_over[at] = False

    def adopt(self, at: np.ndarray) -> None:
        self._show(at, stacking=np.zeros(len(at), np.bool_))

    def _show(self, at: np.ndarray, stacking: np.ndarray) -> None:
        """Take the staged state. Stacks start anew, except where `stacking` is set."""
        staged = self._staged
        self._lives[at], self._frame_number[at] = staged["lives"][at], staged["frame_number"][at]
        if np.count_nonzero(stacking):
            self._stack.push(at[stacking], staged["obs0"][at[stacking]])
        fresh = at[~stacking]
        self._stack.fill(fresh, staged["obs0"][fresh])
        self.look(at)

    def observe(self, at: Index, out: list[np.ndarray]) -> None:
        self._stack.read(at, out[0])

    def transition_info(self) -> dict[str, np.ndarray]:
        return {
            "executed_action": self._executed,
            "raw_reward": self._raw_reward,
            "game_over": self._game_over,
        }

    def state_info(self) -> dict[str, np.ndarray]:
        extras = {key: self.seen[key] for key in self._options.info_keys}
        return {"lives": self._lives, "frame_number": self._frame_number, **extras}

    def _end_games(self, slots: np.ndarray) -> None:
        self._ended[slots] = True
        self._ended_return[slots] = self._game_return[slots]
        self._ended_length[slots] = self._game_length[slots]

    def take_games(self, at: Index) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
        if not np.count_nonzero(self._ended[at]):
            return None
        ended = self._ended[at].copy()
        self._ended[at] = False
        return ended, np.where(ended, self._ended_return[at], 0), self._ended_length[at] * ended


def _action_codes(envs: list[m.Description], full: bool) -> list[int]:
    sets = {tuple(each.console.actions): each.name for each in envs if each.console}
    if full:
        return list(range(len(m.ACTION_MEANINGS)))
    if len(sets) > 1:
        raise UsageError(
            f"The games {sorted(sets.values())} have different action sets. Pass "
            "full_action_space=True to mix them."
        )
    return list(next(iter(sets)))
