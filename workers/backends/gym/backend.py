"""The back end for any Gymnasium env."""

from __future__ import annotations

import contextlib
import copy
import hashlib
import json
import struct
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import gymnasium
import numpy as np
from gymnasium.wrappers import TimeLimit

from envwire.protocol import limits, ragged, spaces
from envwire.protocol import rows as row_schema
from envwire.protocol.errors import SnapshotError
from envwire.protocol.messages import Description, Reset
from envwire.workers.backends.base import Backend, Info
from envwire.workers.backends.formats import SpacesFormat
from envwire.workers.backends.gym import episode_log
from envwire.workers.backends.gym.edits import QUERIES, Edit
from envwire.workers.backends.gym.row_writing import ObservationWriter, row_checksum
from envwire.workers.backends.gym.snapshots import Snapshots
from envwire.workers.backends.gym.state.scope import layers_of
from envwire.workers.backends.permissions import Permissions

Env = gymnasium.Env[Any, Any]
# Writing a row's first fields with `struct` takes a quarter of the time that numpy needs.
_OUTCOME, _CHECK = struct.Struct("<d?7x?7x"), struct.Struct("<I")
_PLAIN_NUMBERS = frozenset({float, int, np.float64, np.float32, np.int64})


class GymBackend(Backend):
    """Steps one Gymnasium env, and logs each episode for its `Snapshots`."""

    takes_checkpoints = needs_standby = True

    def __init__(
        self,
        env: Env,
        name: str,
        illegal_action: str,
        may_set: Callable[[str], bool] = lambda _: False,
    ) -> None:
        self.env = env
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.action_meta_size = int(self._optional("action_metadata_size") or 0)
        self._illegal_action = illegal_action
        self._first_action = int(getattr(self.action_space, "start", np.zeros(1)).flat[0])
        self._flat_action = spaces.is_array(self.action_space)
        self._action_leaves = spaces.leaves(self.action_space)
        self._has_masks = env.has_wrapper_attr("action_masks")
        self._action_masks = self._optional("action_masks")
        self.edits: dict[str, Edit] = {}  # The latest edit of each name, oldest first.
        self.log = episode_log.EpisodeLog(self._logged_space())
        self.has_episode = False
        self._seeds_itself: bool | None = None  # Whether the first reset created `np_random`.
        self._is_unmasked = False  # Whether the env has given no action mask, so that none is due.
        space = self.observation_space  # If it is one array, this is its shape and dtype.
        self._array_form = (space.shape, space.dtype) if spaces.is_array(space) else None

        layers, env = layers_of(env), env.unwrapped
        label = env.spec.id if env.spec else name or type(env).__name__
        settings = {
            k: v for k, v in (env.spec.kwargs if env.spec else {}).items() if k != "render_mode"
        }
        traits = [
            settings,
            [each._max_episode_steps for each in layers if type(each) is TimeLimit],
            spaces.to_data(self.observation_space, with_order=False),
            spaces.to_data(self.action_space, with_order=False),
        ]
        digest = hashlib.sha256(json.dumps(_as_stable_json(traits), sort_keys=True).encode())
        self.description = Description(
            name=label,
            identity=f"{label}:{digest.hexdigest()[:16]}",
            metadata={
                "render_mode": self.env.render_mode,
                "render_fps": env.metadata.get("render_fps"),
            },
        )
        # If the factory has seeded the env, report the seed. Gymnasium's `_np_random_seed` is a
        # random 128-bit number if nobody gave a seed, so it exceeds MAX_SEED. It is -1 if a
        # generator was assigned to `np_random`, which we report as seed 0.
        if env._np_random is not None and (seed := env._np_random_seed or 0) <= limits.MAX_SEED:
            self.description.metadata["seed"] = max(int(seed), 0)
        self._snapshots = Snapshots(self, self._stateful_env(), may_set)

    def _stateful_env(self) -> Any:
        """Return the env whose state a snapshot stores."""
        return self.env

    def _logged_space(self) -> spaces.Space:
        """Return the space of the actions that `step` gets."""
        return self.action_space

    @property
    def is_new(self) -> bool:
        return not (self.has_episode or self.edits)

    def traits(self) -> dict[str, Any]:
        return {
            "metadata": dict(self.env.metadata),
            "observation_random": spaces.random_states(self.observation_space),
            "action_random": spaces.random_states(self.action_space),
        }

    def format(self) -> SpacesFormat:
        return SpacesFormat(
            observation_space=self.observation_space,
            action_space=self.action_space,
            action_meta_size=self.action_meta_size,
            seats=self.seats,
        )

    def bind(self, rows: row_schema.Rows, index: int) -> None:
        self._row = row = rows.of(index)
        self._raw, self.envs_in_worker = rows.raw[index], len(rows.raw)
        self._bytes = self._raw.data
        self._obs = [
            row[name][0, ...] for name in row_schema.observation_names(self.observation_space)
        ]
        self._writer = ObservationWriter(self.observation_space, self._obs)
        self._mask = row["mask"][0] if "mask" in row else None
        self._ragged_fields = [
            (at, size)
            for (size, at), leaf in zip(
                row_schema.observation_bytes(rows.row),
                spaces.leaves(self.observation_space),
                strict=True,
            )
            if not spaces.is_array(leaf)
        ]

    def reset(self, request: Reset, position: int) -> Info:
        return self.begin(request.seeds[position], request.options)

    def begin(self, seed: int | None, options: dict[str, Any] | None) -> Info:
        """Start an episode."""
        random = episode_log.random_state(self.env) if seed is None else None
        check_before = int(self._row["check"]) if seed is None else 0
        if self.log.has_room and self._snapshots.tracker.can_wait(self.envs_in_worker):
            self.log.keep_episode()
        else:
            self.log.drop_earlier()
            self._snapshots.tracker.before_reset()
        self.log.begin(seed, options, random, check_before)
        obs, info = self.env.reset(seed=seed, options=options and copy.deepcopy(options))
        self.has_episode = True
        if self._seeds_itself is None:
            self._seeds_itself = self.env.unwrapped._np_random is not None
        if seed is not None and not self._seeds_itself:
            # The env does not seed `np_random`, whose state goes into later checksums. Seed it
            # here, or identical runs would get different checksums.
            episode_log.seed_random(self.env, seed)
        self._snapshots.tracker.after_reset()
        self._raw[:] = 0
        self._row["check"][()] = zlib.crc32(repr(random or seed).encode(), check_before)
        self._observe(obs, info)
        self._finish(0.0, False, False)
        return info

    def allows(self, action: tuple[Any, ...]) -> bool:
        return self._mask is None or bool(self._mask[int(action[0]) - self._first_action])

    def step(self, action: tuple[Any, ...]) -> Info | None:
        self.log.step(action)
        if self._illegal_action != "allow" and self._mask is not None:
            self._row["illegal"][0] = illegal = not self.allows(action)
            if illegal and self._illegal_action == "replace" and self._mask.any():
                action = (action[0].dtype.type(self._mask.argmax() + self._first_action),)
            elif illegal:
                self._finish(0.0, True, False)
                return None
        if self._flat_action:
            given = action[0]
        else:
            given = spaces.join(
                self.action_space, map(ragged.value_of, self._action_leaves, action)
            )
        obs, reward, terminated, truncated, info = self.env.step(given)
        # These shortcuts make a fast env such as CartPole noticeably faster.
        if not self._is_unmasked or "action_mask" in info:
            self._observe(obs, info)
        elif type(obs) is np.ndarray and (obs.shape, obs.dtype) == self._array_form:
            self._obs[0][...] = obs
        else:
            self._writer.write(obs)
        self._finish(reward, terminated, truncated)
        return info

    def _observe(self, obs: Any, info: Info) -> None:
        self._writer.write(obs)
        self._is_unmasked = True
        if self._mask is None:
            return
        mask = info.get("action_mask")
        if mask is None and self._has_masks:
            method = callable(self._action_masks)
            mask = self._action_masks() if method else self.env.get_wrapper_attr("action_masks")
        if mask is None and isinstance(obs, dict):
            mask = obs.get("action_mask")
        self._mask[:] = True if mask is None else np.reshape(mask, self._mask.shape)
        self._is_unmasked &= mask is None and not (self._has_masks or self.action_meta_size)
        if self.action_meta_size:
            self._row["action_meta"][0] = self.env.get_wrapper_attr("action_metadata")()

    def _finish(self, reward: Any, terminated: bool, truncated: bool) -> None:
        if type(reward) not in _PLAIN_NUMBERS:
            self._row["reward"][:] = reward
            reward = self._row["reward"][0]
        _OUTCOME.pack_into(self._bytes, 0, reward, terminated, truncated)
        # The CRC covers the whole row, whose `check` field still holds the previous checksum. So
        # each checksum depends on all results since the last seeded reset.
        row, padded = self._bytes, self._ragged_fields
        _CHECK.pack_into(
            row, _OUTCOME.size, row_checksum(row, padded) if padded else zlib.crc32(row)
        )
        self.running = not (terminated or truncated)

    # Snapshots

    def clone(self) -> bytes:
        return self._snapshots.clone()

    def check_restore(self, states: list[bytes]) -> None:
        readable = []
        for state in states:
            with contextlib.suppress(SnapshotError):  # `can_restore` reports it, for that env only.
                readable.append(self._snapshots.read(state))
        self._snapshots.check_neighbors(readable)

    def can_restore(self, state: bytes, permissions: Permissions) -> bool:
        self._snapshots.check(saved := self._snapshots.read(state), permissions)
        return not self._snapshots.needs_new_env(saved)

    def restore(self, state: bytes, seed: int | None) -> None:
        self._snapshots.restore(self._snapshots.read(state))
        if seed is not None:
            self._reseed(seed)

    def save_progress(self) -> dict[str, Any]:
        """Return the episode's latest result, flags and `np_random` state, for a snapshot."""
        started = self.has_episode
        return {
            "has_episode": started,
            "running": self.running,
            "row": {name: _without_end_zeros(field) for name, field in self._row.items()},
            "check": int(self._row["check"]),
            "seeds_itself": self._seeds_itself,
            "random": started and episode_log.dump_random_state(episode_log.random_state(self.env)),
        }

    def load_progress(self, saved: dict[str, Any]) -> None:
        for name, field in self._row.items():
            content = saved["row"][name].tobytes().ljust(field.nbytes, b"\0")
            field[...] = np.frombuffer(content, field.dtype).reshape(field.shape)
        self.running, self._is_unmasked = bool(saved["running"]), False
        self._seeds_itself = saved["seeds_itself"]
        if saved["has_episode"]:
            episode_log.load_random_state(self.env, saved["random"])

    def load_row(self, raw: np.ndarray) -> None:
        self._raw[:], self._is_unmasked = raw, False
        ended = self._row["terminated"][0] or self._row["truncated"][0]
        self.running = bool(self._row["alive"].any()) if self.seats else not ended

    def replay(self, episode: dict[str, Any], has_episode: bool) -> int:
        """Play what an `EpisodeLog` has saved. Return the checksum of the results."""
        self._play(episode["earlier"])
        if has_episode:
            if episode["seed"] is None:
                episode_log.load_random_state(self.env, episode["random"])
                self._row["check"][()] = episode["check_before"]
            self.begin(episode["seed"], episode["options"])
        self._play(episode["events"])
        return int(self._row["check"])

    def _play(self, events: np.ndarray | None) -> None:
        for event in self.log.read(events):
            if isinstance(event, int):
                self._reseed(event)
            elif isinstance(event, episode_log.Start):
                self.begin(*event)
            elif isinstance(event, Edit):
                self.log.edit(event)
                self.redo([event])
            elif self.running:
                self.step(event)

    def _reseed(self, seed: int) -> None:
        self.log.reseed(seed)
        episode_log.seed_random(self.env, seed)

    # Rendering, method calls and attributes

    def render(self) -> Any:
        return self.env.render()

    def call(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if not callable(found := self.env.get_wrapper_attr(name)):
            return found
        edit = Edit(name, [args, kwargs])
        return edit.apply(self.env) if name in QUERIES else self._edit(edit)

    def set_attr(self, name: str, value: Any) -> None:
        self._edit(Edit(name, [value]))

    def _edit(self, edit: Edit) -> Any:
        result = edit.apply(self.env)
        self._note(edit)
        self.log.edit(edit)
        return result

    def _note(self, edit: Edit) -> None:
        self.edits.pop(edit.name, None)
        self.edits[edit.name] = edit
        self._snapshots.note_edit()

    def redo(self, edits: Iterable[Edit]) -> None:
        for edit in edits:
            with contextlib.suppress(Exception):  # A method may fail outside its own episode.
                edit.apply(self.env)
            self._note(edit)

    def inherit(self, broken: Self) -> None:
        self.redo(broken.edits.values())

    def close(self) -> None:
        super().close()
        self.env.close()

    def _optional(self, name: str) -> Any:
        return self.env.get_wrapper_attr(name) if self.env.has_wrapper_attr(name) else None


def _without_end_zeros(field: np.ndarray) -> np.ndarray:
    """Return a field's bytes without trailing zeros. Text and graph fields are mostly padding."""
    return np.frombuffer(field.tobytes().rstrip(b"\0"), np.uint8)


def _as_stable_json(value: Any) -> Any:
    """Return JSON data, without the memory addresses that `repr` would show."""
    if isinstance(value, Mapping):
        return {str(key): _as_stable_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_stable_json(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return _as_stable_json(value.tolist())
    return value if isinstance(value, str | int | float | None) else type(value).__name__
