"""Check that what users stored with a release, and what they copied from its manual, still works.

1. Each release writes every kind of file that users store. The release and today's code then both
   resume from those files, and must give the same bytes.
2. The examples of the latest release's manual run against today's code.

`make compat` also runs the tests of the stored fixtures.
"""

import argparse
import shutil
import sys
import tempfile
import textwrap
from pathlib import Path

from compat import manual, releases
from compat.fingerprints import differences

MAX_PROBLEMS_SHOWN = 5


def check_files(folder):
    """Yield the name and the problems of each file that a release wrote."""
    for release in map(releases.install, releases.RELEASES):
        (written := folder / release.name).mkdir()
        for name, outcome in release.run_file_checks("write", written).items():
            if "error" in outcome:
                sys.exit(f"{release.name} could not write its {name}:\n{outcome['error']}")
        # Resuming a training run changes its folder, so today's code gets a copy.
        copy = shutil.copytree(written, folder / f"{release.name}-copy")
        expected = release.run_file_checks("resume", written)
        found = releases.TODAY.run_file_checks("resume", copy)
        for name in expected:
            yield f"written by {release.name}: {name}", compare(expected[name], found[name])


def compare(released, today):
    """Return the problems of today's outcome of a case, given the release's outcome."""
    if "error" in released:
        return [f"The release fails by itself.\n{released['error']}"]
    if "error" in today:
        return [today["error"]]
    return differences(released["fingerprint"], today["fingerprint"])


def check_manual(folder):
    """Yield the name and the problems of each page of the latest release's manual."""
    commit = releases.RELEASES[-1]
    for page in manual.pages_with_examples(commit, folder):
        yield f"manual of {commit}: {page.name}", manual.problems_of(page)


def main():
    parts = {"files": check_files, "manual": check_manual}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only, passed = parser.parse_args().only, []
    for part in [only] if only else parts:
        with tempfile.TemporaryDirectory() as folder:
            for name, problems in parts[part](Path(folder)):
                print(f"{'FAILED' if problems else 'ok':6} {name}", flush=True)
                for problem in problems[:MAX_PROBLEMS_SHOWN]:
                    print(textwrap.indent(problem, " " * 9), flush=True)
                passed.append(not problems)
    if not all(passed):
        sys.exit(f"{passed.count(False)} of {len(passed)} checks failed.")
    print(f"All {len(passed)} checks passed.")


if __name__ == "__main__":
    main()
