"""The messages of the wire protocol, one dataclass each. docs/protocol.md specifies them.

The names are the wire format: a message's class name is its "type", and a field's name is its key.
Never rename either. A field with a default may be left out on the wire.

In the requests from Reset to SetAttr, `envs` lists indices within one worker, in ascending order.
Their other lists and arrays have one entry for each of those envs.

The "side socket" is a worker's second unix socket, on which it receives file descriptors.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

_STICK = ("UP", "RIGHT", "LEFT", "DOWN", "UPRIGHT", "UPLEFT", "DOWNRIGHT", "DOWNLEFT")
ACTION_MEANINGS = ("NOOP", "FIRE", *_STICK, *(f"{way}FIRE" for way in _STICK))
NO_FRAME = 255  # Padding after the last frame in an array of ALE action codes.

# Values of `EnvSpec.kind`. An "Atari env" is any env of ATARI_KINDS, including the mock.
MULTI_AGENT, MULTI_AGENT_ATARI = MULTI_AGENT_KINDS = ("seats", "atari_seats")
ATARI_KINDS = ("atari", "mock", MULTI_AGENT_ATARI)
GAME_KINDS = ("atari", MULTI_AGENT_ATARI)  # An "Atari game" is an Atari env other than the mock.

EMULATORS = ("console", "ale")  # The first is the default.
# Optional changes to how an Atari env steps, which reproduce other libraries' behavior. See
# docs/protocol.md.
UNPOOLED, STOP_AT_LIFE, CAP_AFTER_PROLOGUE, STRENGTHS = CONVENTIONS = (
    "unpooled",
    "stop_at_life",
    "cap_after_prologue",
    "strengths",
)
# The largest strength that a worker accepts. A continuous action's strength scales how far a frame
# turns a paddle. Strength 1 turns the paddle as far as a discrete action does.
MAX_STRENGTH = 100.0
MAILBOX = 2  # The version of the mailbox's memory layout.
MAILBOX_TASKS_PER_ENV = 32  # A mailbox's queue holds this many tasks for each env of its worker.


@dataclass(slots=True, kw_only=True)
class EnvSpec:
    """One env that a worker is asked to host."""

    kind: str  # "atari", "mock", "gym", "callable", "seats" or "atari_seats"
    name: str
    options: dict[str, Any] = field(default_factory=dict)
    index: int = 0  # The env's index in the pool, for error messages and scripted faults.


@dataclass(slots=True, kw_only=True)
class AtariInfo:
    """What a client needs to know to choose an Atari env's actions and decode its screens."""

    screen_size: list[int]
    actions: list[int]  # The game's minimal action set, as ALE action codes.
    action_meanings: list[str]
    rgb_palette: np.ndarray
    gray_palette: np.ndarray


@dataclass(slots=True, kw_only=True)
class Description:
    """One env that a worker hosts. A state can be restored in any env with the same `identity`."""

    name: str
    identity: str
    console: AtariInfo | None = None  # Set for Atari envs only.
    metadata: dict[str, Any] = field(default_factory=dict)


@dataclass(slots=True, kw_only=True)
class Failure:
    """One env's error within a reply. The request's other envs were not affected."""

    env: int
    code: int
    message: str
    traceback: str = ""


@dataclass(slots=True, kw_only=True)
class Hello:
    """Ask a server or worker who it is. Answered by Welcome."""

    version: int


@dataclass(slots=True, kw_only=True)
class Welcome:
    """A server's or worker's identity, and the protocol version that both sides will use."""

    version: int
    role: str  # "server" or "worker"
    software: str = ""
    capabilities: list[str] = field(default_factory=list)
    cores: int = 1
    pid: int = 0
    env: EnvSpec | None = None  # The env that a standalone worker (`envwire worker`) hosts.
    # The Atari id of `env`, if the id implies settings (as "Pong-v4" does).
    env_id: str | None = None


@dataclass(slots=True, kw_only=True)
class Open:
    """Create a worker's envs, dropping any earlier ones. Answered by Opened."""

    envs: list[EnvSpec]
    observe: str = "screens"  # Atari envs: "screens", "reduced" or "ram".
    reduction: dict[str, Any] = field(default_factory=dict)  # Atari envs: a `Reduction`'s fields.
    extras: list[str] = field(default_factory=list)  # Atari envs: "ram", "screen".
    # One-player Atari envs: rows list the action codes of up to this many frames played.
    frame_actions: int | None = None
    max_episode_frames: int | None = None
    illegal_action: str = "allow"  # What to do with an action that the env's mask forbids.
    deltas: bool | None = None  # The worker may send `Result.changes` in place of `Result.rows`.
    emulator: str | None = None  # Atari games only: one of EMULATORS.
    mailbox: int | None = None  # The mailbox version that the client would like to use.
    conventions: list[str] | None = None  # Single-player Atari envs: some of CONVENTIONS.
    objects: bool | None = None  # Infos and attributes may be pickled. Private servers only.
    threads: int | None = None  # The threads that may share the steps of games on the console.


@dataclass(slots=True, kw_only=True)
class Opened:
    """The spaces and the row layout of the envs that Open created, and what they support."""

    envs: list[Description]
    observation_space: dict[str, Any]
    action_space: dict[str, Any]
    fields: list[Any]  # [name, dtype, shape, offset] of each field of a row.
    row_bytes: int
    seats: int = 1
    action_meta_size: int = 0  # How many numbers the env gives to describe each action.
    seat_names: list[str] | None = None  # Set for all multi-agent envs, even with one seat.
    mailbox: int | None = None  # Repeats Open's version if the worker supports that mailbox.
    branches: bool | None = None  # Whether these envs have state buffers, and so support Branch.
    threads: int | None = None  # The threads that step these envs, if more than one.
    traits: dict[str, Any] | None = None  # The first env's metadata and its spaces' RNG states.
    checkpoints: bool | None = None  # Whether these envs support `CloneState.checkpoint`.
    emulator: str | None = None  # Atari games only: "ale" if ALE runs any of them, else "console".
    machine_code: bool | None = None  # Whether the worker runs generated machine code for them.
    fallback_reason: str | None = None  # Why machine code cannot run, if it would be faster.


@dataclass(slots=True, kw_only=True)
class Share:
    """Tell a worker to write its rows to shared memory. Answered by Done.

    The client has already sent the memory's file descriptor to the worker's side socket.
    """

    mailbox: int | None = None  # Opened's version, if the memory also holds a mailbox.
    frames: int | None = None  # Atari envs: the number of frames in each mailbox step.
    # No memory is shared. The client will send Tasks, and the worker is to send row frames on the
    # connection that this request came by. The Done goes to the connection of the previous request.
    remote: bool | None = None


@dataclass(slots=True, kw_only=True)
class Tasks:
    """A task batch for a remote mailbox, in the payload frame. Its id is 0. See `Share.remote`."""


@dataclass(slots=True, kw_only=True)
class Attach:
    """Tell a worker where to stack the observations of mailbox tasks. Answered by Done.

    The client has already sent two shared memory files to the side socket: the history, with each
    env's frame stack, and the ring, with the batches that the pool returns.
    """

    number: int  # Identifies these two files, in tasks and on the side socket.
    first_slot: int  # The pool index of the worker's first env.
    depth: int  # Frames in a stack.
    zero_padded: bool  # Whether a reset pads the stack with zeros, not copies of the new frame.
    in_history: list[int]  # The byte offset of each observation leaf in the history.
    in_batch: list[int]  # The byte offset of each observation leaf in a batch.
    batch_bytes: int
    batch_rows: int
    # Multi-agent games: int32 (the pool's envs, seats - 1). An env's observation also goes to the
    # rows that lie this far after its task's row.
    row_offsets: np.ndarray | None = None
    ragged: list[int] | None = None  # The leaves that have no fixed size: see `ragged`.


@dataclass(slots=True, kw_only=True)
class Reset:
    """Start new episodes. Answered by Result.

    An Atari env's "prologue" is the frames that it plays before its first observation, such as
    no-ops.
    """

    envs: list[int]
    seeds: list[int | None]
    options: dict[str, Any] | None = None
    prologue: np.ndarray | None = None  # Atari envs: ALE codes to play first, (envs, frames).
    keep_game: list[bool] | None = None  # Atari envs: continue the game if it is not over.
    # Atari envs: observe the prologue's last two frames, and not only its last.
    pool_prologue: list[bool] | None = None


@dataclass(slots=True, kw_only=True)
class Step:
    """Advance envs once. Answered by Result."""

    envs: list[int]
    actions: list[np.ndarray]  # One array per leaf of the action space, (envs, ...).


@dataclass(slots=True, kw_only=True)
class Rollout:
    """Play several steps; an env stops at its episode's end. Answered by Result, with `trace`."""

    envs: list[int]
    actions: list[np.ndarray]  # (envs, steps, ...)
    # If set, an env also stops when it loses a life and has at least this many lives left.
    life_loss_floor: int | None = None


@dataclass(slots=True, kw_only=True)
class Branch:
    """RestoreState, Rollout and CloneState in one request, for planners. Answered by Result.

    For Atari games only. The states are read from and written to state buffers in shared memory.
    """

    envs: list[int]
    memory: int  # Identifies the state buffers' memory file on the side socket.
    sources: np.ndarray  # For each env, the index of the state buffer to restore from.
    targets: np.ndarray  # For each env, the index of the state buffer to clone to.
    playing: np.ndarray  # False for an env that is only restored and cloned.
    actions: np.ndarray  # (envs, steps, frames)
    life_loss_floor: int | None = None  # As in Rollout.


@dataclass(slots=True, kw_only=True)
class CloneState:
    """Save the envs' states, without changing them. Answered by States."""

    envs: list[int]
    # If set, the clone is the recovery checkpoint of this number, and the worker forks a standby.
    checkpoint: int | None = None
    keep: int | None = None  # First end all standbys except the one at checkpoint `keep`.


@dataclass(slots=True, kw_only=True)
class Commit:
    """End all standbys except the one for this recovery checkpoint. Answered by Done."""

    checkpoint: int


@dataclass(slots=True, kw_only=True)
class RestoreState:
    """Continue from saved states. Answered by Result, with the rows as they were when cloned."""

    envs: list[int]
    states: list[np.ndarray]
    seeds: list[int | None] | None = None  # A seed replaces the random streams in that env's state.
    blind: bool | None = None  # The client does not need the rows' observation and screen.


@dataclass(slots=True, kw_only=True)
class GetRam:
    """Read Atari games' RAM. Answered by Values, which are uint8 (128,)."""

    envs: list[int]


@dataclass(slots=True, kw_only=True)
class SetRam:
    """Write bytes of Atari games' RAM. Answered by Result."""

    envs: list[int]
    addresses: list[int]  # The same for all envs, from 0 to 127.
    values: np.ndarray  # uint8 (envs, addresses)
    # Write the bytes before each later frame, and not now. They replace any that were held before.
    hold: bool | None = None


@dataclass(slots=True, kw_only=True)
class Render:
    """Get each env's rendering. Answered by Values."""

    envs: list[int]


@dataclass(slots=True, kw_only=True)
class Call:
    """Read an attribute, and call it if it is a method. Answered by Values."""

    envs: list[int]
    name: str
    args: list[Any] = field(default_factory=list)
    kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass(slots=True, kw_only=True)
class SetAttr:
    """Set an attribute, to one value per env. Answered by Values, which are all None."""

    envs: list[int]
    name: str
    values: list[Any]


@dataclass(slots=True, kw_only=True)
class Ping:
    """Answered by Done, once everything sent before it is finished."""


@dataclass(slots=True, kw_only=True)
class Close:
    """Close a worker's envs, or a whole session at a server. Answered by Done."""


@dataclass(slots=True, kw_only=True)
class Result:
    """The outcome of a Reset, Step, Rollout, Branch, RestoreState or SetRam."""

    rows: np.ndarray | None = None  # uint8 (envs, row_bytes); absent with shared memory.
    infos: list[dict[Any, Any]] | None = None
    failures: list[Failure] | None = None
    trace: list[np.ndarray] | None = None  # Per env, the row of each step that a rollout played.
    # Delta-encoded `rows`: a bitmap with a bit for each 8-byte word, and the words that changed.
    changes: list[np.ndarray] | None = None
    # For a task batch from the mailbox: the envs that played it. A task batch gets a Result (with
    # id 0) only if it produced failures, or infos that are too large for their buffers.
    played: list[int] | None = None
    # For a Branch: how many steps each env played. `trace` is then one array for all envs.
    steps: np.ndarray | None = None


@dataclass(slots=True, kw_only=True)
class States:
    """One opaque state per env, or None where cloning failed."""

    states: list[np.ndarray | None]
    failures: list[Failure] | None = None
    no_standby: str | None = None  # For a recovery checkpoint: why no standby was forked.
    cost_s: float | None = None  # For a recovery checkpoint: the CPU time that it took.


@dataclass(slots=True, kw_only=True)
class Values:
    """One value per env."""

    values: list[Any]
    spaces: list[int] | None = None  # The positions in `values` that describe a space.
    failures: list[Failure] | None = None


@dataclass(slots=True, kw_only=True)
class Done:
    """A request with nothing to report has succeeded."""


@dataclass(slots=True, kw_only=True)
class Error:
    """The whole request was refused or failed."""

    code: int
    message: str
    traceback: str = ""


@dataclass(slots=True, kw_only=True)
class Order:
    """One worker that a client asks for in Launch."""

    envs: int  # How many envs the worker will host.
    generation: int = 0
    game: str = ""  # A hint: the server may load this game before it forks.
    reduces: bool = False  # A hint: the server may load the pixel kernel before it forks.
    threads: int = 1  # A hint: how many cores the worker will keep busy.
    mailbox: bool = False  # A hint: the server may load the mailbox's code before it forks.
    checkpoint: int | None = None  # Resume a lost worker's standby from this recovery checkpoint.


@dataclass(slots=True, kw_only=True)
class Launch:
    """Ask a server to start workers. Answered by Launched.

    The workers join the session that the request's token names, or else a new session.
    """

    workers: list[Order]
    label: str = ""
    keep: list[int] | None = None  # First end all of the session's workers except these.


@dataclass(slots=True, kw_only=True)
class Lease:
    """Where a launched worker listens: on `path` for ipc, else on the server's host at `port`."""

    worker: int
    pid: int
    path: str = ""
    port: int = 0
    resumed: bool | None = None  # The worker is the standby from `Order.checkpoint`.


@dataclass(slots=True, kw_only=True)
class Launched:
    """The workers that Launch started, in the order of its `workers`."""

    session: bytes  # The token for the server and for these workers.
    workers: list[Lease]


@dataclass(slots=True, kw_only=True)
class Release:
    """End one of the session's workers after a fault. Answered by Released."""

    worker: int
    gone: bool = False  # The worker's connection has closed, so it is probably about to exit.


@dataclass(slots=True, kw_only=True)
class Released:
    """How the released worker ended."""

    exit_code: int | None = None  # Negative for a signal; absent if it was still alive.


@dataclass(slots=True, kw_only=True)
class Status:
    """Ask a server for its sessions and statistics. Answered by Report."""


@dataclass(slots=True, kw_only=True)
class Report:
    """What `envwire status --json` prints."""

    status: dict[str, Any]


EnvRequest = (
    Reset
    | Step
    | Rollout
    | Branch
    | CloneState
    | RestoreState
    | GetRam
    | SetRam
    | Render
    | Call
    | SetAttr
)
EnvReply = Result | States | Values


REPLY_TO: dict[type, type] = {
    Hello: Welcome,
    Open: Opened,
    Share: Done,
    Attach: Done,
    Reset: Result,
    Step: Result,
    Rollout: Result,
    Branch: Result,
    CloneState: States,
    RestoreState: Result,
    GetRam: Values,
    SetRam: Result,
    Render: Values,
    Call: Values,
    SetAttr: Values,
    Commit: Done,
    Ping: Done,
    Close: Done,
    Launch: Launched,
    Release: Released,
    Status: Report,
}
MESSAGES = {*REPLY_TO, *REPLY_TO.values(), Tasks, Error}  # Error can answer any request.
