"""A low-level client for testing one worker. It sends raw requests, and checks every reply."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import secrets
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from envwire.client.transport.connection import Connection
from envwire.client.transport.memory import offer_memory
from envwire.client.transport.schema import read_schema
from envwire.client.transport.servers import ServerConnection, WorkerLease
from envwire.protocol import codec, spaces
from envwire.protocol import messages as m
from envwire.protocol.addresses import parse_address
from envwire.protocol.errors import Error, ErrorCode, UsageError
from envwire.protocol.messages import ATARI_KINDS, MULTI_AGENT_KINDS
from envwire.protocol.rows import Rows
from envwire.workers.backends import names

ENVS = (0, 1)  # A probe always opens two envs.
FRAMES = 4  # The frames in one step of an Atari env.
GENERATION = 3  # Not 0, which a worker that ignores generations would echo by accident.


@contextlib.contextmanager
def connect_probe(
    address: str, env: str | None, options: dict[str, Any], timeout_s: float
) -> Iterator[Probe]:
    """Yield a probe of the worker at `address`.

    If `address` is a server's, the server launches a new worker. The worker is sent `Close` at the
    end.
    """
    with contextlib.closing(ServerConnection(parse_address(address), None, timeout_s)) as source:
        spec = source.welcome.env if env is None else names.resolve(env)
        if spec is None:
            raise UsageError(f"{address} offers no env of its own. Set `env` in your test class.")
        if spec.kind in MULTI_AGENT_KINDS:
            raise UsageError(f"{spec.name} has several seats. The suite takes envs of one agent.")
        spec = dataclasses.replace(spec, options=spec.options | options)
        game = spec.name if spec.kind == "atari" else ""
        (lease,) = source.launch([m.Order(envs=len(ENVS), generation=GENERATION, game=game)])
        with Connection(lease.address) as connection:
            probe = Probe(connection, lease, spec, timeout_s)
            try:
                yield probe
            finally:
                with contextlib.suppress(Error, AssertionError):  # Do not hide a test's failure.
                    probe.send(m.Close())


class _Row(bytes):
    """A row's bytes with a short repr, since pytest takes minutes to diff two screens."""

    def __repr__(self) -> str:
        return f"<row of {len(self)} bytes, CRC {zlib.crc32(self):08x}>"


class Probe:
    """A connection to one worker with two envs. Methods raise `AssertionError` on a wrong reply.

    After `open`, `rows` holds each env's latest row (its fixed-size result record), whether the row
    came in a reply or through shared memory.
    """

    def __init__(
        self, connection: Connection, lease: WorkerLease, spec: m.EnvSpec, timeout_s: float
    ) -> None:
        self.connection, self.lease, self.spec, self.timeout_s = connection, lease, spec, timeout_s
        self.is_atari = spec.kind in ATARI_KINDS
        self.capabilities = connection.hello(timeout_s).capabilities
        self.last_id = 0
        self.shared: Rows | None = None

    def encode(self, request: Any, **envelope: Any) -> list[bytes]:
        """Encode `request` with the next id. `envelope` overrides `id`, `token` or `generation`."""
        self.last_id += 1
        ours = {"id": self.last_id, "token": self.lease.token, "generation": GENERATION}
        fields: dict[str, Any] = ours | envelope
        return codec.encode(request, **fields)

    def exchange(self, frames: list[bytes]) -> codec.Envelope:
        """Send raw ZeroMQ frames, and return the decoded reply."""
        return self.connection.exchange(frames, self.timeout_s)

    def send(self, request: Any, **envelope: Any) -> Any:
        """Send `request`, and return the reply, which may be an `Error`."""
        frames = self.encode(request, **envelope)
        sent, reply = codec.decode(frames), self.exchange(frames)
        assert (reply.id, reply.generation) == (sent.id, sent.generation), "replies echo both"
        return reply.message

    def refusal(self, request: Any, **envelope: Any) -> ErrorCode:
        """Send a request that the worker must refuse, and return the error code."""
        reply = self.send(request, **envelope)
        assert type(reply) is m.Error, f"{request} was not refused"
        assert reply.message, "an Error says what is wrong"
        return ErrorCode(reply.code)

    def ask(self, request: Any, may_fail: bool = False) -> Any:
        """Send a request that the worker must accept, update `rows`, and return the reply.

        Only with `may_fail` may the reply list failures of single envs.
        """
        reply = self.send(request)
        assert type(reply) is m.REPLY_TO[type(request)], f"{request} was answered by {reply}"
        assert may_fail or not getattr(reply, "failures", None)
        if type(reply) is m.Result:
            assert reply.infos is None or len(reply.infos) == len(request.envs)
            if self.shared is not None:
                assert reply.rows is None, "with shared memory a Result has no rows"
                self.rows.raw[:] = self.shared.raw
            else:
                assert reply.rows is not None, "without shared memory a Result has rows"
                assert reply.rows.dtype == np.uint8
                assert reply.rows.shape == (len(request.envs), self.schema.row.itemsize)
                self.rows.raw[request.envs] = reply.rows
        return reply

    def open_request(self, **fields: Any) -> m.Open:
        return m.Open(envs=[dataclasses.replace(self.spec, index=env) for env in ENVS], **fields)

    def open(self, share: bool = True, **fields: Any) -> m.Opened:
        """Open two envs. With `share`, use shared memory for the rows if the worker offers it."""
        request = self.open_request(**fields)
        opened: m.Opened = self.ask(request)
        self.schema = read_schema(request, opened)
        self.rows, self.shared = Rows(self.schema.row, len(ENVS)), None
        if share and "shared_memory" in self.capabilities:
            self.share()
        return opened

    def share(self) -> None:
        memory = offer_memory(self.lease, self.rows.raw.nbytes)
        self.ask(m.Share())
        self.shared = Rows(self.schema.row, len(ENVS), memory)

    @contextlib.contextmanager
    def second_connection(self, same_session: bool) -> Iterator[Probe]:
        """Yield another probe of this worker, on a new connection.

        The new probe has this session's token if `same_session` is set, and otherwise a random one.
        """
        other = copy.copy(self)
        if not same_session:
            other.lease = dataclasses.replace(self.lease, token=secrets.token_bytes(16))
        with Connection(self.lease.address) as other.connection:
            yield other
        self.last_id = other.last_id

    def reset(self, seed: int | None, envs: Sequence[int] = ENVS, **fields: Any) -> None:
        self.ask(m.Reset(envs=list(envs), seeds=[seed] * len(envs), **fields))

    def step_request(self, envs: Sequence[int] = ENVS, turn: int = 0) -> m.Step:
        """Build a `Step` with legal actions, which depend only on `turn` and the envs' rows."""
        actions = [self._action(env, turn) for env in envs]
        leaves = [np.array(leaf) for leaf in zip(*actions, strict=True)]
        return m.Step(envs=list(envs), actions=leaves)

    def _action(self, env: int, turn: int) -> list[Any]:
        random, space = np.random.default_rng(turn), self.schema.action_space
        if console := self.schema.envs[env].console:
            return [random.choice(console.actions, FRAMES).astype(np.uint8)]
        if "mask" in self.rows.fields and (mask := self.rows.fields["mask"][env, 0]).any():
            chosen = random.choice(np.flatnonzero(mask)) + getattr(space, "start", 0)
            return [np.asarray(chosen, space.dtype)]
        space.seed(turn)
        return spaces.split(space, space.sample())

    def field(self, name: str, env: int = 0) -> Any:
        """Return a copy of one field of an env's latest row."""
        return self.rows.fields[name][env].copy()

    def row(self, env: int = 0) -> bytes:
        return _Row(self.rows.raw[env])

    def ended(self, env: int = 0) -> bool:
        return bool(self.field("terminated", env).any() or self.field("truncated", env).any())

    def play(self, turns: int = 6, env: int = 0) -> list[bytes]:
        """Step one env `turns` times, and return its row after each turn.

        If the episode has ended, the turn is an unseeded reset instead.
        """
        played = []
        for turn in range(turns):
            if self.ended(env):
                self.reset(None, [env])
            else:
                self.ask(self.step_request([env], turn))
            played.append(self.row(env))
        return played

    @contextlib.contextmanager
    def expect_unchanged(self, env: int = 0) -> Iterator[None]:
        """Reset both envs, and assert that the block does not affect `env`.

        After the block, the env must play exactly as it did after an earlier reset with the same
        seed.
        """
        self.reset(5)
        expected = self.play(env=env)
        self.reset(5)
        start = self.row(env)
        yield
        assert self.shared is None or bytes(self.shared.raw[env]) == start, "its row was written"
        assert self.play(env=env) == expected, f"env {env} has changed"
