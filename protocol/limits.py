"""The protocol's version and the sizes beyond which either side refuses."""

PROTOCOL_VERSION = 1

# msgpack can unpack to 70 times its size, so the header is small and bulk goes in the payload.
MAX_HEADER_BYTES = 1 << 20
MAX_PAYLOAD_BYTES = 128 << 20
MAX_FRAMES = 2
# What a TCP peer may have sent that is not yet read: three of the largest messages, or for a
# server, which takes only headers, all its peers together.
MAX_BACKLOG_BYTES = 3 * (MAX_HEADER_BYTES + MAX_PAYLOAD_BYTES)
MAX_SERVER_BACKLOG_BYTES = 8 << 20
MAX_CONTAINER_LENGTH = 1 << 16
MAX_DEPTH = 32
MAX_ARRAY_DIMENSIONS = 8
MAX_TEXT_LENGTH = 1 << 14

MAX_ENVS_PER_WORKER = 1024
MAX_ENVS_PER_POOL = 16_384
MAX_SEATS = 256
MAX_FRAMES_PER_STEP = 1024
MAX_ROLLOUT_STEPS = 4096
MAX_KEPT_STATES = 1 << 22
CELL_BYTES = 4096  # Of the room for a state in shared memory, with its length.
MAX_SPACE_LEAVES = 256
MAX_RAGGED_BYTES = 1 << 16  # Of a part of an observation that has no fixed size, other than text.
MAX_MASKED_ACTIONS = 1 << 16
MAX_SEED = 2**64 - 1
