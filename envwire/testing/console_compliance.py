"""A pytest suite with the additional protocol rules for Atari envs: the games and their mock."""

from __future__ import annotations

import numpy as np

from envwire.atari.pixels.reducer import make_reducer
from envwire.protocol import limits
from envwire.protocol import messages as m
from envwire.protocol.errors import ErrorCode
from envwire.protocol.reduction import Reduction
from envwire.testing.compliance import WorkerCompliance
from envwire.testing.probe import FRAMES, Probe


def _step(*codes: int) -> m.Step:
    """Build a `Step` of env 0 that plays one frame for each ALE action code."""
    return m.Step(envs=[0], actions=[np.array([codes], np.uint8)])


def _start(worker: Probe) -> int:
    """Reset, and return the frame number: some games play frames of their own in a reset."""
    worker.reset(0)
    return int(worker.field("frame_number"))


def _console(worker: Probe) -> m.AtariInfo:
    console = worker.schema.envs[0].console
    assert console is not None
    return console


class ConsoleCompliance(WorkerCompliance):
    """`WorkerCompliance`, plus the rules for a worker that hosts Atari envs.

    Subclass it in the same way. The game must last at least 100 frames.
    """

    def test_action_meanings_name_the_minimal_set(self, worker: Probe) -> None:
        console = _console(worker)
        assert console.action_meanings == [m.ACTION_MEANINGS[code] for code in console.actions]

    def test_step_plays_one_frame_per_code_and_reports_the_last(self, worker: Probe) -> None:
        start = _start(worker)
        worker.ask(_step(0, 1, 17, m.NO_FRAME, m.NO_FRAME))
        assert (worker.field("frame_number"), worker.field("action")) == (start + 3, 17)

    def test_step_needs_frames_within_the_limit_and_padding_last(self, worker: Probe) -> None:
        too_many = [0] * (limits.MAX_FRAMES_PER_STEP + 1)
        with worker.expect_unchanged():
            for codes in ([], [m.NO_FRAME], [m.NO_FRAME, 0], too_many):
                assert worker.refusal(_step(*codes)) == ErrorCode.BAD_REQUEST

    def test_step_of_one_frame_shows_it_twice(self, worker: Probe) -> None:
        worker.reset(0)
        for _ in range(20):
            worker.ask(_step(3))
            np.testing.assert_array_equal(*worker.field("obs0")[0])

    def test_frame_cap_truncates_in_the_middle_of_a_step(self, worker: Probe) -> None:
        cap = _start(worker) + FRAMES + 1
        worker.open(max_episode_frames=cap)
        worker.reset(0)
        worker.play(2)
        assert (worker.field("truncated"), worker.field("frame_number")) == (True, cap)

    def test_reset_plays_its_prologue_and_shows_one_frame(self, worker: Probe) -> None:
        start = _start(worker)
        worker.reset(0, prologue=np.array([[0, 0, 1], [0, m.NO_FRAME, m.NO_FRAME]], np.uint8))
        assert worker.rows.fields["frame_number"].tolist() == [start + 3, start + 1]
        np.testing.assert_array_equal(*worker.field("obs0")[0])

    def test_keep_game_goes_on_unless_there_is_a_seed(self, worker: Probe) -> None:
        start = _start(worker)
        worker.ask(worker.step_request())
        worker.ask(m.Reset(envs=[0, 1], seeds=[None, 0], keep_game=[True, True]))
        assert worker.rows.fields["frame_number"].tolist() == [start + FRAMES, start]

    def test_render_and_screen_show_the_last_frame_in_rgb(self, unopened: Probe) -> None:
        self._require(unopened, "render")
        unopened.open(extras=["screen"])
        unopened.reset(0)
        unopened.play(20)
        shown = _console(unopened).rgb_palette[unopened.field("obs0")[0, 1]]
        np.testing.assert_array_equal(unopened.field("screen"), shown)
        np.testing.assert_array_equal(unopened.ask(m.Render(envs=[0])).values[0], shown)

    def test_ram_is_the_same_as_observation_and_as_extra(self, unopened: Probe) -> None:
        unopened.open(observe="ram", extras=["ram"])
        unopened.reset(0)
        unopened.play()
        np.testing.assert_array_equal(unopened.field("obs0")[0], unopened.field("ram"))

    def test_reduced_frame_is_the_reduction_of_the_two_screens(self, worker: Probe) -> None:
        self._require(worker, "reduce")
        worker.reset(0)
        worker.play(20)
        screens, console = worker.field("obs0")[0], _console(worker)
        worker.open(observe="reduced", reduction={"size": [84, 84]})
        worker.reset(0)
        worker.play(20)
        palettes, expected = (console.rgb_palette, console.gray_palette), np.empty((84, 84), "u1")
        make_reducer(Reduction(), screens.shape[1:], *palettes, compiled=False)(screens, expected)
        np.testing.assert_array_equal(worker.field("obs0")[0], expected)
