"""The wire format: everything that is sent between processes.

Nothing here opens a socket or generates code. docs/protocol.md is the specification. Read:
- `messages`: one dataclass for each request and reply.
- `codec` and `values`: messages to msgpack frames, and back.
- `rows`: the fixed-size record that holds one env's latest result.
- `spaces`, `ragged`, `actions` and `reduction`: an env's observations and actions.
- `errors`, `checks`, `limits`, `addresses` and `keys`: small helpers that both sides use.
"""
