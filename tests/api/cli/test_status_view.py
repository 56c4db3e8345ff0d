"""`envwire status --watch` on a terminal."""

import os
import pty
import re
import select
import signal
import subprocess
import sys

from daemon_tools import PATIENCE_S, mock_pool


def test_the_live_view_redraws_in_place_and_gives_the_cursor_back(tcp):
    screen, terminal = pty.openpty()
    env = {"PATH": os.environ["PATH"], "TERM": "xterm", "COLUMNS": "200"}
    watch = [sys.executable, "-P", "-m", "envwire", "status", tcp, "--watch"]

    def read_until(pattern):
        shown = b""
        while not re.search(pattern, shown):
            assert select.select([screen], [], [], PATIENCE_S)[0], shown
            shown += os.read(screen, 1 << 16)
        return shown

    with subprocess.Popen(
        watch,
        stdout=terminal,
        env=env,
    ) as watcher:
        try:
            read_until(rb"sessions \d")
            with mock_pool(tcp, 7):
                assert b"\x1b[1A" in read_until(rb"pid %d .* 7 +7 " % os.getpid())  # Cursor up.
            watcher.send_signal(signal.SIGINT)
            read_until(rb"\x1b\[\?25h")
            assert watcher.wait(PATIENCE_S) == 0
        finally:
            watcher.kill()
            os.close(screen)
            os.close(terminal)
