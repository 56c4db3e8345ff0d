"""Envs' infos cross in the mailbox, and come out as `SyncVectorEnv` batches them."""

import gymnasium
import numpy as np
import pytest
import sample_envs
from helpers import assert_same

from envwire.client.transport.worker_handle import WorkerHandle
from envwire.steppath.infos import InfoReader


def beside_sync(make, kinds, steps, **options):
    def env():
        return sample_envs.Informative(kinds)

    mode = options.get("autoreset_mode", "NextStep")
    pool = make(env, 5, address=None, envs_per_worker=3, **options)
    sync = gymnasium.vector.SyncVectorEnv([env] * 5, autoreset_mode=mode)
    pool.reset(seed=0), sync.reset(seed=0)
    for _ in range(steps):
        ours, theirs = (each.step(np.zeros(5, int))[-1] for each in (pool, sync))
        for info in (ours, ours.get("final_info", {})):
            info.pop("error_code", None), info.pop("_error_code", None)
        assert_same(ours, theirs)
        assert [*ours] == [*theirs] or mode == "SameStep"


@pytest.mark.parametrize("options", [{}, {"transport": "zmq"}, {"autoreset_mode": "SameStep"}])
def test_infos_of_any_changing_kinds_are_batched_as_gymnasium_does(make, options):
    beside_sync(make, [*sample_envs.INFO_KINDS], 150, **options)


@pytest.mark.parametrize("transport", ["auto", "zmq"])
def test_flat_infos_need_no_message_and_no_python_for_each_env(make, monkeypatch, transport):
    monkeypatch.delattr(WorkerHandle, "_accept_task_reply")
    monkeypatch.delattr(InfoReader, "info")
    beside_sync(make, ["numbers", "arrays", "none"], 60, transport=transport)
