"""Results as tensors, and `TorchPool` under `torch.compile`.

tests/examples runs it with the default compiler.
"""

import pytest
import torch
from helpers import assert_same, random_actions

import envwire
from envwire.compat import torch as ours


@pytest.mark.parametrize("wrap", [torch.from_numpy, torch.from_dlpack])
def test_a_tensor_keeps_its_result_from_being_used_again(make, wrap):
    pools = [make("mock", 4, seed=0, echo=True, preprocess_at=at) for at in ("worker", "client")]
    assert_same(*(pool.reset() for pool in pools))
    kept = [[wrap(pool.step(a)[0]) for pool in pools] for a in random_actions(pools[0], 150)]
    pools[0].close()
    assert all(torch.equal(*pair) for pair in kept)


def two_steps(envs, actions):
    envs.step(actions)  # Nothing reads this one.
    return envs.step(actions)


def test_one_compiled_function_steps_several_pools_as_they_step_themselves(make):
    compiled = torch.compile(two_steps, fullgraph=True, backend="aot_eager")
    for env, actions in [("pong", torch.tensor([2, 3])), ("Pendulum-v1", torch.ones(2, 1))]:
        envs, plain = ours.TorchPool(make(env, 2, seed=0)), make(env, 2, seed=0)
        assert_same(envs.reset()[0].numpy(), plain.reset()[0])
        *found, info = compiled(envs, actions)
        assert_same([each.numpy() for each in found], two_steps(plain, actions.numpy())[:4])
        info["env_id"].zero_()
        assert envs.step(actions)[4]["env_id"].tolist() == [0, 1]


def test_torchs_cache_can_tell_apart_the_first_pools_of_two_runs(make, monkeypatch):
    graphs = []
    for dtype in ("uint8", "float32"):
        torch.compiler.reset()
        monkeypatch.setattr(ours, "_numbers", iter([0]))
        (envs := ours.TorchPool(make("pong", obs_dtype=dtype))).reset()
        compiled = torch.compile(two_steps, backend=lambda graph, _: graphs.append(graph) or graph)
        compiled(envs, torch.tensor([0]))
    assert graphs[0].code != graphs[1].code


@pytest.mark.parametrize(
    ("options", "told"),
    [({"copy": False}, "copy=False"), ({"layout": envwire.Layout(legal="ids")}, "legal='mask'")],
)
def test_results_that_torch_could_not_take_are_refused(make, options, told):
    with pytest.raises(envwire.UsageError, match=told):
        ours.TorchPool(make("pong", **options))
