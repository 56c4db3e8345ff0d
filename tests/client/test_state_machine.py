"""Random steps, resets, clones and restores, against plain serial models."""

import copy

import gymnasium
import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from envwire import Snapshot

COUNT, MASK64 = 4, 2**64 - 1
LIVES, LENGTH = [3, 3, 2, 2, 2, 1, 1, 0], 7


class CartPoleModel:
    def __init__(self):
        self.env = gymnasium.make("CartPole-v1", max_episode_steps=4)

    def reset(self, seed, resume):
        self.obs, self.flags = self.env.reset(seed=seed)[0], (False, False)

    def step(self, action):
        self.obs, reward, *self.flags, _ = self.env.step(action)
        return reward, None


def splitmix(state):
    state = (state + 0x9E3779B97F4A7C15) & MASK64
    value = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 & MASK64
    value = (value ^ value >> 27) * 0x94D049BB133111EB & MASK64
    return state, value ^ value >> 31


class MockModel:
    """The mock under the Atari pipeline, one frame at a time. It observes its own RAM."""

    def reset(self, seed, resume):
        if seed is not None:
            self.stream, self.games = splitmix(seed)[1], -1
        if resume and self.flags[0] and self.steps < LENGTH:
            self.frames, window = self.frames + 4, [0] * 4
        else:
            self.games, self.steps, self.frames, self.score, window = self.games + 1, 0, 0, 0, []
        self.previous, self.flags = 0, (False, False)
        self.obs = np.array([self.ram(window)] * 3)

    def step(self, action):
        window = []
        for _ in range(4):
            self.stream, draw = splitmix(self.stream)
            self.previous = self.previous if draw <= 2**63 else action
            window.append(self.previous)
        self.steps, self.frames, self.score = (
            self.steps + 1,
            self.frames + 4,
            self.score + window[-1],
        )
        self.flags = (LIVES[self.steps] < LIVES[self.steps - 1], False)
        self.obs = np.array([*self.obs[1:], self.ram(window)])
        return window[-1], self.score if self.steps == LENGTH else None

    def ram(self, window):
        counts = np.array([self.games, self.steps, self.frames], "<u8").tobytes()
        return list(bytes(window).ljust(64, b"\xff") + counts.ljust(64, b"\0"))


MOCK = {
    "lives": LIVES,
    "episode_length": LENGTH,
    "echo": True,
    "life_loss": "continue",
    "sticky_p": 0.5,
    "obs_type": "ram",
    "frame_stack": 3,
}
seeds = st.sampled_from([0, 1, 2**63, MASK64]) | st.integers(0, MASK64)
subsets = st.lists(st.integers(0, COUNT - 1), unique=True)
masks = st.lists(st.booleans(), min_size=COUNT, max_size=COUNT)
moves = st.lists(st.integers(0, 1), min_size=COUNT, max_size=COUNT)


class Machine(RuleBasedStateMachine):
    def __init__(self, pool, model, mode):
        super().__init__()
        self.pool, self.mode, self.saved = pool, mode, []
        self.models = [model() for _ in range(COUNT)]

    def check(self, obs):
        assert np.array_equal(obs, [model.obs for model in self.models])

    def reset_models(self, slots, seeds=None, resume=False):
        for slot, seed in zip(slots, seeds or [None] * len(slots), strict=True):
            self.models[slot].reset(seed, resume)

    @initialize(seed=seeds)
    def begin(self, seed):
        self.reset_all(seed)

    @rule(seed=st.none() | seeds)
    def reset_all(self, seed):
        each = None if seed is None else [(seed + slot) & MASK64 for slot in range(COUNT)]
        self.reset_models(range(COUNT), each)
        self.check(self.pool.reset(seed=seed)[0])

    @rule(slots=subsets, given=st.none() | st.lists(seeds, min_size=COUNT, max_size=COUNT))
    def reset_indices(self, slots, given):
        given = given and given[: len(slots)]
        self.reset_models(slots, given)
        self.check(self.pool.reset_indices(slots, seeds=given)[0])

    @rule(mask=masks, as_done=st.booleans())
    def reset_by_mask(self, mask, as_done):
        self.reset_models(np.flatnonzero(mask), resume=as_done)
        pool = self.pool
        self.check(
            (pool.reset_done(mask) if as_done else pool.reset(options={"reset_mask": mask}))[0]
        )

    @rule()
    def reset_faulted(self):
        obs, info = self.pool.reset_faulted()
        assert info["reset_count"] == 0
        self.check(obs)

    @rule(sequence=st.lists(moves, min_size=1, max_size=6), slots=st.none() | subsets)
    def step(self, sequence, slots):
        chosen = range(COUNT) if slots is None else slots
        for actions in sequence:
            obs, rewards, *flags, info = self.pool.step(actions[: len(chosen)], slots)
            for row, slot in enumerate(chosen):
                model, reward, game = self.models[slot], 0, None
                if not any(model.flags):
                    reward, game = model.step(actions[row])
                elif self.mode != "Disabled":
                    model.reset(None, resume=True)
                assert (rewards[row], flags[0][row], flags[1][row]) == (reward, *model.flags)
                assert (
                    info["game"]["r"][row] if "game" in info and info["_game"][row] else None
                ) == game
                if any(model.flags) and self.mode == "SameStep":
                    assert np.array_equal(info["final_obs"][row], model.obs)
                    model.reset(None, resume=True)
                assert np.array_equal(obs[row], model.obs)

    @rule(sequence=st.lists(moves, min_size=1, max_size=4))
    def rollout(self, sequence):
        obs, rewards, *_ = self.pool.rollout(sequence)
        for actions, got in zip(sequence, rewards, strict=True):
            pairs = zip(self.models, actions, strict=True)
            assert got.tolist() == [0 if any(m.flags) else m.step(a)[0] for m, a in pairs]
        self.check(obs)

    @rule(slots=subsets)
    def clone(self, slots):
        for slot, snapshot in zip(slots, self.pool.clone_state(slots), strict=True):
            self.saved.append(
                (Snapshot.from_bytes(snapshot.to_bytes()), copy.deepcopy(self.models[slot]))
            )

    @precondition(lambda self: self.saved)
    @rule(slots=subsets, start=st.integers(0, 99))
    def restore(self, slots, start):
        picked = [self.saved[(start + offset) % len(self.saved)] for offset in range(len(slots))]
        for slot, (_, model) in zip(slots, picked, strict=True):
            self.models[slot] = copy.deepcopy(model)
        self.check(self.pool.restore_state([snapshot for snapshot, _ in picked], slots)[0])


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
@pytest.mark.parametrize(
    ("name", "options", "model"),
    [("mock", MOCK, MockModel), ("CartPole-v1", {"max_episode_steps": 4}, CartPoleModel)],
)
def test_the_pool_agrees_with_a_serial_model(make, name, options, model, mode):
    pool = make(name, COUNT, envs_per_worker=3, autoreset_mode=mode, **options)
    quick = settings(max_examples=25, stateful_step_count=25)
    run_state_machine_as_test(lambda: Machine(pool, model, mode), settings=quick)
