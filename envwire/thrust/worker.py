"""The script that ATARI_WORKER_SCRIPT names. thrust-rl runs it as `python worker.py GAME`.

Python puts a script's folder first on `sys.path`, so a module in this folder would shadow any
library of the same name.
"""

import os
import sys

if __name__ == "__main__":
    # Keep the real stdout for the replies, and send prints to stderr. Do this before importing any
    # library, because stray output would corrupt the stream of replies.
    replies = os.dup(1)
    os.dup2(2, 1)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

    from envwire.thrust.pipe_protocol import main

    sys.exit(main(sys.argv[1:], sys.stdin.buffer, replies))
