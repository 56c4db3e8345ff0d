"""Time the trainer on the CPU, in interleaved slices.

- `sb3` compares our PPO with Stable-Baselines3's, at CleanRL's settings.
- `overlap` trains with and without --overlap. The update is replaced by a sleep as long as the
  collection of a rollout, as if another device did the learning.
- `precision` trains in float32 and in bfloat16.
"""

import argparse
import contextlib
import dataclasses
import statistics
import time
from functools import partial

import torch

from envwire.bench.harness import figures
from envwire.bench.harness.slices import interleave, timed
from envwire.system import host
from envwire.trainer.ppo.start import start_ppo
from envwire.trainer.runs.plan import RunPlan
from envwire.trainer.runs.recipes import with_recipe
from envwire.trainer.runs.settings import settings_for
from envwire.training import FACTORY


def plan_for(env, recipe, **given):
    atari = FACTORY.is_atari(env)
    given, options = with_recipe(given | {"recipe": recipe}, {}, atari)
    return RunPlan(FACTORY, env, options, settings_for(given, atari, False), torch.device("cpu"))


def iterate(learner):
    before = learner.counters.steps
    learner.iterate()
    return learner.counters.steps - before


def sb3_ppo(plan, vec_env_cls):
    """Return Stable-Baselines3's PPO with the same envs, network and settings."""
    import ale_py  # noqa: F401  It registers the ids.
    from stable_baselines3 import PPO
    from stable_baselines3.common import env_util, vec_env

    settings, atari = plan.settings, FACTORY.is_atari(plan.env)
    maker = env_util.make_atari_env if atari else env_util.make_vec_env
    name = f"ale_py:{plan.env}" if atari else plan.env
    envs = maker(name, settings.num_envs, seed=0, vec_env_cls=getattr(vec_env, vec_env_cls))
    return PPO(
        "CnnPolicy" if atari else "MlpPolicy",
        vec_env.VecFrameStack(envs, 4) if atari else envs,
        learning_rate=settings.learning_rate,
        n_steps=settings.rollout_steps,
        batch_size=settings.num_envs * settings.rollout_steps // settings.minibatches,
        n_epochs=settings.epochs,
        clip_range=settings.clip,
        ent_coef=settings.entropy_weight,
        device="cpu",
    )


def learn(model):
    torch.set_num_threads(host.usable_cores())
    model.learn(steps := model.n_envs * model.n_steps, reset_num_timesteps=False)
    return steps


def beside_sb3(env, cleanup):
    plan, sides = plan_for(env, "cleanrl", precision="float32"), {}  # SB3's precision.
    for kind in ("DummyVecEnv", "SubprocVecEnv"):
        cleanup.callback((model := sb3_ppo(plan, kind)).env.close)
        sides[kind] = partial(learn, model)
    return sides | {"envwire": partial(iterate, cleanup.enter_context(start_ppo(plan))[0])}


def with_a_sleeping_learner(env, cleanup):
    plan, sides, pause = plan_for(env, "ram" if FACTORY.is_atari(env) else "cleanrl"), {}, []

    def sleep(_):
        time.sleep(statistics.median(pause or [0]))

    for name, overlap in {"in turn": False, "overlapped": True}.items():
        own = dataclasses.replace(
            plan, settings=dataclasses.replace(plan.settings, overlap=overlap)
        )
        learner, _ = cleanup.enter_context(start_ppo(own))
        learner._learn = sleep
        if not overlap:
            pause += [timed(partial(iterate, learner), 0).seconds for _ in range(15)]
        sides[name] = partial(iterate_several, learner)
    return sides


def in_each_precision(env, cleanup):
    plans = {name: plan_for(env, None, precision=name) for name in ("float32", "bfloat16")}
    return {
        name: partial(iterate, cleanup.enter_context(start_ppo(plan))[0])
        for name, plan in plans.items()
    }


def iterate_several(learner, iterations=6):
    """Run several iterations as one timed slice, and return their steps.

    With overlap, an iteration learns from one rollout while the next is collected.
    """
    return sum(iterate(learner) for _ in range(iterations))


def main():
    cases = {"sb3": beside_sb3, "overlap": with_a_sleeping_learner, "precision": in_each_precision}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=cases)
    parser.add_argument("--env", default="PongNoFrameskip-v4")
    parser.add_argument("--rounds", type=int, default=6)
    flags = parser.parse_args()
    with contextlib.ExitStack() as cleanup:
        sides = cases[flags.case](flags.env, cleanup)
        taken = interleave(
            {n: partial(timed, work, 0.5) for n, work in sides.items()}, flags.rounds
        )
    *others, ours = taken
    for name, slices in taken.items():
        print(f"{name}: {figures.rate(slices).value:,.0f} steps/s")
    for name in others:
        ratio = figures.ratio(taken[ours], taken[name])
        _, low, high = ratio
        print(f"{ours}: {ratio.value:.2f}x {name}, with a 95% interval of {low:.2f} to {high:.2f}")


if __name__ == "__main__":
    main()
