"""The objects that users may have pickled, and a use of each after it is loaded again.

A pickle names the module of each class, so moving or renaming a public class can break it.

At a release, store its pickles for the tests with `PYTHONPATH=scripts python -m compat.pickles
tests/compatibility/released_pickles/VERSION`. Keep those of earlier releases.
"""

import functools
import json
import pickle
import pkgutil
import sys
from pathlib import Path

import cloudpickle
import gymnasium

import envwire
import envwire.compat.gymnasium
import envwire.testing
from compat.envs import counter_class
from compat.fingerprints import fingerprint
from compat.play import play, play_multi_agent
from envwire.protocol import errors

_MULTI_AGENT = {"policies": [0, 1, 0], "shuffle_seats": True, "episode_length": 2, "seed": 0}


def snapshots():
    taken = {}
    for env in ("pong", "mock", "CartPole-v1"):
        # A small screen keeps the stored pickle small.
        options = {} if env == "CartPole-v1" else {"screen_size": 12}
        with envwire.make(env, seed=0, **options) as pool:
            pool.reset()
            play(pool, 8)
            taken[env] = pool.clone_state()[0], options
    return taken


def use_snapshots(taken):
    observed = {}
    for env, (snapshot, options) in taken.items():
        with envwire.make(env, 2, seed=1, **options) as pool:
            restored = pool.restore_state([snapshot, snapshot.from_bytes(snapshot.to_bytes())])
            observed[env] = {"snapshot": snapshot, "restore": restored, "steps": play(pool, 40)}
    return observed


def buffers():
    layout = envwire.Layout(legal="ids", debug=True)
    with envwire.make("CartPole-v1", 2, seed=0, layout=layout) as pool:
        out = pool.buffers()
        pool.reset(out=out)
    return layout, out


def use_buffers(stored):
    layout, out = stored
    observed = {"layout": layout, "loaded": fingerprint(out)}
    with envwire.make("CartPole-v1", 2, seed=1, layout=layout) as pool:
        pool.reset(out=out)
    return observed | {"obs": out.obs, "legal_ids": out.legal_ids}


def multi_agent():
    with envwire.make_multi_agent("mock", 2, **_MULTI_AGENT) as pool:
        batches = play_multi_agent(pool, pool.reset(), 3)
        assert any(batch.games for batch in batches)
        return batches, pool.clone_state(), pool.swap(1, version=1), pool.lineup


def use_multi_agent(stored):
    batches, taken, swap, lineup = stored
    names = (
        "num_rows",
        "num_policies",
        "groups",
        "env",
        "policy",
        "group",
        "seat",
        "row",
        "slices",
    )
    maps = {name: getattr(lineup, name) for name in names}
    maps |= {"rows": lineup.rows(0, 1), "envs_of": lineup.envs_of(1)}
    with envwire.make_multi_agent("mock", 2, **_MULTI_AGENT) as pool:
        steps = play_multi_agent(pool, pool.restore_state(taken), 6)
    return {"batches": batches, "swap": swap, "lineup": maps, "steps": steps}


def results():
    with envwire.open_batches("CartPole-v1", 2, seed=0) as batches, batches.take() as batch:
        data = pickle.loads(
            pickle.dumps(batch.arrays())
        )  # A copy: the slot is reused after this block.
    return {"batch": data, "evaluation": envwire.evaluate(None, "CartPole-v1", 2)}


def use_results(stored):
    return stored


def exceptions():
    kinds = [each for each in vars(errors).values() if isinstance(each, type)]
    made = [kind("An example.") for kind in kinds if issubclass(kind, Exception)]
    made.append(envwire.WorkerError("Env 1 died.", envwire.ErrorCode.CRASH, [1], "A traceback."))
    return [*made, envwire.ProtocolError("An example.", request_id=7)]


def use_exceptions(made):
    observed = {}
    for index, error in enumerate(made):
        name = type(error).__name__
        observed[f"{index} {name}"] = vars(error) | {
            "text": str(error),
            "is today's class": type(error) is getattr(errors, name),
        }
    return observed


def sb3_exception():
    from envwire.compat import sb3  # Only this pickle needs torch.

    env = sb3.VecEnv("mock")
    try:
        env.get_attr("nothing")
    except AttributeError as error:
        return error
    finally:
        env.close()


def use_sb3_exception(error):
    return {"text": str(error), "is today's class": type(error) is type(sb3_exception())}


def references():
    """Return every public function and class, and one method, keyed by their public names."""
    names = [
        f"{home.__name__}:{name}" for home in (envwire, envwire.testing) for name in home.__all__
    ]
    names += ["envwire.compat.envpool:make", "envwire:Pool.step"]
    return {name: pkgutil.resolve_name(name) for name in names}


def use_references(stored):
    return {name: each == pkgutil.resolve_name(name) for name, each in stored.items()}


def factories():
    counter = counter_class()
    spec = gymnasium.spec("envwire/CartPole-v1")
    return {
        "partial": functools.partial(envwire.make, "mock", 2, episode_length=3),
        "Gymnasium spec": functools.partial(gymnasium.make_vec, spec, 2),
        "CloneableEnv": functools.partial(envwire.make, counter, 2),
    }


def use_factories(stored):
    observed = {
        "is a CloneableEnv": issubclass(stored["CloneableEnv"].args[0], envwire.CloneableEnv)
    }
    for name, make in stored.items():
        with make() as pool:
            observed[name] = (
                pool.reset(seed=0),
                play(pool, 5),
                pool.restore_state(pool.clone_state()),
            )
    return observed


# For each pickle: the function that makes its content, and the function that uses the content.
PICKLES = {
    "snapshots": (snapshots, use_snapshots),
    "buffers": (buffers, use_buffers),
    "multi_agent": (multi_agent, use_multi_agent),
    "results": (results, use_results),
    "exceptions": (exceptions, use_exceptions),
    "sb3_exception": (sb3_exception, use_sb3_exception),
    "references": (references, use_references),
    "factories": (factories, use_factories),
}


def write(name, folder):
    make, _ = PICKLES[name]
    (folder / f"{name}.pickle").write_bytes(cloudpickle.dumps(make()))


def resume(name, folder):
    _, use = PICKLES[name]
    return use(pickle.loads((folder / f"{name}.pickle").read_bytes()))


def store(folder):
    """Write each pickle, and beside it the fingerprint of this version's results from it."""
    folder.mkdir(parents=True)
    for name in PICKLES:
        write(name, folder)
        observed = json.dumps(fingerprint(resume(name, folder)), indent=2)
        (folder / f"{name}.json").write_text(observed + "\n")


if __name__ == "__main__":
    store(Path(sys.argv[1]))
