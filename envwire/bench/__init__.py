"""Measures envwire beside its peers.

Read `run`. Each of its `SECTIONS` is a function in `cases` that times contenders through the
`harness` and returns figures, which `report` prints and `plot` draws.
"""
