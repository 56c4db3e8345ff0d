"""The names and bytes that released peers depend on. Add to these; never change them."""

import dataclasses

import numpy as np
import pytest

from envwire.protocol import codec
from envwire.protocol import messages as m

MESSAGES = {
    "Hello": (m.Hello, ["version"]),
    "Welcome": (
        m.Welcome,
        ["version", "role", "software", "capabilities", "cores", "pid", "env", "env_id"],
    ),
    "Open": (
        m.Open,
        [
            "envs",
            "observe",
            "reduction",
            "extras",
            "frame_actions",
            "max_episode_frames",
            "illegal_action",
            "deltas",
            "emulator",
            *("mailbox", "conventions", "objects", "threads"),
        ],
    ),
    "Opened": (
        m.Opened,
        [
            "envs",
            "observation_space",
            "action_space",
            "fields",
            "row_bytes",
            "seats",
            "action_meta_size",
            "seat_names",
            *("mailbox", "branches", "threads", "traits", "checkpoints"),
            *("emulator", "machine_code", "fallback_reason"),
        ],
    ),
    "Share": (m.Share, ["mailbox", "frames", "remote"]),
    "Tasks": (m.Tasks, []),
    "Attach": (
        m.Attach,
        [
            *("number", "first_slot", "depth", "zero_padded"),
            *("in_history", "in_batch", "batch_bytes", "batch_rows", "row_offsets", "ragged"),
        ],
    ),
    "Branch": (
        m.Branch,
        ["envs", "memory", "sources", "targets", "playing", "actions", "life_loss_floor"],
    ),
    "Reset": (
        m.Reset,
        ["envs", "seeds", "options", "prologue", "keep_game", "pool_prologue"],
    ),
    "Step": (m.Step, ["envs", "actions"]),
    "Rollout": (m.Rollout, ["envs", "actions", "life_loss_floor"]),
    "CloneState": (m.CloneState, ["envs", "checkpoint", "keep"]),
    "Commit": (m.Commit, ["checkpoint"]),
    "RestoreState": (m.RestoreState, ["envs", "states", "seeds", "blind"]),
    "Render": (m.Render, ["envs"]),
    "Call": (m.Call, ["envs", "name", "args", "kwargs"]),
    "SetAttr": (m.SetAttr, ["envs", "name", "values"]),
    "GetRam": (m.GetRam, ["envs"]),
    "SetRam": (m.SetRam, ["envs", "addresses", "values", "hold"]),
    "Ping": (m.Ping, []),
    "Close": (m.Close, []),
    "Result": (m.Result, ["rows", "infos", "failures", "trace", "changes", "played", "steps"]),
    "States": (m.States, ["states", "failures", "no_standby", "cost_s"]),
    "Values": (m.Values, ["values", "spaces", "failures"]),
    "Done": (m.Done, []),
    "Error": (m.Error, ["code", "message", "traceback"]),
    "Launch": (m.Launch, ["workers", "label", "keep"]),
    "Launched": (m.Launched, ["session", "workers"]),
    "Release": (m.Release, ["worker", "gone"]),
    "Released": (m.Released, ["exit_code"]),
    "Status": (m.Status, []),
    "Report": (m.Report, ["status"]),
}
RECORDS = {
    m.EnvSpec: ["kind", "name", "options", "index"],
    m.AtariInfo: ["screen_size", "actions", "action_meanings", "rgb_palette", "gray_palette"],
    m.Description: ["name", "identity", "console", "metadata"],
    m.Failure: ["env", "code", "message", "traceback"],
    m.Order: ["envs", "generation", "game", "reduces", "threads", "mailbox", "checkpoint"],
    m.Lease: ["worker", "pid", "path", "port", "resumed"],
}
FRAMES = [
    (codec.Envelope(m.Hello(version=1), 1), b"\x83\xa4type\xa5Hello\xa2id\x01\xa7version\x01"),
    (
        codec.Envelope(m.Reset(envs=[0, 1], seeds=[7, None]), 2, b"key", 3),
        b"\x86\xa4type\xa5Reset\xa2id\x02\xa5token\xc4\x03key\xaageneration\x03"
        b"\xa4envs\x92\x00\x01\xa5seeds\x92\x07\xc0",
    ),
    (
        codec.Envelope(m.Step(envs=[0], actions=[np.array([[3, 4]], np.uint8)]), 4),
        b"\x84\xa4type\xa4Step\xa2id\x04\xa4envs\x91\x00\xa7actions"
        b"\x91\xc7\r\x01u1\x02\x01\x00\x00\x00\x02\x00\x00\x00\x03\x04",
    ),
    (
        codec.Envelope(m.Result(failures=[m.Failure(env=1, code=5, message="no")]), 4),
        b"\x83\xa4type\xa6Result\xa2id\x04\xa8failures"
        b"\x91\x84\xa3env\x01\xa4code\x05\xa7message\xa2no\xa9traceback\xa0",
    ),
]


def keys_of(kind):
    return [field.name for field in dataclasses.fields(kind)]


def test_wire_names_are_the_released_ones():
    """A message's class name is its wire type, and its field names are its keys."""
    messages = m.MESSAGES
    assert {kind.__name__: (kind, keys_of(kind)) for kind in messages} == MESSAGES
    records = set(filter(dataclasses.is_dataclass, vars(m).values())) - messages
    assert {kind: keys_of(kind) for kind in records} == RECORDS


@pytest.mark.parametrize(("envelope", "frame"), FRAMES)
def test_frames_are_the_released_bytes(envelope, frame):
    assert codec.encode(*envelope) == [frame]
    assert repr(codec.decode([frame])) == repr(envelope)
