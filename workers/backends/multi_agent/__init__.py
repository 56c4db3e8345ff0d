"""Multi-agent envs: several seats behind one row.

Read `backend`, then `building`, which chooses among `zoo` (PettingZoo), `atari` and `mock`. The
catalog builds `weiss`.
"""
