"""Puts ale-py's Gymnasium envs on envwire's console."""

from __future__ import annotations

import logging
from typing import Any

import ale_py
import gymnasium
from ale_py.env import AtariEnv as AlesOwnEnv

from envwire.compat.ale.interface import ALEInterface

log = logging.getLogger("envwire.compat")


class AtariEnv(AlesOwnEnv):
    """ale-py's `AtariEnv`, with its keywords and results, whose `ale` is envwire's `ALEInterface`.

    The console has no window and no sound. With `render_mode="human"` or `sound_obs=True`, the env
    therefore keeps ale-py's emulator, and logs a warning.
    """

    @property
    def ale(self) -> Any:
        """The emulator."""
        return self._interface

    @ale.setter
    def ale(self, interface: Any) -> None:
        # The base class stores its keywords, and then makes its emulator, which we replace.
        keywords = self._ezpickle_kwargs
        if keywords["render_mode"] == "human" or keywords.get("sound_obs"):
            log.warning("The console has no window or sound, so ale-py plays %s.", keywords["game"])
        elif isinstance(interface, ale_py.ALEInterface) and "_interface" not in vars(self):
            interface = ALEInterface()
        self._interface = interface


def register() -> None:
    """Make every Gymnasium id of ale-py, such as `"ALE/Pong-v5"`, run on envwire's console.

    This holds for the rest of the process, also where another library calls `gymnasium.make`.
    `gymnasium.make_vec` then gives envwire's `AtariVectorEnv`. Call it at the top level of your
    script, so that child processes which import the script anew call it too.

    Examples:
        ```python
        import envwire.compat.ale
        import gymnasium

        envwire.compat.ale.register()
        env = gymnasium.make("ALE/Breakout-v5")
        obs, info = env.reset(seed=0)
        assert isinstance(env.unwrapped.ale, envwire.compat.ale.ALEInterface)
        ```
    """
    for spec in gymnasium.registry.values():
        if spec.entry_point == "ale_py.env:AtariEnv":
            spec.entry_point = "envwire.compat.ale:AtariEnv"
            if spec.vector_entry_point:
                spec.vector_entry_point = "envwire.compat.ale:AtariVectorEnv"
