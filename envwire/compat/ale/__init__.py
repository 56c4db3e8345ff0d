"""Replacements for ale-py's interface, its Gymnasium envs and its vector env.

`interface` is the emulator's API, with its `settings` and `state`. `loaded` plays its game, and
`screens` shows it. `env` puts Gymnasium's ids on that interface. `vector` is a pool behind ALE's
vector env. `sticky` and `pool_draws` give them ALE's random draws.
"""

from envwire.compat.ale.env import AtariEnv, register
from envwire.compat.ale.interface import ALEInterface
from envwire.compat.ale.state import ALEState
from envwire.compat.ale.vector import AtariVectorEnv

__all__ = ["ALEInterface", "ALEState", "AtariEnv", "AtariVectorEnv", "register"]
