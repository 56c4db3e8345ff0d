"""The operating system and the installation. It knows nothing of envs.

Every call that only Linux has is in `linux`, or if it only measures, in `linux_meters`. Each has a
twin that needs no more than POSIX. Others use them as `host` and `meters`, which are chosen here.

The rest stands alone: `machine` (limits), `memory`, `spin`, `files`, `folders` (where sockets lie),
`extras`, and `backlog`, which bounds what TCP peers can queue.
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
