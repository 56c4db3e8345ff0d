"""The names in users' files, written out again so that a rename in the source fails here."""

import dataclasses

import numpy as np
import pytest

from envwire.client.preprocessing.presets import AtariSettings
from envwire.client.state import formats

RELEASED_SETTINGS = """
    frame_skip frame_stack stack_padding sticky_p sticky_per noop_max fire_on_reset life_loss
    reward_clip max_episode_frames full_action_space obs_type screen_size screen_rows grayscale
    gray resize obs_dtype mode difficulty
""".split()  # noqa: SIM905
RELEASED_RECORD = {
    "u1": "phase error_code previous_action seat_action",
    "u8": "stream seed fault_id",
    "i4": "action_meta",
    "f4": "strength",
    "i8": "episode steps pushes executed_action lives frame_number game_length seat version policy",
    "f8": "reward raw_reward game_return seat_reward seat_return",
    "?": """terminated truncated seed_due mask illegal game_over resumable seat_terminated
            seat_truncated alive acting acted first mixed""",
    None: "obs frames",
}


@pytest.mark.parametrize(
    ("header", "values", "released"),
    [
        (formats.SNAPSHOT, (2, 3), b"ENVWSNAP\1\0\2\0\0\0\3\0\0\0"),
        (formats.POOL, (2,), b"ENVWPOOL\1\0\2\0\0\0"),
        (formats.MULTI_AGENT_POOL, (2, 3), b"ENVWSEAT\1\0\2\0\0\0\3\0\0\0"),
    ],
)
def test_released_headers_are_read(header, values, released):
    assert header.unpack(released, "It") == list(values)


def test_the_keys_of_a_snapshot():
    assert formats.SNAPSHOT_KEYS == ("env", "identity", "settings", "record", "state")


def test_the_settings_are_stored_under_their_released_names():
    assert list(formats.ATARI_SETTINGS) == RELEASED_SETTINGS
    fields = {field.name for field in dataclasses.fields(AtariSettings)}
    added = {"max_pool": True, "noop_min": 1, "count_prologue": True, "continuous": False}
    assert added | {"continuous_action_threshold": 0.5} == formats.ADDED_SETTINGS
    # info_keys changes no game, so is not stored.
    assert fields - {"info_keys"} == {*RELEASED_SETTINGS, *formats.ADDED_SETTINGS}
    assert list(AtariSettings().stored(210)) == RELEASED_SETTINGS


def test_the_record_keeps_its_released_keys_and_types():
    released = {key: dtype for dtype, keys in RELEASED_RECORD.items() for key in keys.split()}
    assert released == formats.RECORD


def test_a_snapshot_holds_what_the_tables_declare(make):
    pool = make("mock")
    pool.reset()
    (snapshot,) = pool.clone_state()
    declared = formats.ANY_ENV_RECORD | formats.STACK_RECORD | formats.ATARI_RECORD
    assert list(snapshot.settings) == RELEASED_SETTINGS
    assert snapshot._record.keys() == declared.keys()
    for key, dtype in declared.items():
        assert snapshot._record[key].dtype == np.dtype(dtype or np.uint8)
