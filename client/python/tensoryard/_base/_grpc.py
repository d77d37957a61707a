"""Imports grpcio with its fork handlers on, without which a forked worker can hang."""

import os

# grpcio reads the variable on import. It is removed again so that child programs do not inherit it.
_SWITCH = "GRPC_ENABLE_FORK_SUPPORT"
_was_set = _SWITCH in os.environ
os.environ.setdefault(_SWITCH, "1")
try:
    import grpc
finally:
    if not _was_set:
        del os.environ[_SWITCH]

__all__ = ["grpc"]
