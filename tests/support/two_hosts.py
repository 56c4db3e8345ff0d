"""Plays a trainer's host; test_network.py runs it in a network namespace of its own.

The daemon's host is a second namespace, at the other end of a virtual cable. Neither has a name,
so both vanish with their processes. Prints its findings as JSON.
"""

import contextlib
import hashlib
import json
import socket
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import numpy as np
from link_delay import ADDRESS, ALL_ETHERNET, far_host, ip

import envwire
from envwire.server.keygen import write_key_pair


def play(disturb=lambda step: None, **options):
    digest, actions = hashlib.sha256(), np.random.default_rng(0).integers(4, size=(160, 3))
    with envwire.make("breakout", 3, **options) as pool:
        digest.update(pool.reset(seed=5)[0])
        for step, action in enumerate(actions):
            disturb(step)
            *arrays, info = pool.step(action)
            for array in (*arrays, info["lives"], info["error_code"]):
                digest.update(array.tobytes())
    return digest.hexdigest()


def refusal(**keys):
    try:
        envwire.make("mock", address=ADDRESS, **keys).close()
    except envwire.Error as error:
        return f"{type(error).__name__}: {error}"


def main(folder, cleanup):
    server, client, stranger = (write_key_pair(folder / n) for n in ("server", "client", "other"))
    far = cleanup.enter_context(far_host())
    serve = [*far, sys.executable, "-P", "-m", "envwire", "serve", "--bind", ADDRESS]
    found = {"keyless": subprocess.run(serve, capture_output=True, text=True, timeout=60).stderr}
    daemons = []

    def start():
        keyed = [*serve, "--key", server[1], "--allow-client", client[0]]
        daemons.append(cleanup.enter_context(subprocess.Popen(keyed, stdout=subprocess.PIPE)))
        cleanup.callback(daemons[-1].kill)

    start()
    daemons[0].stdout.readline()
    found["no key"] = refusal()
    found["wrong key"] = refusal(key=stranger[1], server_key=server[0])
    found["wrong server key"] = refusal(key=client[1], server_key=stranger[0])

    heard, warned_by = bytearray(), {}
    tap = cleanup.enter_context(socket.socket(socket.AF_PACKET, socket.SOCK_RAW))

    def disturb(step):
        warned_by[step] = len(caught)
        if step == 10:
            tap.bind(("near", ALL_ETHERNET))
        elif 10 < step < 20:
            with contextlib.suppress(BlockingIOError):
                while True:
                    heard.extend(tap.recv(1 << 16, socket.MSG_DONTWAIT))
        elif step == 50:  # For longer than a step may take.
            ip("link set far down", far)
            threading.Timer(6, ip, ["link set far up", far]).start()
        elif step == 100:
            daemons[0].kill()
            daemons[0].wait()
            start()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        keys = {"key": client[1], "server_key": server[0]}
        found["remote"] = play(disturb, address=ADDRESS, step_timeout_s=3, **keys)
    found["warned of cut"] = warned_by[100] - warned_by[50]
    found["warned of restart"] = len(caught) - warned_by[100]
    found["bytes heard"], found["plain text heard"] = len(heard), b"Result" in heard
    found["local"] = play()
    print(json.dumps(found))


if __name__ == "__main__":
    with contextlib.ExitStack() as stack:
        main(Path(sys.argv[1]), stack)
