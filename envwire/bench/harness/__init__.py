"""How the benchmark measures.

Read `slices`, the interleaved timing, then `contenders` and `runner`, who is timed, and `figures`.
"""
