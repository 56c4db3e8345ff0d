"""Writes a recording's episodes as a video, or as a Minari dataset."""

from __future__ import annotations

import contextlib
import itertools
import os
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

import envwire
from envwire.protocol import spaces
from envwire.protocol.errors import UsageError
from envwire.recording.reader import Recording
from envwire.system import extras
from envwire.trainer.evaluation.video import Video

Progress = Callable[[int], object]  # Is called with each number of steps that are done.

# With these settings, an Atari game's observation is its whole screen.
SCREENS: dict[str, Any] = {"obs_type": "pixels", "screen_size": None, "screen_rows": None}
SCREENS |= {"grayscale": False, "obs_dtype": "uint8", "frame_stack": 1}


def write_video(
    recording: Recording, index: int, path: str | os.PathLike[str], progress: Progress
) -> None:
    """Write a frame for each observation of an episode. Open an Atari recording with `SCREENS`."""
    playback, span = recording._playback, recording._spans[recording._index(index)]
    with Video(path, recording.settings["render_fps"] or 30) as video:
        for frames in playback.frames(playback.pieces(span), renders=playback.atari is None):
            for frame in frames.of(frames.span)[0]:
                video.add(frame)
                progress(1)


def write_minari(recording: Recording, dataset_id: str, env: Any, progress: Progress) -> None:
    """Create a dataset in Minari's local folder. `env` is the one given to `open_recording`."""
    extras.require("minari", "Exporting to Minari", "minari", "h5py")
    import minari
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_dataset import parse_dataset_id

    names = set(recording.settings["envs"])
    if recording.settings["seats"] or len(names) > 1 or not len(recording):
        raise UsageError("A Minari dataset needs episodes, all of one env that has one player.")
    try:
        parse_dataset_id(dataset_id)
    except (ValueError, TypeError):
        raise UsageError(f"A dataset's id is like 'pong/mine-v0', unlike {dataset_id!r}.") from None
    if dataset_id in minari.list_local_datasets():
        raise UsageError(f"Minari already has {dataset_id!r}. Choose another name or version.")

    episodes = recording.episodes()
    first = next(episodes)  # Playing checks that the env is the recording's, and safe to make.
    with contextlib.ExitStack() as undo, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="minari")  # It asks for an author and the like.
        with envwire.make_env(env or names.pop(), **recording._playback.make_keywords()) as like:
            dataset = minari.create_dataset_from_buffers(dataset_id, [], like, jpeg_encoding=False)
        undo.callback(minari.delete_dataset, dataset_id)
        for each in itertools.chain([first], episodes):
            leaves = map(
                np.ascontiguousarray, spaces.split(like.observation_space, each.observations)
            )
            arrays: Any = (each.actions, each.rewards, each.terminations, each.truncations)
            observations = spaces.join(like.observation_space, leaves)
            dataset.update_dataset_from_buffer(
                [EpisodeBuffer(None, None, None, observations, *arrays)]
            )
            progress(each.summary.length)
        undo.pop_all()
