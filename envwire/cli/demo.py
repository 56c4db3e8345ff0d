"""`envwire demo`: plays Atari games at random, and checks that snapshots replay exactly."""

import time
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from envwire.protocol.errors import Error, UsageError, suggest

if TYPE_CHECKING:
    from envwire.client.pool import Pool

_CHECKED_STEPS = 50
_FILMED_ENVS = 16
# The limit on a GIF's length in seconds, times the number of games that it shows. ffmpeg holds all
# frames in memory to choose the palette, at 5 MB per game and second.
_GIF_GAME_SECONDS = 160


def demo(
    games: Annotated[
        list[str] | None, typer.Argument(help="Atari games, or paths of ROMs. Default: pong.")
    ] = None,
    num_envs: Annotated[
        int | None, typer.Option(help="How many games to play at once. Default: 4, or one each.")
    ] = None,
    seconds: Annotated[float, typer.Option(help="How long to play, and to film.")] = 6.0,
    video: Annotated[
        Path | None,
        typer.Option(help="Write the games, and what the agent sees, to this .mp4 or .gif."),
    ] = None,
) -> None:
    """Play games at random through a pool, and check that snapshots replay exactly."""
    from envwire.atari.games import roms
    from envwire.factory import make
    from envwire.protocol import checks, limits
    from envwire.workers.backends import names

    games = games or ["pong"]
    checks.number("--seconds", seconds, 0.001, 86_400)
    num_envs = max(4, len(games)) if num_envs is None else num_envs
    checks.integer("--num-envs", num_envs, len(games), limits.MAX_ENVS_PER_POOL)
    for game in games:
        if names.resolve(game).kind != "atari":
            raise UsageError(
                f"The demo plays Atari games, and {game!r:.80} is none."
                f"{suggest(game, roms.bundled_roms())} `envwire games` lists them."
            )
    if video is not None:
        _check_video(video, num_envs, seconds)
    listed = [games[env % len(games)] for env in range(num_envs)]
    options: dict[str, Any] = {"preset": "machado", "full_action_space": len(set(games)) > 1}
    with make(listed, seed=0, envs_per_worker="auto", **options) as pool:
        workers = len(set(pool.worker_pids))
        counts = Counter(listed)
        summary = ", ".join(f"{count} x {game}" for game, count in counts.items())
        print(f"Playing {summary} at random, in {workers} workers.")
        pool.action_space.seed(0)
        if video is not None:
            _film(pool, video, seconds)
        pool.reset()
        _play(pool, seconds)
        _check_snapshots(pool)


def _check_video(path: Path, num_envs: int, seconds: float) -> None:
    from envwire.trainer.evaluation.video import checked_path

    longest_s = _GIF_GAME_SECONDS / min(num_envs, _FILMED_ENVS)
    if checked_path(path).suffix.casefold() == ".gif" and seconds > longest_s:
        raise UsageError(
            f"A GIF of {num_envs} games holds at most {int(longest_s)} s. Lower --seconds or "
            "--num-envs, or write an .mp4."
        )


def _film(pool: "Pool", path: Path, seconds: float) -> None:
    """Record a video that plays at the games' real speed.

    This is separate from `_play`, so that filming does not lower the speed that `_play` measures.
    """
    from envwire.cli.mosaic import mosaic
    from envwire.trainer.evaluation.video import Video

    shown, fps = list(range(min(pool.num_envs, _FILMED_ENVS))), pool.metadata["render_fps"]
    frames = max(1, round(seconds * fps))
    pool.reset()
    with Video(path, fps) as film:
        for _ in range(frames):
            obs = pool.step(pool.action_space.sample())[0]
            film.add(mosaic(pool.render(shown), obs[shown]))
    print(f"Wrote {path}: {frames / fps:.1f} s of {len(shown)} games, with what the agent sees.")


def _play(pool: "Pool", seconds: float) -> None:
    """Step at random for `seconds`, and print the speed and the scores."""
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
    """Take snapshots and play on. Then restore them from bytes, and expect the same results."""
    import numpy as np

    from envwire.client.state.snapshot import Snapshot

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
