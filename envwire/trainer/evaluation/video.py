"""Writes frames to a video file."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from envwire.protocol import checks
from envwire.protocol.errors import Error, UsageError
from envwire.system.extras import require
from envwire.system.files import check_writable, write_atomically
from envwire.system.folders import user_folder

# Video players expect H.264 with 4:2:0 chroma, which needs an even width and height.
_ENCODINGS: dict[str, dict[str, Any]] = {
    ".mp4": {"codec": "libx264", "quality": 8, "macro_block_size": 2},
    ".gif": {"codec": "gif", "pix_fmt_out": "pal8", "quality": None, "macro_block_size": 1},
}
# ffmpeg filters that choose a GIF's 256 colors from the video itself.
_PALETTE = ["-vf", "split[a][b];[a]palettegen[p];[b][p]paletteuse=dither=none"]


def checked_path(path: str | os.PathLike[str]) -> Path:
    """Check that a video can be written to `path`, before any time is spent on playing."""
    target = checks.path("The video", path)
    if target.suffix.casefold() not in _ENCODINGS:
        raise UsageError(f"A video's name ends in .mp4 or .gif, unlike {os.fspath(path)!r}.")
    check_writable(path)
    require("video", "Writing a video", "imageio_ffmpeg")
    return target


class Video:
    """A video being written. The file appears only when the `with` block ends without an error."""

    def __init__(self, path: str | os.PathLike[str], fps: float) -> None:
        self._path, self._fps = checked_path(path), fps
        self._suffix = self._path.suffix.casefold()
        # ffmpeg gives a special meaning to file names such as "rtp:..." or "%d". So it writes to a
        # temporary file with a plain name, which `__exit__` copies to `path`.
        self._folder = tempfile.TemporaryDirectory(prefix="video-", dir=user_folder())
        self._draft = Path(self._folder.name, "draft" + self._suffix)
        self._writer: Any = None

    def add(self, frame: Any) -> None:
        """Append an RGB frame, uint8 (height, width, 3)."""
        is_bytes = isinstance(frame, np.ndarray) and frame.dtype == np.uint8
        if not (is_bytes and frame.shape[2:] == (3,)):
            raise UsageError("A video needs RGB frames. Use an env that renders 'rgb_array'.")
        height, width = frame.shape[:2]
        frame = np.pad(frame, [(0, height % 2), (0, width % 2), (0, 0)], mode="edge")
        try:
            if self._writer is None:
                import imageio_ffmpeg  # type: ignore[import-untyped]

                self._writer = imageio_ffmpeg.write_frames(
                    str(self._draft),
                    frame.shape[1::-1],
                    fps=self._fps,
                    ffmpeg_log_level="error",
                    output_params=list(_PALETTE) if self._suffix == ".gif" else None,
                    **_ENCODINGS[self._suffix],
                )
                self._writer.send(None)
            self._writer.send(np.ascontiguousarray(frame))
        except (OSError, RuntimeError) as error:
            raise Error(f"ffmpeg could not write the video: {error!r:.300}") from None

    def __enter__(self) -> Video:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._folder:
            if self._writer is not None:
                self._writer.close()
                if kind is None:
                    write_atomically(self._path, self._draft.read_bytes())
