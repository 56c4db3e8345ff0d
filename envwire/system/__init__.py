"""Wrappers around the operating system and the Python installation. Nothing here knows of envs.

Linux-only system calls are in `linux`, and Linux-only measurements in `linux_meters`. The POSIX
back end, `posix` and `posix_meters`, has the same functions for other systems. Import `host` and
`meters` from here to get the right pair. ENVWIRE_PORTABLE=1 selects the POSIX back end on Linux
too.

The other modules can be read in any order:
- `machine`: resource limits, package versions and exit codes.
- `memory` and `processes`: mapped memory, and child processes.
- `spin`: busy-waiting.
- `files` and `folders`: atomic writes, and the private folder for sockets.
- `extras`: errors for missing optional dependencies.
- `backlog`: limits the unread input that TCP peers can queue.
"""

import os
import sys
from typing import TYPE_CHECKING

IS_PORTABLE = sys.platform != "linux" or os.environ.get("ENVWIRE_PORTABLE", "") not in ("", "0")

if TYPE_CHECKING or not IS_PORTABLE:
    from envwire.system import linux as host
    from envwire.system import linux_meters as meters
else:
    from envwire.system import posix as host
    from envwire.system import posix_meters as meters

__all__ = ["IS_PORTABLE", "host", "meters"]
