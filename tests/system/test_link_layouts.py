"""Loading machine code never aborts the process, wherever its free memory lies."""

import link_layouts
import pytest
from daemon_tools import python


@pytest.mark.parametrize("started", ["nothing", "jax"])
def test_code_links_around_a_large_buffer_and_far_from_libc(started):
    done = python(link_layouts.__file__, started)
    assert (done.returncode, done.stdout) == (0, "linked\n"), done.stderr
