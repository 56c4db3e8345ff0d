"""The worker: answers one request at a time, for one pool at a time."""

from __future__ import annotations

import hmac
import os
import signal
import socket
import threading
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from envwire.protocol import checks, codec, limits
from envwire.protocol import messages as m
from envwire.protocol.addresses import Address
from envwire.protocol.errors import BusyError, DeniedError, ProtocolError, UsageError
from envwire.protocol.keys import Keys
from envwire.protocol.shortcuts import briefs
from envwire.protocol.shortcuts.deltas import Deltas
from envwire.protocol.shortcuts.repeats import Repeats, is_bare
from envwire.system import machine
from envwire.workers.backends.catalog import Catalog
from envwire.workers.backends.mock import ScriptedFault
from envwire.workers.direct import Direct
from envwire.workers.env_group import EnvGroup
from envwire.workers.fd_socket import FdSocket, listen_for_fds, no_memory
from envwire.workers.listener import Listener

_CAPABILITIES = ["clone", "render", "rollout", "call", "reduce", "deltas"]
_LINE = -1  # The connection of a request that came by a direct line.
_NO_ENVS = "This worker has no envs. Send Open first."


@dataclass(slots=True, kw_only=True)
class WorkerConfig:
    """What a worker may do, and for whom."""

    catalog: Catalog
    max_envs: int = limits.MAX_ENVS_PER_WORKER
    keys: Keys | None = None
    session: bytes = b""  # Set by a server. Without it the worker stands alone, for any client.
    env: m.EnvSpec | None = None  # What a worker that stands alone offers.
    spin_s: float = 0.0
    counters: np.ndarray = field(default_factory=lambda: np.zeros(2, np.int64))  # Steps, errors.


def offers_lines(address: Address, keys: Keys | None) -> bool:
    """Say whether launched workers take direct lines. Nothing may go round an operator's keys."""
    return bool(address.path) and keys is None


class Worker:
    """Owns `server`, a listening socket. `run` returns at `stop`, or at its session's Close."""

    def __init__(
        self,
        server: socket.socket,
        address: Address,
        config: WorkerConfig,
        fd_server: socket.socket | None = None,
    ) -> None:
        """`fd_server` is what `listen_for_fds` returned, if that was called before a fork."""
        self.stop = threading.Event()
        self._config = config
        self._fd_socket = FdSocket(fd_server or listen_for_fds(address)) if address.path else None
        session, spin_s = config.session, config.spin_s
        direct = bool(session) and offers_lines(address, config.keys)
        self._listener = listener = Listener(
            server, address, config.keys, track=not session, spin_s=0 if direct else spin_s
        )
        self._direct = (
            Direct(listener, self._fd_socket, session, spin_s)
            if direct and self._fd_socket
            else None
        )
        self._counters = config.counters.data
        self._sends_changes = False
        self._deltas: tuple[bytes, Deltas] | None = None  # With the peer that they belong to.
        self._group: EnvGroup | None = None
        self._incoming, self._outgoing = Repeats(), Repeats()
        self._token = config.session
        self._generation = self._last_id = self._owner = 0

    def run(self) -> None:
        listener, direct, stop = self._listener, self._direct, self.stop
        try:
            while not stop.is_set():
                if direct is not None:
                    direct.serve(self._answer_line, stop)
                if not stop.is_set() and (received := listener.receive()):
                    frames, owner = self._answer(*received)
                    if frames:
                        listener.send(received[0], frames, stop if owner else None)
        finally:
            self._drop_envs()
            for each in (direct, self._fd_socket, listener):
                if each is not None:
                    each.close()

    def _answer(self, peer: bytes, frames: list[Any], connection: int) -> tuple[list[bytes], bool]:
        """Return the reply, and whether it goes to our owner."""
        id = generation = 0
        owner = False
        try:
            request, id, token, generation = self._incoming.decode(frames)
            if type(request) is m.Hello:
                return codec.encode(self._welcome(request), id, b"", generation), False
            self._admit(request, id, token, generation, connection)
            owner = True
            reply = self._handle(request)
            if connection == _LINE and type(request) in (m.Step, m.Reset) and is_bare(reply):
                return briefs.result(id), True
            return self._encode(peer, getattr(request, "envs", None), reply, id), True
        except (Exception, ScriptedFault) as error:
            return self._failed(error, id, generation), owner

    def _answer_line(self, peer: bytes, frames: list[bytes]) -> list[bytes]:
        if frames[0] or len(frames) == 1:
            return self._answer(peer, frames, _LINE)[0]
        id, group = 0, self._group
        try:  # The line came with the token.
            id, envs, actions = briefs.read_step(frames[1])
            if id <= self._last_id:
                raise self._stale(id, self._generation)
            if group is None:
                raise UsageError(_NO_ENVS)
            self._last_id, envs = id, envs or group.all
            result = group.step_again(envs, actions)
            self._counters[0] += len(envs)
            if result is None:
                return briefs.result(id)
            self._counters[1] += len(result.failures or ())
            return self._encode(peer, envs, result, id)
        except (Exception, ScriptedFault) as error:
            return self._failed(error, id, self._generation)

    def _failed(self, error: BaseException, id: int, generation: int) -> list[bytes]:
        if isinstance(error, ScriptedFault):
            return self._act_out(str(error))
        id = error.request_id if isinstance(error, ProtocolError) and not id else id
        return codec.encode(codec.describe(error), id, generation=generation)

    def _encode(self, peer: bytes, envs: Any, reply: Any, id: int) -> list[bytes]:
        if not (self._sends_changes and type(reply) is m.Result and reply.rows is not None):
            return self._outgoing.encode(reply, id, b"", self._generation)
        assert self._group is not None
        if self._deltas is None or self._deltas[0] != peer:
            opened = self._group.opened
            self._deltas = peer, Deltas(len(opened.envs), opened.row_bytes)
        deltas, rows = self._deltas[1], reply.rows
        if (changes := deltas.changes(envs, rows)) is not None:
            reply.rows, reply.changes = None, changes
        frames = codec.encode(reply, id, b"", self._generation)
        deltas.keep(envs, rows)  # Only now: a reply that is past the limits is never sent.
        return frames

    def _welcome(self, hello: m.Hello) -> m.Welcome:
        return m.Welcome(
            version=codec.agree_on_version(hello),
            role="worker",
            software=f"envwire {machine.version_of()}",
            capabilities=_CAPABILITIES + ["shared_memory"] * (self._fd_socket is not None),
            pid=os.getpid(),
            env=self._config.env,
        )

    def _admit(self, request: Any, id: int, token: bytes, generation: int, connection: int) -> None:
        opens = type(request) is m.Open
        if not hmac.compare_digest(token, self._token):
            if self._config.session or not opens:
                raise DeniedError("This worker belongs to another session. Use your own, or Open.")
            if self._group is not None and self._listener.connected(self._owner):
                raise BusyError(
                    "This worker is serving another pool. Close that, or start another."
                )
        if opens:
            checks.integer("The token's length", len(token), 1, 64)
            stale = token == self._token and generation < self._generation
        else:
            stale = generation != self._generation or id <= self._last_id
        if stale:
            raise self._stale(id, generation)
        self._token, self._generation, self._last_id = token, generation, id
        self._owner = connection

    def _stale(self, id: int, generation: int) -> UsageError:
        """This is what keeps a delayed or repeated request from being applied."""
        return UsageError(
            f"Request {id} of generation {generation} is stale: this is generation "
            f"{self._generation}, and ids must rise above {self._last_id}."
        )

    def _handle(self, request: Any) -> Any:
        group, config = self._group, self._config
        if group is not None and isinstance(request, m.EnvRequest):
            reply = group.handle(request)
            if type(request) is m.Step:
                self._counters[0] += len(request.envs)
            elif type(reply) is m.Result and reply.trace:
                self._counters[0] += sum(map(len, reply.trace))
            if reply.failures and type(reply) is m.Result:
                self._counters[1] += len(reply.failures)
            return reply
        match request:
            case m.Open():
                checks.integer("The number of envs", len(request.envs), 1, config.max_envs)
                self._drop_envs()
                self._group = EnvGroup(request, config.catalog, self._generation)
                self._sends_changes, self._deltas = bool(request.deltas), None
                return self._group.opened
            case m.Close():
                self._drop_envs()
                if config.session:
                    self.stop.set()
            case m.Ping():
                pass
            case m.Share() if group is not None:
                if self._fd_socket is None:
                    raise no_memory(group.size)
                group.share(self._fd_socket.take_memory(self._token, group.size))
            case _ if isinstance(request, m.EnvRequest | m.Share):
                raise UsageError(_NO_ENVS)
            case _:
                raise UsageError(f"A worker does not take {m.wire_type(request)}.")
        return m.Done()

    def _drop_envs(self) -> None:
        group, self._group = self._group, None
        if group is not None:
            group.close()

    def _act_out(self, fault: str) -> list[bytes]:
        if fault == "garbage":
            return [b"\xc1 scripted garbage"]
        if fault == "hang":
            self.stop.wait()
        elif threading.current_thread() is threading.main_thread():
            os.kill(os.getpid(), signal.SIGKILL)
        self.stop.set()  # In a thread, a crash is the socket closing without an answer.
        return []
