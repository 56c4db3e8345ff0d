"""How a process of either version hands its results to `Install.report`."""

import json
import traceback
from pathlib import Path

import envwire
from compat.fingerprints import fingerprint


def write_report(path, checks):
    """Call each of the named `checks`, and write its result's fingerprint or else its error."""
    outcomes = {}
    for name, check in checks.items():
        try:
            outcomes[name] = {"fingerprint": fingerprint(check())}
        except Exception:
            outcomes[name] = {"error": traceback.format_exc()}
    Path(path).write_text(json.dumps({"origin": envwire.__file__, "outcomes": outcomes}))
