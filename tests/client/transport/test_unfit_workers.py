"""A pool refuses a worker that could give other results than it asks for."""

import pytest
from bare_worker import BareWorker, serving

import envwire
from envwire.protocol.errors import VersionMismatchError


class Release01(BareWorker):
    def on_Hello(self, request):
        return super().on_Hello(request) | {"software": "envwire 0.1.0"}


def test_a_daemon_of_version_0_1_is_refused_with_the_upgrade_named():
    told = r"runs envwire 0\.1.*Upgrade envwire there to \d"
    with serving(Release01()) as address, pytest.raises(VersionMismatchError, match=told):
        envwire.make(address=address)


def test_conventions_are_never_sent_to_a_worker_that_would_ignore_them():
    with serving(BareWorker()) as address, pytest.raises(envwire.UsageError, match="unpooled"):
        envwire.make("mock", address=address, max_pool=False)
