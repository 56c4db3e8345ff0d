"""The worker's main loop. It answers one request at a time, for one pool at a time."""

from __future__ import annotations

import contextlib
import hmac
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

from envwire.protocol import checks, codec, limits
from envwire.protocol import messages as m
from envwire.protocol.addresses import Address
from envwire.protocol.errors import BusyError, DeniedError, ProtocolError, UsageError
from envwire.steppath import state_buffers
from envwire.steppath.deltas import Deltas
from envwire.system import machine
from envwire.system.processes import children
from envwire.system.spin import Spin
from envwire.workers.backends.mock import ScriptedFault
from envwire.workers.branching import branch
from envwire.workers.config import WorkerConfig
from envwire.workers.env_group import EnvGroup, failure_of
from envwire.workers.fd_socket import FdSocket, Offer, listen_for_fds
from envwire.workers.listener import TICK_MS, Listener
from envwire.workers.mailbox import RemoteMailbox, SharedMailbox, compiled_part
from envwire.workers.standby import Forked

_CAPABILITIES = ["clone", "render", "rollout", "call", "ram", "reduce", "deltas", "conventions"]
_FOREIGN = "This worker belongs to another session. Use your own, or Open."
_NO_ENVS = "This worker has no envs. Send Open first."


class Worker:
    """Checks each request's session token and id, and passes the request to the worker's envs.

    In this class, the "owner" is the client whose token the worker accepts.

    Args:
        server: A listening socket. The Worker takes ownership of it.
        address: That socket's address.
        config: Which envs the worker may host, and for whom.
        fd_server: The side socket, if `listen_for_fds` was already called before a fork.
        inherited: The envs of a standby that takes over. The first Open reuses them.

    Attributes:
        stop: Set this event to make `run` return.
    """

    def __init__(
        self,
        server: socket.socket,
        address: Address,
        config: WorkerConfig,
        fd_server: socket.socket | None = None,
        inherited: EnvGroup | None = None,
    ) -> None:
        self._inherited = inherited
        self.stop = threading.Event()
        self._config = config
        self._fd_socket = FdSocket(fd_server or listen_for_fds(address)) if address.path else None
        self._listener = Listener(server, address, config.keys, track=not config.session)
        self._spin = Spin(config.spin_s)
        self._counters = config.counters.data
        self._sends_changes = False
        self._deltas: tuple[bytes, Deltas] | None = None  # The peer, and the rows last sent to it.
        self._group: EnvGroup | None = None
        self._mailbox: SharedMailbox | RemoteMailbox | None = None
        self._token, self._peer = config.session, b""
        self._generation = self._last_id = self._owner_connection = 0
        # The `Branch.memory` that is mapped now, and its state buffers.
        self._branch_memory = 0, state_buffers.in_memory(b"")

    def run(self) -> None:
        """Serve until `stop` is set. In a newly forked standby, this raises `Forked` instead."""
        with contextlib.ExitStack() as cleanup:
            listening = cleanup.enter_context(contextlib.ExitStack())
            listening.callback(self._listener.close)
            if self._fd_socket is not None:
                cleanup.callback(self._fd_socket.close)
            cleanup.callback(self._drop_envs)
            try:
                self._serve()
            except Forked as forked:
                # Leave the listener open: closing waits for ZeroMQ's threads, which a fork does not
                # have.
                listening.pop_all()
                forked.group, self._group = self._group, None
                raise

    def _serve(self) -> None:
        listener, stop = self._listener, self.stop
        while not stop.is_set():
            if isinstance(self._mailbox, SharedMailbox):
                may_block = bool(self._config.session)
                self._play_tasks(self._mailbox.serve, self._last_id, stop, may_block)
            elif self._config.spin_s:
                self._spin.wait(listener.poll, TICK_MS)
            if not stop.is_set() and (received := listener.receive()):
                frames, is_owner = self._answer(*received)
                if frames:
                    listener.send(received[0], frames, stop if is_owner else None)

    def _play_tasks(self, play: Callable[..., m.Result | None], *arguments: Any) -> None:
        """Call the mailbox's `serve` or `play_queued`, and send each reply, until there is none."""
        while not self.stop.is_set():
            try:
                if (reply := play(*arguments)) is None:
                    return
                frames = self._encode_task_reply(reply)
            except ScriptedFault as fault:
                frames = self._simulate_fault(str(fault))
            if frames:
                self._listener.send(self._peer, frames, self.stop)

    def _encode_task_reply(self, reply: m.Result) -> list[bytes]:
        try:
            return codec.encode(reply, 0, b"", self._generation)
        except Exception as error:  # Infos may exceed the protocol's limits.
            failures = [failure_of(env, error) for env in reply.played or ()]
            failed = m.Result(played=reply.played, failures=failures)
            return codec.encode(failed, 0, b"", self._generation)

    def _answer(self, peer: bytes, frames: list[Any], connection: int) -> tuple[list[bytes], bool]:
        """Return the reply's frames, and whether the request came from the owner."""
        id = generation = 0
        is_owner = False
        try:
            request, id, token, generation = codec.decode(frames)
            if type(request) is m.Hello:
                return codec.encode(self._welcome(request), id, b"", generation), False
            if type(request) is m.Tasks:
                mailbox = self._remote_mailbox(token, generation)
                reply = mailbox.play_message(frames[-1], self._last_id)
                return [] if reply is None else self._encode_task_reply(reply), True
            if type(request) is m.Share and request.remote:
                self._admit(request, id, token, generation, self._owner_connection)
                self._share_remotely(request, peer, id)
                return [], True
            self._admit(request, id, token, generation, connection)
            is_owner, self._peer = True, peer
            if isinstance(self._mailbox, SharedMailbox) and type(request) is not m.Open:
                self._play_tasks(
                    self._mailbox.play_queued, id - 1
                )  # Tasks posted before this request.
                if self.stop.is_set():
                    return [], True
            reply = self._handle(request)
            return self._encode(peer, getattr(request, "envs", None), reply, id), True
        except (Exception, ScriptedFault) as error:
            return self._error_reply(error, id, generation), is_owner

    def _remote_mailbox(self, token: bytes, generation: int) -> RemoteMailbox:
        """Return the mailbox for a Tasks message, or refuse the message."""
        if not hmac.compare_digest(token, self._token):
            raise DeniedError(_FOREIGN)
        if not isinstance(self._mailbox, RemoteMailbox) or generation != self._generation:
            raise UsageError("This worker has no remote mailbox of that generation. Share one.")
        return self._mailbox

    def _share_remotely(self, request: m.Share, peer: bytes, id: int) -> None:
        """Set up a mailbox whose rows go to `peer`. The reply goes to the owner's connection."""

        def send(frame: bytes) -> None:
            self._listener.send(peer, [frame], self.stop)

        try:
            if self._group is None:
                raise UsageError(_NO_ENVS)
            self._set_mailbox(RemoteMailbox(self._group, request, self._config, send))
            reply = codec.encode(m.Done(), id, b"", self._generation)
        except Exception as error:
            reply = self._error_reply(error, id, self._generation)
        self._listener.send(self._peer, reply, self.stop)

    def _error_reply(self, error: BaseException, id: int, generation: int) -> list[bytes]:
        if isinstance(error, ScriptedFault):
            return self._simulate_fault(str(error))
        id = error.request_id if isinstance(error, ProtocolError) and not id else id
        return codec.encode(codec.describe(error), id, generation=generation)

    def _encode(self, peer: bytes, envs: Any, reply: Any, id: int) -> list[bytes]:
        """Encode a reply. Send its rows as deltas, if requested and if the deltas are smaller."""
        if not (self._sends_changes and type(reply) is m.Result and reply.rows is not None):
            return codec.encode(reply, id, b"", self._generation)
        assert self._group is not None
        if self._deltas is None or self._deltas[0] != peer:
            opened = self._group.opened
            self._deltas = peer, Deltas(len(opened.envs), opened.row_bytes)
        deltas, rows = self._deltas[1], reply.rows
        if (changes := deltas.changes(envs, rows)) is not None:
            reply.rows, reply.changes = None, changes
        frames = codec.encode(reply, id, b"", self._generation)
        deltas.keep(envs, rows)  # Only after encoding: a reply that is too large is never sent.
        return frames

    def _welcome(self, hello: m.Hello) -> m.Welcome:
        return m.Welcome(
            version=codec.agree_on_version(hello),
            role="worker",
            software=f"envwire {machine.version_of()}",
            capabilities=_CAPABILITIES + ["shared_memory"] * (self._fd_socket is not None),
            pid=os.getpid(),
            env=self._config.env,
            env_id=self._config.env_id,
        )

    def _admit(self, request: Any, id: int, token: bytes, generation: int, connection: int) -> None:
        """Refuse a stale request, or one from another session. Otherwise record its id."""
        opens = type(request) is m.Open
        if not hmac.compare_digest(token, self._token):
            if self._config.session or not opens:
                raise DeniedError(_FOREIGN)
            if self._group is not None and self._listener.connected(self._owner_connection):
                raise BusyError(
                    "This worker is serving another pool. Close that, or start another."
                )
        if opens:
            checks.integer("The token's length", len(token), 1, 64)
            stale = token == self._token and generation < self._generation
        else:
            stale = generation != self._generation or id <= self._last_id
        if stale:
            # A delayed or repeated request must not be applied.
            raise UsageError(
                f"Request {id} of generation {generation} is stale: this is generation "
                f"{self._generation}, and ids must rise above {self._last_id}."
            )
        self._token, self._generation, self._last_id = token, generation, id
        self._owner_connection = connection

    def _handle(self, request: Any) -> Any:
        group, config = self._group, self._config
        if group is not None and isinstance(request, m.EnvRequest):
            return self._handle_envs(group, request)
        match request:
            case m.Open():
                checks.integer("The number of envs", len(request.envs), 1, config.max_envs)
                self._drop_envs()
                self._group = self._inherited or EnvGroup(
                    request, config.catalog, self._generation, config.spin_s
                )
                self._inherited = None
                self._sends_changes = bool(request.deltas)
                self._deltas, self._branch_memory = None, (0, state_buffers.in_memory(b""))
                if request.mailbox == m.MAILBOX and compiled_part():
                    self._group.offer_mailbox()
                return self._group.opened
            case m.Close():
                errors = self._drop_envs()
                # Do not exit, or ZeroMQ could drop the reply. The server will kill this process, so
                # flush what the envs have printed.
                children.flush_output()
                if errors:
                    raise errors[0]
            case m.Commit() if config.standbys is not None:
                config.standbys.keep_only(request.checkpoint)
            case m.Ping() | m.Commit():
                pass
            case m.Share() if group is not None:
                with self._offer(0) as offer:
                    self._share(group, request, offer)
            case m.Attach() if group is not None:
                with self._offer(request.number) as offer:
                    if not isinstance(self._mailbox, SharedMailbox):
                        raise UsageError("Only a shared mailbox can be attached. Share one first.")
                    self._mailbox.attach(request, offer)
            case _ if isinstance(request, m.EnvRequest | m.Share | m.Attach):
                raise UsageError(_NO_ENVS)
            case _:
                raise UsageError(f"A worker does not take {type(request).__name__}.")
        return m.Done()

    def _handle_envs(self, group: EnvGroup, request: Any) -> Any:
        """Carry out a request for envs, and count its steps and errors."""
        if type(request) is m.Branch:
            return self._branch(group, request)
        if type(request) is m.CloneState and request.checkpoint:
            return self._checkpoint(group, request, request.checkpoint)
        reply = group.handle(request)
        if type(request) is m.Step:
            self._counters[0] += len(request.envs)
        elif type(reply) is m.Result and reply.trace:
            self._counters[0] += sum(map(len, reply.trace))
        if reply.failures and type(reply) is m.Result:
            self._counters[1] += len(reply.failures)
        return reply

    def _branch(self, group: EnvGroup, request: m.Branch) -> m.Result:
        if request.memory != self._branch_memory[0]:
            with self._offer(request.memory) as offer:
                memory = offer.memory(0, limits.STATE_BUFFER_BYTES)
            self._branch_memory = request.memory, state_buffers.in_memory(memory)
        reply = branch(group, request, self._branch_memory[1])
        self._counters[0] += 0 if reply.steps is None else int(reply.steps.sum())
        return reply

    def _checkpoint(self, group: EnvGroup, request: m.CloneState, number: int) -> m.States:
        """Take a recovery checkpoint: clone the envs, and fork a standby if they allow it.

        The cloned states are needed even with a standby, in case this whole host is lost.
        """
        checks.integer("checkpoint", number, 1, 2**62)
        began, standbys = time.thread_time(), self._config.standbys
        reply = group.handle(request)
        assert type(reply) is m.States
        if standbys is None or not group.needs_standby:
            reply.no_standby = "only a server's workers on Linux have one"
        else:
            standbys.keep_only(request.keep or 0)
            saved_rows = group.copy_rows()
            try:
                if obstacle := standbys.obstacle():
                    reply.no_standby = f"the env has {obstacle}"
                else:
                    standbys.fork(number)
            except OSError as error:
                reply.no_standby = f"the fork failed ({error.strerror})"
            except Forked:
                group.unshare(saved_rows)
                raise
        reply.cost_s = time.thread_time() - began
        return reply

    def _offer(self, number: int) -> contextlib.closing[Offer]:
        """Return the descriptors that the owner has sent to the side socket with this number."""
        found = self._fd_socket.take(self._token, number) if self._fd_socket else Offer([])
        return contextlib.closing(found)

    def _share(self, group: EnvGroup, request: m.Share, offer: Offer) -> None:
        mailbox = None
        if request.mailbox is None:
            group.move_rows(offer.memory(0, group.size), is_shared=True)
        else:
            mailbox = SharedMailbox(group, request, self._config, offer, self._listener)
        self._set_mailbox(mailbox)

    def _set_mailbox(self, mailbox: SharedMailbox | RemoteMailbox | None) -> None:
        if self._mailbox is not None:
            self._mailbox.close()
        self._mailbox = mailbox

    def _drop_envs(self) -> list[Exception]:
        self._set_mailbox(None)
        group, self._group = self._group, None
        return [] if group is None else group.close()

    def _simulate_fault(self, fault: str) -> list[bytes]:
        """Carry out a mock's scripted "garbage", "hang" or "crash". Return any frames to send."""
        if fault == "garbage":
            return [b"\xc1 scripted garbage"]
        if fault == "hang":
            self.stop.wait()
        elif threading.current_thread() is threading.main_thread():
            os.kill(os.getpid(), signal.SIGKILL)
        self.stop.set()  # A worker in a thread "crashes" by closing its socket without a reply.
        return []
