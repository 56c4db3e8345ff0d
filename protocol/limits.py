"""The protocol's version and size limits. docs/protocol.md says what each one limits."""

PROTOCOL_VERSION = 1

# Unpacked msgpack can take 70 times its size in memory. So the header is kept small, and large
# arrays go in the payload.
MAX_HEADER_BYTES = 1 << 20
MAX_PAYLOAD_BYTES = 128 << 20
MAX_FRAMES = 2
# Limits on the backlog: bytes received from TCP peers but not yet read. A worker or client allows
# three messages of the maximum size. A server only receives headers, so it allows much less.
MAX_BACKLOG_BYTES = 3 * (MAX_HEADER_BYTES + MAX_PAYLOAD_BYTES)
MAX_SERVER_BACKLOG_BYTES = 8 << 20
MAX_CONTAINER_LENGTH = 1 << 16
MAX_DEPTH = 32
MAX_ARRAY_DIMENSIONS = 8
MAX_TEXT_LENGTH = 1 << 14

MAX_ENVS_PER_WORKER = 1024
MAX_THREADS_PER_WORKER = 8
MAX_ENVS_PER_POOL = 16_384
MAX_SEATS = 256
MAX_FRAMES_PER_STEP = 1024
MAX_ROLLOUT_STEPS = 4096
MAX_KEPT_STATES = 1 << 22
STATE_BUFFER_BYTES = 4096  # The size of a state buffer: one Atari state and its length.
INFO_BUFFER_BYTES = 2048  # An info that is larger goes in a message, and not in a mailbox.
MAX_SPACE_LEAVES = 256
MAX_RAGGED_BYTES = 1 << 16  # For a variable-size part of an observation, other than Text.
MAX_MASKED_ACTIONS = 1 << 16
MAX_SEED = 2**64 - 1
