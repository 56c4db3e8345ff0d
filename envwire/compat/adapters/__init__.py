"""The classes that wrap a pool in another library's interface, one module per library.

Users get them from the constructors in `envwire.compat`, and do not import them. `pending` and
`unbatching` are helpers that several adapters share.
"""
