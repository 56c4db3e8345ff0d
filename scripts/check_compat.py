"""Check today's code against the release, with real processes of both.

Each check is run first by the release alone, and a mix of versions must then give the same bytes.
"""

import contextlib
import json
import shutil
import sys
import tempfile
import textwrap
from pathlib import Path

from compat import installs
from compat.fingerprints import differences

LOOPBACK = "tcp://127.0.0.1:0"
SERVED = ("atari", "mock", "CartPole-v1", "Pendulum-v1", "Counter-v0", "tictactoe_v3", "boxing_v2")
COUNTER = ("--import", "compat.envs", "--allow-attribute", "origin")
SERVE = [
    *("serve", *COUNTER, "--allow-attribute", "gravity", "--allow-option", "max_episode_steps"),
    *(word for env in SERVED for word in ("--allow", env)),
]
MOST_SHOWN = 5


def check_files(release, today, folder):
    """Yield whether today's code goes on from each of the release's files as the release does."""
    written = folder / "written"
    written.mkdir()
    for name, outcome in release.report("files", "write", written).items():
        if "error" in outcome:
            sys.exit(f"The release could not write its {name}:\n{outcome['error']}")
    # Resuming a run changes its folder, so each version gets a copy.
    expected, found = (
        each.report("files", "go_on", shutil.copytree(written, folder / f"{each.name}-files"))
        for each in (release, today)
    )
    yield from compare("released files, today's code", expected, found)


def check_wire(release, today, folder):
    """Yield whether each version's client gets the released bytes from the other's daemons."""
    with daemons(release, folder) as released_places, daemons(today, folder) as todays_places:
        expected = release.report("plays", json.dumps(released_places))
        for title, client, places in [
            ("released client, today's daemon", release, todays_places),
            ("today's client, released daemon", today, released_places),
        ]:
            yield from compare(title, expected, client.report("plays", json.dumps(places)))


def check_mixed(release, today):
    """Yield whether envs can go from today's daemon to a released one."""
    reports = []
    for install in (release, today):
        serve = "serve", "--bind", LOOPBACK
        with install.daemon(*serve) as first, release.daemon(*serve) as second:
            reports.append(install.report("mixed", first, second))
    yield from compare("today's client, both daemons", *reports)


@contextlib.contextmanager
def daemons(install, folder):
    """Start a version's daemons, and yield for each the keywords of `make` that reach it."""
    keys, ipc = folder / "written", f"ipc://{folder}/{install.name}"
    locked = ["--key", keys / "server.key_secret", "--allow-client", keys / "client.key"]
    unlock = {"key": f"{keys}/client.key_secret", "server_key": f"{keys}/server.key"}
    commands = {
        "ipc": [*SERVE, "--bind", f"{ipc}-server"],
        "tcp": [*SERVE, "--bind", LOOPBACK],
        "tcp with keys": [*SERVE, "--bind", LOOPBACK, *locked],
        "worker of Atari on ipc": ["worker", "breakout", "--bind", f"{ipc}-worker"],
        "worker of Atari on tcp with keys": ["worker", "breakout", "--bind", LOOPBACK, *locked],
        "worker of a Gymnasium env on tcp": ["worker", "Counter-v0", "--bind", LOOPBACK, *COUNTER],
    }
    places = {}
    with contextlib.ExitStack() as stack:
        for way, words in commands.items():
            address = stack.enter_context(install.daemon(*words))
            places[way] = {"address": address} | (unlock if "--key" in words else {})
            if "origin" in words:
                install.check_daemon(places[way])
        yield places


def compare(title, expected, found):
    """Print a line for each check, and yield whether it passed."""
    for name, released in expected.items():
        if "error" in released:
            problems = [f"The release fails by itself.\n{released['error']}"]
        elif "error" in found[name]:
            problems = [found[name]["error"]]
        else:
            problems = differences(released["fingerprint"], found[name]["fingerprint"])
        print(f"{'FAILED' if problems else 'ok':6} {title}: {name}", flush=True)
        for problem in problems[:MOST_SHOWN]:
            print(textwrap.indent(problem, " " * 9), flush=True)
        yield not problems


def main():
    release, today = installs.release(), installs.today()
    with tempfile.TemporaryDirectory() as name:
        # The files come first, because the daemons take the keys among them.
        passed = [*check_files(release, today, Path(name)), *check_wire(release, today, Path(name))]
    passed += check_mixed(release, today)
    if not all(passed):
        sys.exit(f"{passed.count(False)} of {len(passed)} checks failed.")
    print(f"All {len(passed)} checks agree with the release, {installs.RELEASE}.")


if __name__ == "__main__":
    main()
