"""Under `jit` and `lax.scan`, each `xla()` gives the bytes of plain stepping.

JAX's threads make later forks unsafe, but a pool forks only in its server.
"""

import contextlib

import jax
import numpy as np
import pytest
from helpers import assert_same, random_actions

from envwire.compat import envpool
from envwire.compat.ale import AtariVectorEnv


def scanned(step, handle, actions):
    return jax.jit(lambda *given: jax.lax.scan(step, *given))(handle, actions)[1]


def stacked(results):
    """As JAX holds them: in 32 bits."""
    return jax.tree.map(lambda *each: jax.numpy.asarray(np.stack(each)), *results)


@pytest.mark.parametrize("backend", ["cpu", "another"])
def test_a_scan_gives_a_pools_steps_across_games(make, monkeypatch, backend):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    pool = make("breakout", 3, envs_per_worker=2, max_episode_frames=400)
    actions = random_actions(pool, 120)
    pool.reset(seed=0)
    expected = [pool.step(each) for each in actions]
    pool.reset(seed=0)
    handle, _, _, step = pool.xla()
    *found, info = scanned(step, handle, actions)
    assert_same(found, stacked(each[:4] for each in expected))
    for key in ("lives", "frame_number", "raw_reward", "executed_action", "game_over"):
        assert_same(info[key], stacked(each[4][key] for each in expected))
    assert info["_game"].sum() == 3
    assert_same(info["game"]["l"][99], stacked([expected[99][4]["game"]["l"]])[0])


def test_sends_and_receives_keep_their_order_even_if_nothing_reads_them(make):
    pool = make("CartPole-v1", 4, batch_size=2)
    pool.reset(seed=0)
    plain = [pool.step([1, 1], [0, 2]) for _ in range(3)][-1][0]
    pool.reset(seed=0)
    handle, recv, send, step = pool.xla()

    @jax.jit
    def play(handle, ids):
        handle = recv(send(handle, ids * 0 + 1, ids))[0]
        return step(step(handle, ids * 0 + 1, ids)[0], ids * 0 + 1, ids)[1]

    obs, *_, info = play(handle, np.array([0, 2]))
    assert_same((obs, info["env_id"].tolist()), (plain, [0, 2]))


def test_a_refused_action_is_told_in_the_pools_words(make):
    pool = make("pong")
    pool.reset()
    handle, _, _, step = pool.xla()
    with pytest.raises(jax.errors.JaxRuntimeError, match="action 9 at position 0 is outside"):
        jax.block_until_ready(jax.jit(step)(handle, np.array([9])))


@pytest.mark.parametrize("face", ["gym", "dm"])
def test_envpools_faces_scan_as_they_step(ipc, face):
    keywords = {"num_envs": 2, "max_episode_steps": 20, "address": ipc}
    actions = np.random.default_rng(0).integers(4, size=(50, 2))
    with contextlib.ExitStack() as stack:
        plain, traced = (
            stack.enter_context(contextlib.closing(envpool.make("Breakout-v5", face, **keywords)))
            for _ in range(2)
        )
        plain.reset(), traced.reset()
        handle, _, _, step = traced.xla()
        assert_same(scanned(step, handle, actions), stacked([*map(plain.step, actions)]))


def test_ales_face_resets_and_scans_as_it_steps(ipc):
    with contextlib.closing(AtariVectorEnv("pong", 2, address=ipc)) as envs:
        actions = random_actions(envs, 20)
        first, expected = envs.reset(seed=3), [*map(envs.step, actions)]
        handle, reset, step = envs.xla()
        handle, found = jax.jit(reset)(handle, 3)
        assert_same(found, first)
        assert_same(scanned(step, handle, actions), stacked(expected))
