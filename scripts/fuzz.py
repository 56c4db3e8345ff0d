"""Fuzz the codec, the snapshot reader and a live daemon with atheris.

Every input must be decoded or refused. One that is not is written to the current folder, and the
exit status is 1. Needs `pip install atheris`.
"""

import argparse
import contextlib
import struct
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["envwire.protocol", "envwire.client.state.snapshot"]):
    from envwire.client.state.snapshot import Snapshot
    from envwire.protocol import codec, spaces
    from envwire.protocol import messages as m
    from envwire.protocol.errors import ProtocolError, SnapshotError

TARGETS = ("codec", "snapshot", "daemon")
SNAPSHOT_HEAD = struct.Struct("<8sHII")


def frames_of(data):
    """Split an input into frames: a 4-byte length, the first frame, and optionally a second."""
    end = 4 + int.from_bytes(data[:4], "little")
    return [data[4:end], data[end:]] if data[end:] else [data[4:]]


def try_codec(data):
    with contextlib.suppress(ProtocolError):
        message = codec.decode(frames_of(data)).message
        if isinstance(message, m.Opened):
            spaces.from_data(message.observation_space)


def try_snapshot(data):
    # Also try the input with a valid header and checksum, or it would hardly ever reach the parser.
    body = zlib.compress(data, 0)
    wrapped = SNAPSHOT_HEAD.pack(b"ENVWSNAP", 1, len(data), len(body)) + body
    for candidate in (data, wrapped + struct.pack("<I", zlib.crc32(wrapped))):
        with contextlib.suppress(SnapshotError):
            Snapshot.from_bytes(candidate)


def daemon_trial(address):
    from envwire.client.transport.connection import Connection
    from envwire.protocol.addresses import parse_address

    connection = Connection(parse_address(address))

    def try_daemon(data):
        try_codec(data)  # The fuzzer cannot see the daemon's coverage, so this call guides it.
        reply = connection.exchange(frames_of(data), 60).message
        assert "Its log says why" not in getattr(reply, "message", "")
        if isinstance(reply, m.Launched):
            connection.ask(m.Close(), 60, reply.session)

    return try_daemon


def seeds(target, address):
    import numpy as np
    from gymnasium.spaces import Box, Dict, Discrete, Tuple

    import envwire

    if target == "snapshot":
        with envwire.make("mock", 1, address=address, screen_size=(4, 4)) as pool:
            pool.reset(seed=0)
            data = pool.clone_state()[0].to_bytes()
        return [data, zlib.decompress(data[SNAPSHOT_HEAD.size : -4])]
    space = spaces.to_data(Dict(a=Box(0, 1, (2,)), b=Tuple([Discrete(3)])))
    samples = [
        m.Hello(version=1),
        m.Status(),
        m.Release(worker=1),
        m.Launch(workers=[m.Order(envs=1, game="pong")], label="seed"),
        m.Open(envs=[m.EnvSpec(kind="mock", name="mock", options={"lives": (3, 2.0, None)})]),
        m.Opened(envs=[], observation_space=space, action_space=space, fields=[], row_bytes=8),
        m.Reset(envs=[0], seeds=[1], options={"x": np.float32(1)}),
        m.Step(envs=[0], actions=[np.zeros((1, 4), np.uint8)]),
        m.Share(mailbox=m.MAILBOX, frames=4, remote=True),
        m.Tasks(),
        m.Result(played=[0], infos=[{}]),
        m.Result(rows=np.zeros((1, 520), np.uint8), infos=[{1: [b"x"]}]),
    ]
    encoded = [codec.encode(sample, 1, b"token") for sample in samples]
    return [struct.pack("<I", len(frames[0])) + b"".join(frames) for frames in encoded]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=60, help="for each target")
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:  # libFuzzer ends the process, so each target gets its own.
        target, corpus, address = arguments.child
        trial = {"codec": try_codec, "snapshot": try_snapshot}.get(target) or daemon_trial(address)
        flags = [f"-max_total_time={arguments.seconds}", "-seed=1", "-timeout=60", "-verbosity=0"]
        atheris.Setup([sys.argv[0], corpus, *flags, "-print_final_stats=1"], trial)
        atheris.Fuzz()

    from envwire.testing import server_process

    with server_process("--max-envs", "4") as daemon:
        for target in TARGETS:
            with tempfile.TemporaryDirectory() as corpus:
                for number, seed in enumerate(seeds(target, daemon.address)):
                    Path(corpus, str(number)).write_bytes(seed)
                print(f"Fuzzing the {target} for {arguments.seconds} s", flush=True)
                child = [*sys.argv, "--child", target, corpus, daemon.address]
                if subprocess.run([sys.executable, *child], check=False).returncode:
                    sys.exit(1)
        seeds("snapshot", daemon.address)  # Makes a pool, to show that the daemon still works.
    print("Every input was decoded or refused, and the daemon still serves.")


if __name__ == "__main__":
    main()
