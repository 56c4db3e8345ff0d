"""The benchmark's machinery for starting and timing contenders.

A contender is anything whose speed is measured: an envwire pool, a peer (another library's vector
env), or a bare emulator. A slice is one short, timed turn of a contender. A round is one slice of
each contender. A case is anything that is timed in slices, and usually a row in the report.

Read `slices` (interleaved timing), `players` (random play on a vector env), `contenders` (the list
of contenders), `runner` (starting and timing them) and `figures` (statistics), in that order.
"""
