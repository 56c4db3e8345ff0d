"""The messages of docs/protocol.md. A field with a default may be left out on the wire.

`envs` always lists positions within one worker, in ascending order.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

_STICK = ("UP", "RIGHT", "LEFT", "DOWN", "UPRIGHT", "UPLEFT", "DOWNRIGHT", "DOWNLEFT")
ACTION_MEANINGS = ("NOOP", "FIRE", *_STICK, *(f"{way}FIRE" for way in _STICK))
NO_FRAME = 255  # Pads the rows of an array of ALE action codes.

# Values of `EnvSpec.kind`.
MULTI_AGENT, MULTI_AGENT_ATARI = MULTI_AGENT_KINDS = ("seats", "atari_seats")
ATARI_KINDS = ("atari", "mock", MULTI_AGENT_ATARI)

EMULATORS = ("console", "ale")  # The first is the default.
# How consoles can be asked to differ from the usual: see docs/protocol.md.
UNPOOLED, STOP_AT_LIFE, CAP_AFTER_PROLOGUE, STRENGTHS = CONVENTIONS = (
    "unpooled",
    "stop_at_life",
    "cap_after_prologue",
    "strengths",
)
MAX_STRENGTH = 100.0  # It turns a paddle all the way.
MAILBOX = 1  # The version of a mailbox's layout,
MAILBOX_TASKS_PER_ENV = 32  # whose queue holds so many tasks for each env.


@dataclass(slots=True, kw_only=True)
class EnvSpec:
    """One env that a worker is asked to host."""

    kind: str  # "atari", "mock", "gym", "callable", "seats" or "atari_seats"
    name: str
    options: dict[str, Any] = field(default_factory=dict)
    index: int = 0  # Its place in the pool, for error texts and the mock's script.


@dataclass(slots=True, kw_only=True)
class AtariInfo:
    """What a client must know to drive an Atari env or a mock, and to read its screens."""

    screen_size: list[int]
    actions: list[int]  # The minimal set, as ALE action codes.
    action_meanings: list[str]
    rgb_palette: np.ndarray
    gray_palette: np.ndarray


@dataclass(slots=True, kw_only=True)
class Description:
    """One hosted env. States move only between envs of the same `identity`."""

    name: str
    identity: str
    console: AtariInfo | None = None
    metadata: dict[str, Any] = field(default_factory=dict)


@dataclass(slots=True, kw_only=True)
class Failure:
    """One env's part of a request failed; the others went on."""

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
    version: int
    role: str  # "server" or "worker"
    software: str = ""
    capabilities: list[str] = field(default_factory=list)
    cores: int = 1
    pid: int = 0
    env: EnvSpec | None = None  # What a worker that runs on its own hosts,
    env_id: str | None = None  # and the Atari id that it was given, if that sets any rules.


@dataclass(slots=True, kw_only=True)
class Open:
    """Create a worker's envs, dropping any earlier ones. Answered by Opened."""

    envs: list[EnvSpec]
    observe: str = "screens"  # Consoles only: "screens", "reduced" or "ram".
    reduction: dict[str, Any] = field(default_factory=dict)
    extras: list[str] = field(default_factory=list)  # Consoles only: "ram", "screen".
    max_episode_frames: int | None = None
    illegal_action: str = "allow"
    deltas: bool | None = None  # Rows that travel in frames may come as `Result.changes`.
    emulator: str | None = None  # Atari games only: one of EMULATORS.
    mailbox: int | None = None  # The version of one that the client would like to share.
    conventions: list[str] | None = None  # Consoles of one player only: some of CONVENTIONS.
    objects: bool | None = None  # Only to a pool's own server: values and infos may be pickles.


@dataclass(slots=True, kw_only=True)
class Opened:
    envs: list[Description]
    observation_space: dict[str, Any]
    action_space: dict[str, Any]
    fields: list[Any]  # [name, dtype, shape, offset] of each field of a row.
    row_bytes: int
    seats: int = 1
    action_meta_size: int = 0
    seat_names: list[str] | None = None  # Only of multi-agent envs, even those with one seat.
    mailbox: int | None = None  # Open's, if the worker can take such a one.
    branches: bool | None = None  # With a mailbox: whether these envs take Branch.
    traits: dict[str, Any] | None = None  # Of the first env: its metadata, its spaces' generators.
    checkpoints: bool | None = None  # Whether these envs take CloneState's `checkpoint`.
    emulator: str | None = None  # Atari games only: "ale" if ALE runs any of them, else "console".
    machine_code: bool | None = None  # Whether the worker runs generated machine code for them.
    fallback_reason: str | None = None  # Why it cannot, if they would be faster with it.


@dataclass(slots=True, kw_only=True)
class Share:
    """Write rows to the memfd waiting on the worker's side socket. Answered by Done."""

    mailbox: int | None = None  # Opened's, if one follows the rows.
    frames: int | None = None  # Of each step that it asks of a console.


@dataclass(slots=True, kw_only=True)
class Attach:
    """Stack the observations of tasks in two memfds from the side socket. Answered by Done."""

    number: int  # By which tasks and the side socket name it.
    first_slot: int  # The place of the worker's first env in the history.
    depth: int
    zero_padded: bool
    in_history: list[int]  # Where each array of the observation begins.
    in_batch: list[int]
    batch_bytes: int
    batch_rows: int


@dataclass(slots=True, kw_only=True)
class Reset:
    """Start new episodes. Answered by Result."""

    envs: list[int]
    seeds: list[int | None]
    options: dict[str, Any] | None = None
    prologue: np.ndarray | None = None  # Consoles only: ALE codes to play first, (envs, frames).
    keep_game: list[bool] | None = None  # Consoles only: go on with a game that is not over.
    # Consoles only: show the prologue's last two frames, not only the last.
    pool_prologue: list[bool] | None = None


@dataclass(slots=True, kw_only=True)
class Step:
    """Advance envs once. Answered by Result."""

    envs: list[int]
    actions: list[np.ndarray]  # One array per leaf of the action space, (envs, ...).


@dataclass(slots=True, kw_only=True)
class Rollout:
    """Advance envs many times, each until its episode ends. Answered by Result, with a trace."""

    envs: list[int]
    actions: list[np.ndarray]  # (envs, steps, ...)
    life_loss_floor: int | None = None  # Also stop at a lost life that leaves at least so many.


@dataclass(slots=True, kw_only=True)
class Branch:
    """Restore consoles from cells, roll out, and clone to cells. Answered by Result, with steps."""

    envs: list[int]
    memory: int  # The number under which the cells' memfd went to the side socket.
    sources: np.ndarray
    targets: np.ndarray
    playing: np.ndarray  # False for an env that is to play no step.
    actions: np.ndarray  # (envs, steps, frames)
    life_loss_floor: int | None = None


@dataclass(slots=True, kw_only=True)
class CloneState:
    """Answered by States."""

    envs: list[int]
    checkpoint: int | None = None  # Also leave a standby, under this number.
    keep: int | None = None  # First end all standbys but that of this checkpoint.


@dataclass(slots=True, kw_only=True)
class Commit:
    """End all standbys but that of this checkpoint. Answered by Done."""

    checkpoint: int


@dataclass(slots=True, kw_only=True)
class RestoreState:
    """Answered by Result, with the rows of clone time."""

    envs: list[int]
    states: list[np.ndarray]
    seeds: list[int | None] | None = None  # New random streams to go on with.
    blind: bool | None = None  # The rows may lack the observation and the screen.


@dataclass(slots=True, kw_only=True)
class Render:
    """Answered by Values."""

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
    """Answered by Values, all None."""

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
    rows: np.ndarray | None = None  # uint8 (envs, row_bytes); absent with shared memory.
    infos: list[dict[Any, Any]] | None = None
    failures: list[Failure] | None = None
    trace: list[np.ndarray] | None = None  # Per env, the row of each step that a rollout played.
    # In place of `rows`: a bit per 8 bytes, and the u8 words that changed.
    changes: list[np.ndarray] | None = None
    played: list[int] | None = None  # With id 0: the envs of a run of tasks, which this answers.
    steps: np.ndarray | None = None  # That each env of a Branch played. One trace has all of them.


@dataclass(slots=True, kw_only=True)
class States:
    states: list[np.ndarray | None]
    failures: list[Failure] | None = None
    no_standby: str | None = None  # Of a checkpoint: why there is none.
    cost_s: float | None = None  # Of a checkpoint: the processor time that it took.


@dataclass(slots=True, kw_only=True)
class Values:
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
    """One worker that a client wants."""

    envs: int
    generation: int = 0
    game: str = ""  # A hint: the server may load this game before it forks.
    reduces: bool = False  # A hint: the server may load the pixel kernel before it forks.
    mailbox: bool = False  # A hint: likewise a mailbox's code.
    checkpoint: int | None = None  # If a lost worker has left a standby here, that takes over.


@dataclass(slots=True, kw_only=True)
class Launch:
    """Ask a server for workers, in a new session unless the token names one. See Launched."""

    workers: list[Order]
    label: str = ""
    keep: list[int] | None = None  # First end all of the session's workers but these.


@dataclass(slots=True, kw_only=True)
class Lease:
    """Where a launched worker listens: on `path` for ipc, else on the server's host at `port`."""

    worker: int
    pid: int
    path: str = ""
    port: int = 0
    resumed: bool | None = None  # It is the standby of the Order's checkpoint.


@dataclass(slots=True, kw_only=True)
class Launched:
    session: bytes  # The token for the server and for these workers.
    workers: list[Lease]


@dataclass(slots=True, kw_only=True)
class Release:
    """End one of the session's workers after a fault. Answered by Released."""

    worker: int
    gone: bool = False  # Its connection closed, so it is probably about to exit by itself.


@dataclass(slots=True, kw_only=True)
class Released:
    exit_code: int | None = None  # Negative for a signal; absent if it was still alive.


@dataclass(slots=True, kw_only=True)
class Status:
    """Answered by Report."""


@dataclass(slots=True, kw_only=True)
class Report:
    status: dict[str, Any]


EnvRequest = Reset | Step | Rollout | Branch | CloneState | RestoreState | Render | Call | SetAttr
EnvReply = Result | States | Values
Message = (
    EnvRequest
    | EnvReply
    | Hello
    | Welcome
    | Open
    | Opened
    | Share
    | Attach
    | Commit
    | Ping
    | Close
    | Done
    | Error
    | Launch
    | Launched
    | Release
    | Released
    | Status
    | Report
)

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
