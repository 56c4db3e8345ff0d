"""`envwire demo`."""

import time
from typing import TYPE_CHECKING, Annotated

import typer

from envwire.protocol.errors import Error, UsageError, suggest

if TYPE_CHECKING:
    from envwire.client.pool import Pool

_CHECKED_STEPS = 50


def demo(
    game: Annotated[str, typer.Argument(help="An Atari game, or a ROM's path.")] = "pong",
    num_envs: Annotated[int, typer.Option(help="How many games to play at once.")] = 4,
    seconds: Annotated[float, typer.Option(help="How long to play.")] = 6.0,
) -> None:
    """Play a game at random through a pool, and check that snapshots replay exactly."""
    from envwire.factory import make
    from envwire.protocol import checks, names

    checks.number("--seconds", seconds, 0.001, 86_400)
    if names.resolve(game).kind != "atari":
        raise UsageError(
            f"The demo plays Atari games, and {game!r:.80} is none."
            f"{suggest(game, names.bundled_roms())} `envwire games` lists them."
        )
    with make(game, num_envs, seed=0, envs_per_worker="auto", preset="machado") as pool:
        print(f"Playing {num_envs} x {game} at random, in {len(set(pool.worker_pids))} workers.")
        pool.action_space.seed(0)
        pool.reset()
        _play(pool, seconds)
        _check_snapshots(pool)


def _play(pool: "Pool", seconds: float) -> None:
    import numpy as np
    from rich import progress

    steps, elapsed, finished, scores = 0, 0.0, [], np.zeros(pool.num_envs)
    columns = progress.BarColumn(), progress.TaskProgressColumn(), "{task.description}"
    with progress.Progress(*columns) as bar:
        task = bar.add_task("", total=seconds)
        start = time.perf_counter()
        while elapsed < seconds:
            _, rewards, _, _, info = pool.step(pool.action_space.sample())
            scores += rewards
            if "game" in info:
                finished += info["game"]["r"][info["_game"]].tolist()
                scores[info["_game"]] = 0
            steps, elapsed = steps + pool.num_envs, time.perf_counter() - start
            bar.update(task, completed=elapsed, description=f"{steps / elapsed:,.0f} steps/s")
    print(f"Played {steps:,} steps in {elapsed:.1f} s: {steps / elapsed:,.0f} steps per second.")
    if finished:
        print(
            f"Finished games: {len(finished)}, mean score {np.mean(finished):.1f}, "
            f"best {max(finished):g}."
        )
    print("Scores of the games under way:", ", ".join(f"{score:g}" for score in scores))


def _check_snapshots(pool: "Pool") -> None:
    """Play on from a clone, restore it from its byte form, and play the same actions again."""
    import numpy as np

    from envwire.client.snapshot import Snapshot

    actions = [pool.action_space.sample() for _ in range(_CHECKED_STEPS)]
    saved = [snapshot.to_bytes() for snapshot in pool.clone_state()]
    first = [pool.step(each)[:4] for each in actions]
    pool.restore_state([Snapshot.from_bytes(data) for data in saved])
    for step, (each, expected) in enumerate(zip(actions, first, strict=True), start=1):
        if not all(map(np.array_equal, pool.step(each)[:4], expected)):
            raise Error(
                f"The clone/restore check failed: step {step} after the restore differs from the "
                "first time. This is a bug in envwire; please report it with the game's name."
            )
    print(
        f"Clone/restore check passed: {_CHECKED_STEPS} steps replayed byte for byte, from "
        f"snapshots of at most {max(map(len, saved)) / 1000:.1f} KB."
    )
