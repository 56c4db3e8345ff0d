"""Lays out one frame of the demo's video: each game's screen, with its observation beside it."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

_GAME_GAP, _FRAME_GAP = 12, 2  # Pixels between games, and between the frames of one stack.
_BACKGROUND = 32  # A dark gray, out of 255.


def mosaic(screens: Sequence[np.ndarray], stacks: np.ndarray) -> np.ndarray:
    """Return an RGB picture of uint8 screens (H, W, 3) and their gray stacks (N, stack, h, w)."""
    tiles = []
    for screen, stack in zip(screens, stacks, strict=True):
        frames = _grid([frame[..., None] for frame in stack], _FRAME_GAP)
        tile = _blank(max(len(screen), len(frames)), screen.shape[1] + frames.shape[1])
        tile[: len(screen), : screen.shape[1]] = screen
        top = (len(tile) - len(frames)) // 2
        tile[top : top + len(frames), screen.shape[1] :] = frames
        tiles.append(tile)
    return _grid(tiles, _GAME_GAP)


def _grid(pictures: list[np.ndarray], gap: int) -> np.ndarray:
    """Place pictures in reading order, in cells that fit the largest."""
    columns = math.ceil(math.sqrt(len(pictures)))
    height, width = (gap + max(each.shape[axis] for each in pictures) for axis in (0, 1))
    canvas = _blank(gap + height * math.ceil(len(pictures) / columns), gap + width * columns)
    for place, picture in enumerate(pictures):
        top, left = gap + height * (place // columns), gap + width * (place % columns)
        canvas[top : top + picture.shape[0], left : left + picture.shape[1]] = picture
    return canvas


def _blank(height: int, width: int) -> np.ndarray:
    return np.full((height, width, 3), _BACKGROUND, np.uint8)
