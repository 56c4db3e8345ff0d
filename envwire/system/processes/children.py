"""How a child of `host.start_child` ends, on any system."""

from __future__ import annotations

import contextlib
import os
import sys
import traceback
from collections.abc import Callable
from typing import NoReturn


def run_to_the_end(main: Callable[[], None]) -> NoReturn:
    """Run `main` and exit. Skip the exit handlers, which a fork inherits from its parent."""
    code = 1
    try:
        main()
        code = 0
    except SystemExit as leaving:
        code = leaving.code if isinstance(leaving.code, int) else 1
    except BaseException:
        traceback.print_exc()
    finally:
        flush_output()
        os._exit(code)


def flush_output() -> None:
    """Flush standard output, whose buffer is lost at `os._exit` or when the process is killed."""
    with contextlib.suppress(Exception):
        sys.stdout.flush()
