"""The benchmark behind `envwire bench`, which measures envwire beside other vector envs.

Start with `run`. Each of its `SECTIONS` is a function in `cases`, which uses `harness` to time the
contenders and returns a table of figures. `report` prints the tables and `plot` draws them.
docs/performance.md explains the method.
"""
