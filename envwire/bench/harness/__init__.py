"""How the benchmark measures.

Read `slices`, the interleaved timing, then `contenders` and `lineup`, who is timed, and `figures`.
"""
