"""Back ends: the objects that run one env each in a worker. There is a class per kind of env.

Read:
- `base`: the `Backend` interface. `formats` describes its rows, and `actions` its actions.
- `catalog`: builds a back end, if the operator's `permissions` allow it.
- `names` and `multi_agent_names`: resolve the env names that people type.
- `atari_backend`: runs Atari envs in Python, on ALE or the `mock`. `console_backend` does the
  same in compiled code for our console, and `atari` chooses between the two.
- `gym`: runs Gymnasium envs, including `weiss`.
- `multi_agent`: runs multi-agent envs.

To add a kind of env, subclass `Backend` and add an entry to `catalog.BUILDERS`.
"""
