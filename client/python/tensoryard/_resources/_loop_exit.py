"""Tells a loop that is left by `break` from one that is left by an exception."""

from __future__ import annotations

import dis
import inspect

# The instructions by which `break` and `return` drop a `for` statement's iterator. None can raise.
_DROPS_ITERATOR = {"POP_TOP", "POP_ITER"}
# Where a generator stands while it is being closed.
_SUSPENDED = {"YIELD_VALUE", "YIELD_FROM", "RESUME", "CLEANUP_THROW"}


def is_left_by_break() -> bool:
    """Whether the calling generator is being closed because its loop ran `break` or `return`.

    Python closes a generator in the same way for those and for an exception, and passes it nothing.
    But the frame that drops the generator shows which instruction it is at. This looks past our own
    wrappers, and past generators that are being closed in turn, such as a progress bar's. It gives
    False whenever it cannot tell.
    """
    frame = inspect.currentframe()
    while frame is not None:
        instruction = dis.opname[frame.f_code.co_code[frame.f_lasti]]
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in ("tensoryard", "contextlib") and instruction not in _SUSPENDED:
            return instruction in _DROPS_ITERATOR
        frame = frame.f_back
    return False
