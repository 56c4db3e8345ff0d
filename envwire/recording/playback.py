"""Starts the pools on which a recording is played, and divides the work among their envs."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import numpy as np

from envwire.client.multi_agent.seating import Seating
from envwire.client.stepping.core import PoolCore
from envwire.factory import start_core
from envwire.protocol import checks, spaces
from envwire.protocol.errors import SnapshotError, UsageError
from envwire.recording.entries import Entries
from envwire.recording.recorder import KEYFRAME_EVERY
from envwire.recording.replayer import Replayer
from envwire.recording.stacks import FRAME_SETTINGS, Frames, Stacking

_NEW_SETTINGS = (*FRAME_SETTINGS, "frame_stack", "stack_padding", "reward_clip")
_MOST_ENVS = 64
# A file's options go to the env. With one of these names, they would go to the pool instead.
_POOL_OPTIONS = {"address", "key", "server_key", "rom_dir", "record", "seed", "preset"}


class Playback:
    """Plays spans of entries under the reader's choice of settings. See `open_recording`.

    Attributes:
        atari: The Atari settings with the reader's changes, or None for other envs.
        stacking: How frames make observations under them.
        spaces: The observation's and the action's, once a pool has been started.
    """

    def __init__(
        self, entries: Entries, env: Any, rom_dir: Any, emulator: str, changes: dict[str, Any]
    ) -> None:
        if changes and entries.atari is None:
            raise UsageError(f"{sorted(changes)} are for Atari games, and {entries.name} has none.")
        checks.keywords("open_recording()", changes, _NEW_SETTINGS)
        self.entries, self._env, self._rom_dir, self._emulator = entries, env, rom_dir, emulator
        self.atari = entries.atari and dataclasses.replace(entries.atari, **changes)
        self.stacking = Stacking(entries, self.atari)
        self.spaces: tuple[spaces.Space, spaces.Space]
        # Spans are cut where the rest can be played from a start, with no frame from before it.
        cuts = [0]
        for entry in entries.starts:
            cut = entry if self.stacking.clears[entry] else entry + self.stacking.depth - 1
            if cut - cuts[-1] >= KEYFRAME_EVERY // 2:
                cuts.append(cut)
        self.cuts = np.union1d(cuts, entries.bounds)

    def pieces(self, span: range) -> list[range]:
        """Divide a span of one env's entries into spans that can be played at the same time."""
        inner = slice(*self.cuts.searchsorted([span.start + 1, span.stop]))
        edges = [span.start, *self.cuts[inner].tolist(), span.stop]
        return list(itertools.starmap(range, itertools.pairwise(edges)))

    def name_of(self, span: range) -> str:
        return str(self.entries.settings["envs"][self.entries.env_of(span.start)])

    def frames(self, spans: Sequence[range], renders: bool = False) -> Generator[Frames]:
        """Yield each span's frames. A new pool is started wherever the env's name changes."""
        changes = {"render_mode": "rgb_array"} if renders else {}
        for core, group in self._pools(spans, changes):
            yield from filter(
                None, Replayer(core, self.entries, self.stacking, renders).play(group)
            )

    def check(self, progress: Callable[[int], object]) -> None:
        """Play all entries, without the help of keyframes."""
        spans = itertools.starmap(range, itertools.pairwise(self.entries.bounds.tolist()))
        changes = {"obs_type": "ram"} if self.atari else {}  # No screen need be drawn.
        for core, group in self._pools(sorted(filter(None, spans), key=self.name_of), changes):
            list(Replayer(core, self.entries, None).play(group, progress))

    def make_keywords(self) -> dict[str, Any]:
        """Return the keywords of `make` that give an env like the recording's."""
        settings = self.entries.settings
        if forbidden := sorted(_POOL_OPTIONS.intersection(settings["options"])):
            raise SnapshotError(f"{self.entries.name} sets {forbidden}, which no recording may.")
        atari = dataclasses.asdict(self.atari) | {"info_keys": ()} if self.atari else {}
        return settings["options"] | atari | {"illegal_action": settings["illegal_action"]}  # type: ignore[no-any-return]

    def _pools(
        self, spans: Sequence[range], changes: dict[str, Any]
    ) -> Iterator[tuple[PoolCore, list[range]]]:
        for name, grouped in itertools.groupby(spans, self.name_of):
            group = list(grouped)
            core = self._start(name, min(len(group), _MOST_ENVS), changes)
            with contextlib.closing(core):
                env = self.entries.env_of(group[0].start)
                wanted = self.entries.settings["identities"][env]
                if wanted != core.engine.envs[0].identity:
                    raise SnapshotError(
                        f"{self.entries.name} was recorded with {wanted!r:.100}, and {name!r} is "
                        f"{core.engine.envs[0].identity!r} here. Name the same one with `env`."
                    )
                self.spaces = core.pipeline.observations.space, core.pipeline.actions.space
                yield core, group

    def _start(self, name: str, count: int, changes: dict[str, Any]) -> PoolCore:
        module = name.rpartition(":")[0]
        if self._env is None and module and module not in sys.modules:
            raise UsageError(
                f"The recording's env {name!r:.200} imports a module, which a file may not ask "
                "for. If you trust it, name the env yourself with `env`."
            )
        keywords = self.make_keywords() | changes | {"envs_per_worker": "auto"}
        keywords |= {"frame_stack": 1, "emulator": self._emulator} if self.atari else {}
        seating = self.entries.settings["seats"] and Seating(None, 1, False, None)
        if self._rom_dir is not None:
            keywords["auto_rom_install_path" if seating else "rom_dir"] = str(self._rom_dir)
        try:
            return start_core(self._env or name, count, seating, **keywords)
        except UsageError as error:
            raise UsageError(
                f"Cannot make the env of {self.entries.name}. {error} If it was recorded on a ROM "
                "file, give that file as `env`."
            ) from None
