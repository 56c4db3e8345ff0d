"""Measure what a slow link costs a pool that keeps two half batches in flight.

A daemon with keys runs in a second network namespace. The link to it passes through a process that
holds back each packet. Slices with and without the delay alternate.

Usage: unshare --map-root-user --net python scripts/link_delay.py [GAME]
"""

import collections
import contextlib
import functools
import multiprocessing
import select
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from envwire.bench.harness import figures
from envwire.bench.harness.bare_emulators import precompile
from envwire.bench.harness.contenders import envwire_player
from envwire.bench.harness.settings import Settings
from envwire.bench.harness.slices import interleave
from envwire.server.keygen import write_key_pair

ADDRESS = "tcp://10.9.0.2:5555"
CASES = [
    (0.001, 256),
    (0.010, 2048),
    (0.010, 4096),
]  # Round trips that are shorter than a half step.
ALL_ETHERNET, SOL_PACKET, PACKET_VNET_HDR = 3, 263, 15


def ip(words, host=()):
    subprocess.run([*host, "ip", *words.split()], check=True)


@contextlib.contextmanager
def far_host(delay_s=None):
    """Make a second namespace at 10.9.0.2, and yield the words that run a command there.

    `delay_s` is None for a plain link. Otherwise its `value` is the round trip's delay.
    """
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "Run this under `unshare --net`."
    holding = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
    with contextlib.ExitStack() as cleanup:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holder = cleanup.enter_context(subprocess.Popen(holding, **pipes))
        holder.stdout.readline()
        far = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]
        if delay_s is None:
            ip(f"link add near type veth peer name far netns {holder.pid}")
        else:
            ip("link add near type veth peer name left")
            ip(f"link add right type veth peer name far netns {holder.pid}")
            for name in ("left", "right"):
                ip(f"link set {name} arp off up")
            forwarder = multiprocessing.get_context("fork").Process(target=forward, args=[delay_s])
            forwarder.start()
            cleanup.callback(forwarder.kill)
        for name, number, host in (("near", 1, ()), ("far", 2, far)):
            ip(f"address add 10.9.0.{number}/24 dev {name}", host)
            ip(f"link set {name} up", host)
        yield far


def forward(delay_s):
    """Pass packets between `left` and `right`, each after half of the round trip's delay."""
    ends = [socket.socket(socket.AF_PACKET, socket.SOCK_RAW) for _ in range(2)]
    for end, name in zip(ends, ("left", "right"), strict=True):
        end.setsockopt(SOL_PACKET, PACKET_VNET_HDR, 1)  # Large packets then pass without checksums.
        end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 24)
        end.bind((name, ALL_ETHERNET))
    held = collections.deque()
    while True:
        wait_s = max(held[0][0] - time.monotonic(), 0) if held else None
        for end in select.select(ends, [], [], wait_s)[0]:
            other, due = ends[end is ends[0]], time.monotonic() + delay_s.value / 2
            held.append((due, other, end.recv(1 << 17)))
        while held and held[0][0] <= time.monotonic():
            _, end, packet = held.popleft()
            with contextlib.suppress(OSError):
                end.send(packet)


@contextlib.contextmanager
def delayed_daemon():
    """Yield the keywords that connect `make` to a far daemon, and the link's adjustable delay."""
    delay_s = multiprocessing.RawValue("d", 0.0)
    with tempfile.TemporaryDirectory() as folder, far_host(delay_s) as far:
        server, client = (write_key_pair(Path(folder, name)) for name in ("server", "client"))
        serve = [*far, sys.executable, "-P", "-m", "envwire", "serve", "--bind", ADDRESS]
        serve += ["--key", server[1], "--allow-client", client[0], "--max-envs", "8192"]
        with subprocess.Popen(serve, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as daemon:
            try:
                daemon.stdout.readline()
                yield {"address": ADDRESS, "key": client[1], "server_key": server[0]}, delay_s
            finally:
                daemon.terminate()


def main(game):
    precompile(game)
    with delayed_daemon() as (connection, delay_s):

        def play(player, seconds, delay):
            delay_s.value = delay
            return player.play(seconds)

        for delay, envs in CASES:
            settings = Settings(game=game, num_envs=envs, slices=8, slice_s=envs / 2000 + 0.2)
            for halves in (True, False):
                player = envwire_player(settings, halves, envs_per_worker="auto", **connection)
                with contextlib.closing(player):
                    timed = functools.partial(play, player, settings.slice_s)
                    cases = {str(each): functools.partial(timed, each) for each in (delay, 0)}
                    kept = figures.ratio(*interleave(cases, settings.slices).values())
                print(
                    f"{delay * 1000:g} ms, {envs} envs, {'in halves' if halves else 'whole'}: "
                    f"{kept.value:.2f} of the usual rate ({kept.low:.2f} to {kept.high:.2f})"
                )


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else "pong")
