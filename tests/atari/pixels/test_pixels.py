"""The numpy reduction against OpenCV, ALE's own screens, a slow reference, and the kernel."""

from __future__ import annotations

import functools
import itertools
import os
import subprocess
import sys
import tracemalloc
from dataclasses import dataclass

import cv2
import numpy as np
import pytest
from ale_py import ALEInterface, LoggerMode, roms
from hypothesis import given, settings
from hypothesis import strategies as st

from envwire.atari.pixels.reducer import make_reducer
from envwire.protocol.errors import UsageError
from envwire.protocol.reduction import COLORS, DTYPES, RESIZES, Reduction

GRAY = np.random.default_rng(0).permutation(256).astype(np.uint8)
RGB = np.random.default_rng(1).integers(0, 256, (256, 3), np.uint8)
ATARI = (210, 160)
SIZES = [
    *[(84, 84), (64, 64), (96, 96), (110, 84), (128, 128), None],
    *[(105, 80), (70, 80), (42, 32), (210, 160), (1, 1)],  # Whole ratios, at 210 rows.
    *[(224, 224), (168, 168), (250, 84)],  # An axis grows.
]
GAME_HEIGHTS = {
    "pong": 210,
    "breakout": 210,
    "seaquest": 210,
    "ms_pacman": 210,
    "enduro": 210,
    "carnival": 214,
    "pooyan": 220,
    "journey_escape": 230,
    "air_raid": 250,
}

both_paths = pytest.mark.parametrize("compiled", [False, True], ids=["numpy", "compiled"])
sides = st.integers(1, 12) | st.integers(1, 100) | st.sampled_from([160, 210, 511, 512])
shapes = st.tuples(sides, sides)


def allowed(*, color, resize, **others):
    """Pillow takes no unrounded gray."""
    return Reduction(
        color="opencv" if (color, resize) == ("luma", "pillow") else color, resize=resize, **others
    )


reductions = st.builds(
    allowed,
    size=st.none() | shapes,
    color=st.sampled_from(COLORS),
    resize=st.sampled_from(RESIZES),
    dtype=st.sampled_from(DTYPES),
)
seeded = settings(max_examples=100, deadline=None, derandomize=True, database=None)


@dataclass
class Recording:
    """The last two frames of consecutive steps, in each form that ALE gives them."""

    screens: np.ndarray
    rgb: np.ndarray
    gray: np.ndarray
    palettes: tuple[np.ndarray, np.ndarray]


@functools.cache
def record(game, steps=8):
    ALEInterface.setLoggerMode(LoggerMode.Error)
    ale = ALEInterface()
    ale.setInt("random_seed", 0)
    ale.loadROM(str(roms.get_rom_path(game)))
    rng, actions, frames = np.random.default_rng(0), ale.getMinimalActionSet(), []
    for frame in range(-300, 4 * steps):
        ale.act(actions[rng.integers(len(actions))])
        if frame >= 0 and frame % 4 >= 2:
            frames.append((ale.getScreen(), ale.getScreenRGB(), ale.getScreenGrayscale()))
    shape = (steps, 2, *ale.getScreenDims())
    screens, rgb, gray = (np.stack(kind) for kind in zip(*frames, strict=True))
    screens, rgb, gray = screens.reshape(shape), rgb.reshape(*shape, 3), gray.reshape(shape)
    rgb_palette, gray_palette = np.zeros((256, 3), np.uint8), np.zeros(256, np.uint8)
    rgb_palette[screens], gray_palette[screens] = rgb, gray
    return Recording(screens, rgb, gray, (rgb_palette, gray_palette))


def noise(shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (2, *shape), np.uint8)


def reduce_all(reduction, steps, compiled, palettes=(RGB, GRAY)):
    """Run one reducer over the steps, each into an array of its own that starts out wrong."""
    shape = steps[0].shape[1:]
    reducer = make_reducer(reduction, shape, *palettes, compiled=compiled)
    frames = np.full((len(steps), *reduction.shape(shape)), 171, reduction.dtype)
    for screens, out in zip(steps, frames, strict=True):
        reducer(screens, out)
    return frames


def reduce_once(reduction, screens, compiled, palettes=(RGB, GRAY)):
    return reduce_all(reduction, [screens], compiled, palettes)[0]


def with_opencv(reduction, rgb, gray):
    image = gray.max(axis=0) if reduction.color == "ale" else rgb.max(axis=0)
    if reduction.color == "opencv":
        image = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    height, width = reduction.size or image.shape[:2]
    return cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)


def luma(rgb):
    return rgb.max(axis=0) @ np.array([0.299, 0.587, 0.114])


def slow_bilinear(image, size):
    def neighbours(index, source, target):
        position = min(max((index + 0.5) * source / target - 0.5, 0), source - 1)
        return int(position), min(int(position) + 1, source - 1), position - int(position)

    out = np.empty(size)
    for y, x in np.ndindex(size):
        top, bottom, down = neighbours(y, image.shape[0], size[0])
        left, right, across = neighbours(x, image.shape[1], size[1])
        upper = image[top, left] * (1 - across) + image[top, right] * across
        lower = image[bottom, left] * (1 - across) + image[bottom, right] * across
        out[y, x] = upper * (1 - down) + lower * down
    return out


def assert_same(actual, expected, note=""):
    np.testing.assert_array_equal(actual, expected, err_msg=str(note), strict=True)


@both_paths
@pytest.mark.parametrize("game", GAME_HEIGHTS)
def test_area_is_opencv_on_real_games(game, compiled):
    played = record(game)
    assert played.screens.shape[2:] == (GAME_HEIGHTS[game], 160)
    assert (played.screens[0] != played.screens[-1]).any()
    cases = [Reduction(color="opencv"), Reduction(color="rgb")]
    for reduction in cases + [Reduction(size=size) for size in SIZES]:
        frames = reduce_all(reduction, played.screens, compiled, played.palettes)
        for frame, rgb, gray in zip(frames, played.rgb, played.gray, strict=True):
            assert_same(frame, with_opencv(reduction, rgb, gray), reduction)


@both_paths
@pytest.mark.parametrize("height", [210, 214, 220, 230, 250])
def test_area_is_opencv_on_noise(height, compiled):
    screens = noise((height, 160))
    rgb, gray = RGB[screens], GRAY[screens]
    for size, color in itertools.product(SIZES, ["ale", "rgb", "opencv"]):
        reduction = Reduction(size=size, color=color)
        expected = with_opencv(reduction, rgb, gray)
        assert_same(reduce_once(reduction, screens, compiled), expected, reduction)


@seeded
@given(shape=shapes, size=shapes, color=st.sampled_from(["ale", "rgb", "opencv"]))
def test_area_is_opencv_for_any_shape(shape, size, color):
    screens, reduction = noise(shape), Reduction(size=size, color=color)
    expected = with_opencv(reduction, RGB[screens], GRAY[screens])
    for compiled in (False, True):
        assert_same(reduce_once(reduction, screens, compiled), expected)


@both_paths
@pytest.mark.parametrize(
    ("shape", "size"),
    [
        ((512, 512), (1, 1)),  # The sum is too large for float32.
        ((196, 196), (4, 4)),  # In OpenCV's arithmetic, 49 is no whole ratio.
        ((512, 512), (511, 511)),  # The thinnest overlaps and the longest tables.
        ((1, 1), (512, 512)),
    ],
)
def test_area_is_opencv_at_the_extremes(shape, size, compiled):
    screens, reduction = noise(shape), Reduction(size=size, color="rgb")
    expected = with_opencv(reduction, RGB[screens], GRAY[screens])
    assert_same(reduce_once(reduction, screens, compiled), expected)


@both_paths
@pytest.mark.parametrize("size", [(84, 84), (105, 80), (224, 224)])
def test_float_area_is_the_bytes_divided_by_255(size, compiled):
    screens, reduction = noise(ATARI), Reduction(size=size, dtype="float32")
    expected = with_opencv(reduction, RGB[screens], GRAY[screens]).astype(np.float32) / 255
    assert_same(reduce_once(reduction, screens, compiled), expected)


@both_paths
@pytest.mark.parametrize("size", [(84, 84), (105, 80), (224, 224)])
def test_luma_area_is_opencv_on_floats(size, compiled):
    screens, reduction = noise(ATARI), Reduction(size=size, color="luma", dtype="float32")
    expected = cv2.resize(luma(RGB[screens]), size[::-1], interpolation=cv2.INTER_AREA) / 255
    assert np.abs(reduce_once(reduction, screens, compiled) - expected).max() < 1e-5


@both_paths
@pytest.mark.parametrize(
    ("shape", "size"),
    [(ATARI, (84, 84)), ((250, 160), (64, 96)), ((5, 7), (40, 33)), ((1, 1), (3, 2))],
)
def test_luma_bilinear_follows_the_formula(shape, size, compiled):
    screens = noise(shape)
    expected = slow_bilinear(luma(RGB[screens]), size)
    floats, whole = (
        reduce_once(
            Reduction(size=size, color="luma", resize="bilinear", dtype=dtype), screens, compiled
        )
        for dtype in ("float32", "uint8")
    )
    assert np.abs(floats - expected / 255).max() < 1e-5
    assert np.abs(whole - expected).max() < 0.5 + 255e-5


@both_paths
def test_luma_bilinear_follows_the_formula_on_a_real_game(compiled):
    played = record("seaquest")
    reduction = Reduction(color="luma", resize="bilinear", dtype="float32")
    frames = reduce_all(reduction, played.screens, compiled, played.palettes)
    assert np.abs(frames[-1] - slow_bilinear(luma(played.rgb[-1]), (84, 84)) / 255).max() < 1e-5


@both_paths
@pytest.mark.parametrize("resize", RESIZES)
def test_white_never_exceeds_one(resize, compiled):
    white = np.full((256, 3), 255, np.uint8), np.full(256, 255, np.uint8)
    for size in SIZES:
        reduction = allowed(size=size, color="luma", resize=resize, dtype="float32")
        frame = reduce_once(reduction, noise(ATARI), compiled, white)
        assert 1 - 1e-5 < frame.min() <= frame.max() <= 1


@pytest.mark.parametrize("size", [(84, 84), (105, 80), (168, 168), None])
def test_both_paths_give_the_same_bytes_for_every_option(size):
    steps = [noise(ATARI), *record("ms_pacman").screens[:3]]
    for color, resize, dtype in itertools.product(COLORS, RESIZES, DTYPES):
        reduction = allowed(size=size, color=color, resize=resize, dtype=dtype)
        plain, fast = (reduce_all(reduction, steps, compiled) for compiled in (False, True))
        assert plain.tobytes() == fast.tobytes(), reduction


@seeded
@given(reduction=reductions, shape=shapes, seed=st.integers(0, 1000))
def test_the_result_depends_on_neither_earlier_calls_nor_the_path(reduction, shape, seed):
    rng = np.random.default_rng(seed)
    still = noise(shape, seed)[[0, 0]]
    steps = [np.zeros_like(still), still]
    for frames in ([0], [1], [0, 1], [], [0]):  # Each edit also takes back the one before.
        edited = still.copy()
        for y, x in [(-1, -1), *rng.integers(0, shape, (3, 2))]:
            edited[frames, y, x] = rng.integers(256)
        steps.append(edited)
    fresh = np.stack([reduce_once(reduction, screens, compiled=True) for screens in steps])
    for compiled in (False, True):
        assert reduce_all(reduction, steps, compiled).tobytes() == fresh.tobytes()


@both_paths
@pytest.mark.parametrize("frames", [[0], [1], [0, 1]])
def test_one_changed_pixel_is_noticed_in_every_row_and_column(frames, compiled):
    steps = np.zeros((210, 2, *ATARI), np.uint8)
    for y, screens in enumerate(steps):
        screens[frames, y * 11 % 210, y * 37 % 160] = 255
    gray = np.arange(256, dtype=np.uint8)
    expected = np.stack([with_opencv(Reduction(), None, screens) for screens in steps])
    assert_same(reduce_all(Reduction(), steps, compiled, (RGB, gray)), expected)


@both_paths
def test_the_reducer_keeps_none_of_the_callers_arrays(compiled):
    gray, screens, out = GRAY.copy(), noise(ATARI), np.empty((84, 84), np.uint8)
    reducer = make_reducer(Reduction(), ATARI, RGB, gray, compiled=compiled)
    gray[:] = 0
    for seed in (1, 1, 2):
        screens[:], out[:] = noise(ATARI, seed), 0
        reducer(screens, out)
        assert_same(out, with_opencv(Reduction(), None, GRAY[screens]))


@both_paths
def test_screens_may_be_read_only_and_unaligned(compiled):
    screens = noise(ATARI)
    received = np.frombuffer(b"x" + screens.tobytes(), np.uint8, offset=1).reshape(screens.shape)
    expected = with_opencv(Reduction(), None, GRAY[screens])
    assert_same(reduce_once(Reduction(), received, compiled), expected)


@both_paths
def test_equal_reducers_share_their_tables(compiled):
    reducers = [make_reducer(Reduction(), ATARI, RGB, GRAY, compiled=compiled)]
    tracemalloc.start()
    try:
        for _ in range(64):
            reducers.append(make_reducer(Reduction(), ATARI, RGB.copy(), GRAY, compiled=compiled))
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held / 64 < (50_000 if compiled else 160_000)


@both_paths
def test_arrays_that_do_not_fit_are_refused(compiled):
    reducer = make_reducer(Reduction(), ATARI, RGB, GRAY, compiled=compiled)
    screens, out = noise(ATARI), np.zeros((84, 84), np.uint8)
    for bad in (screens[:1], screens[0], noise((209, 160)), screens.view("i1"), screens[::-1]):
        with pytest.raises(UsageError, match=r"C-contiguous uint8 array shaped \(2, 210, 160\)"):
            reducer(bad, out)
    for bad in (out[:83], out[None], out.astype(np.float32)):
        with pytest.raises(UsageError, match=r"uint8 array shaped \(84, 84\)"):
            reducer(screens, bad)
    assert not out.any()


@pytest.mark.parametrize(
    ("shape", "rgb", "gray", "message"),
    [
        ((513, 160), RGB, GRAY, "screen shape"),
        ((210, 0), RGB, GRAY, "screen shape"),
        (ATARI, RGB[:128], GRAY, "rgb_palette"),
        (ATARI, RGB, GRAY.astype(int), "gray_palette"),
    ],
)
def test_bad_screen_shapes_and_palettes_are_refused(shape, rgb, gray, message):
    with pytest.raises(UsageError, match=message):
        make_reducer(Reduction(), shape, rgb, gray)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *[({"size": size}, "1 to 512") for size in [(0, 84), (84, 513), (-1, 1)]],
        *[({"size": size}, "two integers") for size in [84, "84", [84], (8.0, 8), (True, 1)]],
        ({"color": "lumma"}, "Did you mean 'luma'"),
        ({"color": ["ale"]}, "one of the strings"),
        ({"resize": "nearest"}, "'area', 'bilinear'"),
        ({"dtype": np.dtype("uint8")}, "one of the strings"),
    ],
)
def test_bad_options_are_refused_with_a_remedy(options, message):
    with pytest.raises(UsageError, match=message):
        Reduction(**options)


def test_a_size_from_the_wire_becomes_a_tuple():
    assert {Reduction(size=[64, np.int64(96)])} == {Reduction(size=(64, 96))}


def test_shape_follows_size_and_color():
    assert Reduction(size=(64, 96)).shape(ATARI) == (64, 96)
    assert Reduction(size=None, color="rgb").shape((250, 160)) == (250, 160, 3)


CHILD = """
import sys
import numpy as np
{before}
from envwire.atari.pixels.reducer import Reduction, UsageError, make_reducer, warm_up

assert sys.modules.get("llvmlite") is None
warm_up()
gray = np.arange(256, dtype=np.uint8)
arguments = Reduction(size=(1, 1)), (1, 2), np.zeros((256, 3), np.uint8), gray
out = np.zeros((1, 1), np.uint8)
make_reducer(*arguments)(np.array([[[10, 0]], [[0, 30]]], np.uint8), out)
print(out.item(), "compiled" if "envwire.atari.pixels.kernel" in sys.modules else "numpy")
{after}
"""


def run_child(before="", after="", **variables):
    done = subprocess.run(
        [sys.executable, "-c", CHILD.format(before=before, after=after)],
        env={**os.environ, "ENVWIRE_NO_COMPILE": "0", **variables},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_numpy_serves_when_llvmlite_cannot_be_imported():
    insist = "try: make_reducer(*arguments, compiled=True)\nexcept UsageError as e: print(e)"
    result, refusal = run_child(before="sys.modules['llvmlite'] = None", after=insist)
    assert result == "20 numpy"
    assert "needs llvmlite" in refusal


def test_numpy_serves_when_compiling_is_turned_off():
    assert run_child(ENVWIRE_NO_COMPILE="1") == ["20 numpy"]


def test_the_kernel_compiles_without_a_writable_cache(tmp_path):
    # Root may write to any folder, but nobody can make one inside a file.
    (tmp_path / "file").touch()
    assert run_child(XDG_CACHE_HOME=str(tmp_path / "file" / "cache")) == ["20 compiled"]
