"""The back end for any Gymnasium env."""

from __future__ import annotations

import copy
import hashlib
import json
import struct
import zlib
from collections.abc import Callable, Mapping
from typing import Any, Self

import gymnasium
import numpy as np
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from envwire.protocol import limits, ragged, spaces, values
from envwire.protocol import rows as row_schema
from envwire.protocol.errors import NotDeterministicError, ProtocolError, SnapshotError
from envwire.protocol.messages import Description, Reset
from envwire.workers.backends.base import Backend, CloneableEnv, Info
from envwire.workers.backends.formats import SpacesFormat
from envwire.workers.backends.gym import edits, episode_log
from envwire.workers.backends.gym.edited_attributes import Saved
from envwire.workers.backends.permissions import Permissions

Env = gymnasium.Env[Any, Any]
_STATE_FORMAT = 1
# Writing a row's first fields with these takes a quarter of the time that numpy does.
_OUTCOME, _CHECK = struct.Struct("<d?7x?7x"), struct.Struct("<I")
_PLAIN_NUMBERS = frozenset({float, int, np.float64, np.float32, np.int64})


class GymBackend(Backend):
    """Clones natively where the env can, and otherwise by replaying the episode."""

    def __init__(
        self,
        env: Env,
        name: str,
        illegal_action: str,
        may_set: Callable[[str], bool] = lambda _: False,
    ) -> None:
        self.env = env
        self.observation_space, self.action_space = env.observation_space, env.action_space
        ragged.refuse(self.action_space, "An action")
        self.action_meta_size = int(self._optional("action_metadata_size") or 0)
        self._illegal_action = illegal_action
        self._first_action = int(getattr(self.action_space, "start", np.zeros(1)).flat[0])
        self._flat_action = spaces.is_array(self.action_space)
        self._flat_obs = spaces.is_array(self.observation_space)
        self._has_masks = env.has_wrapper_attr("action_masks")
        self._action_masks = self._optional("action_masks")
        self.edits = edits.Edits(env, may_set)
        self._edits_at_start: list[bytes] = []
        self._attributes_at_start: Saved = []
        self._seeds_itself: bool | None = None
        self._log = episode_log.EpisodeLog(self.action_space)
        self._was_reset = False
        self._is_plain = False  # Whether its row has one array, and every action is legal.
        self._plain_shape = self.observation_space.shape

        wrappers = []
        while isinstance(env, gymnasium.Wrapper):
            wrappers.append(env)
            env = env.env
        self._time_limits = [each for each in wrappers if type(each) is TimeLimit]
        # Any other wrapper may hold state that a native clone would miss.
        known = all(type(w) in (TimeLimit, OrderEnforcing, PassiveEnvChecker) for w in wrappers)
        self._native = env if known and isinstance(env, CloneableEnv) else None

        label = env.spec.id if env.spec else name or type(env).__name__
        settings = {
            k: v for k, v in (env.spec.kwargs if env.spec else {}).items() if k != "render_mode"
        }
        traits = [
            settings,
            [limit._max_episode_steps for limit in self._time_limits],
            spaces.to_data(self.observation_space, with_order=False),
            spaces.to_data(self.action_space, with_order=False),
        ]
        digest = hashlib.sha256(json.dumps(_stable(traits), sort_keys=True).encode())
        self.description = Description(
            name=label,
            identity=f"{label}:{digest.hexdigest()[:16]}",
            metadata={
                "render_mode": self.env.render_mode,
                "render_fps": env.metadata.get("render_fps"),
            },
        )
        # A generator that nobody has seeded draws a seed of 128 bits, and one that was set has -1.
        if env._np_random is not None and (seed := env._np_random_seed or 0) <= limits.MAX_SEED:
            self.description.metadata["seed"] = max(int(seed), 0)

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
        self._raw = rows.raw[index]
        self._bytes = self._raw.data
        self._obs = [
            row[name][0, ...] for name in row_schema.observation_names(self.observation_space)
        ]
        self._mask = row["mask"][0] if "mask" in row else None

    def reset(self, request: Reset, position: int) -> Info:
        seed = request.seeds[position]
        try:
            return self._begin(seed, request.options)
        except (ValueError, OverflowError, TypeError):  # As RandomState does for a wide seed.
            if not (seed and seed >> 32 and request.drawn and request.drawn[position]):
                raise
        return self._begin(seed & 0xFFFFFFFF, request.options)

    def _begin(self, seed: int | None, options: dict[str, Any] | None) -> Info:
        random = episode_log.random_state(self.env) if seed is None else None
        self._log.begin(seed, options, random)
        self._attributes_at_start = self.edits.attributes.save()
        obs, info = self.env.reset(seed=seed, options=options and copy.deepcopy(options))
        self._was_reset, self._edits_at_start = True, self.edits.listed.copy()
        if self._seeds_itself is None:
            self._seeds_itself = self.env.unwrapped._np_random is not None
        if seed is not None and not self._seeds_itself:  # Or its unused generator would be random.
            episode_log.seed_random(self.env, seed)
        self._raw[:] = 0
        self._row["check"][()] = zlib.crc32(repr(random or seed).encode())
        self._observe(obs, info)
        self._finish(0.0, False, False)
        return info

    def allows(self, action: tuple[Any, ...]) -> bool:
        return self._mask is None or bool(self._mask[int(action[0]) - self._first_action])

    def step(self, action: tuple[Any, ...]) -> Info | None:
        self._log.step(action)
        if self._illegal_action != "allow" and self._mask is not None:
            self._row["illegal"][0] = illegal = not self.allows(action)
            if illegal and self._illegal_action == "replace" and self._mask.any():
                action = (action[0].dtype.type(self._mask.argmax() + self._first_action),)
            elif illegal:
                self._finish(0.0, True, False)
                return None
        given = action[0] if self._flat_action else spaces.join(self.action_space, iter(action))
        obs, reward, terminated, truncated, info = self.env.step(given)
        plain = self._is_plain and type(obs) is np.ndarray and "action_mask" not in info
        if plain and obs.shape == self._plain_shape:  # A quick env feels all that `_observe` asks.
            self._obs[0][...] = obs
        else:
            self._observe(obs, info)
        self._finish(reward, terminated, truncated)
        return info

    def _observe(self, obs: Any, info: Info) -> None:
        if self._flat_obs and type(obs) is np.ndarray and obs.shape == self._plain_shape:
            self._obs[0][...] = obs
        else:
            write_observation(self._obs, self.observation_space, obs)
        self._is_plain = self._flat_obs
        if self._mask is None:
            return
        mask = info.get("action_mask")
        if mask is None and self._has_masks:
            method = callable(self._action_masks)
            mask = self._action_masks() if method else self.env.get_wrapper_attr("action_masks")
        if mask is None and isinstance(obs, dict):
            mask = obs.get("action_mask")
        self._mask[:] = True if mask is None else np.reshape(mask, self._mask.shape)
        self._is_plain &= mask is None and not (self._has_masks or self.action_meta_size)
        if self.action_meta_size:
            self._row["action_meta"][0] = self.env.get_wrapper_attr("action_metadata")()

    def _finish(self, reward: Any, terminated: bool, truncated: bool) -> None:
        if type(reward) not in _PLAIN_NUMBERS:
            self._row["reward"][:] = reward
            reward = self._row["reward"][0]
        _OUTCOME.pack_into(self._bytes, 0, reward, terminated, truncated)
        # The row still holds the previous check, so each one covers the whole episode.
        _CHECK.pack_into(self._bytes, _OUTCOME.size, zlib.crc32(self._bytes))
        self.running = not (terminated or truncated)

    def clone(self) -> bytes:
        if not self.edits.complete:
            raise SnapshotError(
                f"The log of this env's set_attr and method calls is past its cap of "
                f"{edits.MAX_EDITS} or {edits.MAX_EDIT_BYTES:,} bytes. Read with get_attr or info, "
                "and pass large settings when you make it."
            )
        if self._native is None:
            state = self._log.dump() | {
                "check": int(self._row["check"]),
                "edits": self._edits_at_start,
            }
        else:
            state = {
                "edits": self.edits.listed,
                "native": np.frombuffer(self._native.clone_state(), np.uint8),
                "random": episode_log.dump_random_state(episode_log.random_state(self.env)),
                "elapsed": [limit._elapsed_steps for limit in self._time_limits],
                "row": self._raw,
            }
        if self._native is None and self._attributes_at_start:
            state["attributes_at_start"] = self._attributes_at_start
        if attributes := self.edits.attributes.save():
            state["attributes"] = attributes
        return values.to_blob(state | {"format": _STATE_FORMAT, "env": self.description.identity})

    def _read(self, state: bytes) -> dict[str, Any]:
        """Return what `clone` saved, or refuse it."""
        try:
            saved: dict[str, Any] = values.from_blob(state)
            fits = (saved["format"], saved["env"]) == (_STATE_FORMAT, self.description.identity)
            fits = fits and ("native" not in saved or self._native is not None)
            saved.setdefault("edits", [])
        except (ProtocolError, TypeError, LookupError, ValueError):
            fits = False
        if not fits:
            raise SnapshotError(
                f"This is no state of {self.description.identity}. Use what CloneState returned."
            )
        return saved

    def _attributes_in(self, saved: dict[str, Any]) -> set[str]:
        """Name all that restoring this state would set or call."""
        events = self._log.read(saved["events"].tobytes()) if "events" in saved else ()
        return set(map(edits.name_of, [*saved["edits"], *(e for e in events if type(e) is bytes)]))

    def can_restore(self, state: bytes, permissions: Permissions) -> bool:
        """Say whether this instance has no edit that the state lacks. None can be undone."""
        saved = self._read(state)
        if not permissions.trusting:  # Naming the attributes means reading the whole episode.
            permissions.check_options(saved.get("options") or ())
            for name in self._attributes_in(saved):
                permissions.check_attribute(name)
        listed = self.edits.listed
        return bool(self.edits.complete and listed == saved["edits"][: len(listed)])

    def restore(self, state: bytes, seed: int | None) -> None:
        saved = self._read(state)
        if not self._was_reset:  # Gives the env its generator, and satisfies OrderEnforcing.
            self._begin(0, None)
        self.edits.redo(saved["edits"][len(self.edits.listed) :])
        if "native" in saved and self._native is not None:
            self._native.restore_state(saved["native"].tobytes())
            episode_log.load_random_state(self.env, saved["random"])
            for limit, elapsed in zip(self._time_limits, saved["elapsed"], strict=True):
                limit._elapsed_steps = elapsed
            self._raw[:], self._is_plain = saved["row"], False
            self.running = not (self._row["terminated"][0] or self._row["truncated"][0])
        else:
            self._replay(saved)
        if stuck := self.edits.attributes.load(saved.get("attributes", [])):
            raise NotDeterministicError(
                f"{self.description.name} has changed {stuck} since a method set them, and they "
                "cannot be put back. Have the daemon's operator list them with --allow-attribute."
            )
        if seed is not None:
            self._reseed(seed)

    def _replay(self, saved: dict[str, Any]) -> None:
        self.edits.attributes.load(saved.get("attributes_at_start", []))
        if saved["seed"] is None:
            episode_log.load_random_state(self.env, saved["random"])
        self._begin(saved["seed"], saved["options"])
        for event in self._log.read(saved["events"].tobytes()):
            if isinstance(event, int):
                self._reseed(event)
            elif isinstance(event, bytes):
                self._log.edit(event)
                self.edits.redo([event])
            elif self.running:
                self.step(event)
        if int(self._row["check"]) != saved["check"]:
            raise NotDeterministicError(
                f"{self.description.name} is not deterministic: replaying the episode from its "
                "seed and actions led elsewhere. Draw all its randomness from self.np_random, and "
                "keep no state across episodes, in wrappers either; or derive it from "
                "envwire.CloneableEnv."
            )

    def _reseed(self, seed: int) -> None:
        self._log.reseed(seed)
        episode_log.seed_random(self.env, seed)

    def inherit(self, broken: Self) -> None:
        self.edits.redo(broken.edits.listed)

    def render(self) -> Any:
        return self.env.render()

    def call(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        found = self.env.get_wrapper_attr(name)
        if not callable(found):
            return found
        edit = edits.method_call(name, args, kwargs)
        return (
            found(*copy.deepcopy(args), **copy.deepcopy(kwargs))
            if edit is None
            else self._edit(edit)
        )

    def set_attr(self, name: str, value: Any) -> None:
        self._edit(edits.assignment(name, value))

    def _edit(self, edit: bytes) -> Any:
        result = self.edits.apply(edit)
        self.edits.add(edit)
        self._log.edit(edit)
        return result

    def close(self) -> None:
        super().close()
        self.env.close()

    def _optional(self, name: str) -> Any:
        return self.env.get_wrapper_attr(name) if self.env.has_wrapper_attr(name) else None


def write_observation(targets: list[np.ndarray], space: spaces.Space, obs: Any) -> None:
    for target, leaf, part in zip(
        targets, spaces.leaves(space), spaces.split(space, obs), strict=True
    ):
        if not spaces.is_array(leaf):
            ragged.write(target, leaf, part)
            continue
        # Assignment alone would broadcast a wrong shape in silence.
        if getattr(part, "shape", None) != target.shape and np.shape(part) != target.shape:
            raise ValueError(
                f"The observation has shape {np.shape(part)}; its space says {target.shape}."
            )
        target[...] = part


def _stable(value: Any) -> Any:
    """Return JSON data, without the addresses that `repr` would show."""
    if isinstance(value, Mapping):
        return {str(key): _stable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_stable(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return _stable(value.tolist())
    return value if isinstance(value, str | int | float | None) else type(value).__name__
