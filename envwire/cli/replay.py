"""`envwire replay`: describes, verifies and exports a recording."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

if TYPE_CHECKING:
    from envwire.recording.reader import Recording


def replay(
    path: Annotated[Path, Argument(help="A file from make(record=...) or train --record.")],
    verify: Annotated[bool, Option(help="Play all of it again, and check every score.")] = True,
    emulator: Annotated[str, Option(help="What plays Atari games: console or ale.")] = "console",
    video: Annotated[Path | None, Option(help="Write an episode to this .mp4 or .gif.")] = None,
    episode: Annotated[
        int | None, Option(help="The video's episode, from 0. Default: the best.")
    ] = None,
    minari: Annotated[
        str | None, Option(help="Export to a Minari dataset with this id, such as pong/mine-v0.")
    ] = None,
    env: Annotated[
        str | None, Option(help="The env or the ROM's path, if the stored name does not find it.")
    ] = None,
    rom_dir: Annotated[Path | None, Option(help="A folder in which to look for ROMs.")] = None,
) -> None:
    """Summarise a recording, verify its scores, and write a video or a Minari dataset of it."""
    from envwire.recording import exports
    from envwire.recording.reader import open_recording

    reopen = functools.partial(open_recording, path, emulator=emulator, env=env, rom_dir=rom_dir)
    recording = reopen()
    print(*_summary(recording), sep="\n", flush=True)
    if video is not None:
        if episode is None:
            best = max(recording.summaries, key=lambda each: each.score, default=None)
            episode = best.index if best else 0
        screens = reopen(**exports.SCREENS) if recording.settings["atari"] else recording
        with _bar("Video", recording.summaries[screens._index(episode)].length + 1) as progress:
            exports.write_video(screens, episode, video, progress)
        print(f"Wrote episode {episode} to {str(video)!r}.")
    if minari is not None:
        with _bar("Exporting", recording.steps) as progress:
            exports.write_minari(recording, minari, env, progress)
        print(f"Wrote the Minari dataset {minari!r}.")
    if verify:
        with _bar("Verifying", recording.steps + len(recording)) as progress:
            recording.verify(progress)
        place = f" with emulator={emulator}" if recording.settings["atari"] else ""
        print(f"Verified{place}: all {len(recording):,} episodes have their recorded scores.")


def _summary(recording: "Recording") -> Iterator[str]:
    import numpy as np

    size, envs = recording._entries.nbytes, len(recording.settings["envs"])
    yield (
        f"{len(recording):,} episodes and {recording.steps:,} steps of {envs:,} envs, in {size:,} "
        f"bytes ({size / max(recording.steps, 1):.2f} a step)."
    )
    if not recording.complete:
        yield "The pool was not closed, so its last seconds may be missing."
    finished: dict[str, list[Any]] = collections.defaultdict(list)
    for each in recording.summaries:
        finished[each.name] += [each] * each.finished
    for name, episodes in finished.items():
        line = f"{name!r}: {len(episodes):,} finished"
        if episodes:
            scores = np.array([each.score for each in episodes])
            mean, least, most = (
                f(scores, axis=0).round(2).tolist() for f in (np.mean, np.min, np.max)
            )
            length = np.mean([each.length for each in episodes])
            line += f", with a mean score of {mean} ({least} to {most}) in {length:,.0f} steps"
        yield line + "."
    if recording.settings["atari"] and (
        stored := sum(not e.from_seed for e in recording.summaries)
    ):
        yield f"{stored:,} episodes rest on a stored state, as after a restore or a RAM edit."


@contextlib.contextmanager
def _bar(label: str, total: int) -> Iterator[Callable[[int], Any]]:
    """Show a progress bar on a terminal, and yield the function that advances it."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        yield functools.partial(bar.advance, bar.add_task(label, total=total))
