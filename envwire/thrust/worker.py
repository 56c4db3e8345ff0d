"""The script for ATARI_WORKER_SCRIPT. thrust-rl runs it as `python worker.py GAME`.

Python puts a script's folder first on its path, so no module here may share a library's name.
"""

import os
import sys

if __name__ == "__main__":
    # Before any import: whatever a library prints must not land between the replies.
    replies = os.dup(1)
    os.dup2(2, 1)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

    from envwire.thrust.pipe_protocol import main

    sys.exit(main(sys.argv[1:], sys.stdin.buffer, replies))
