"""What crosses between processes. Nothing here opens a socket or generates code.

Read `messages`, then `codec` and `values`, which put them in frames, then `rows`, the results.
`spaces`, `actions` and `reduction` describe an env's input and output. The rest are small.
"""
