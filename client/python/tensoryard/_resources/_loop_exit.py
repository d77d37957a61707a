"""Tells a loop that is left by an exception from one that is left in any other way."""

from __future__ import annotations

import dis
import gc
import inspect
import types

# The instructions by which `break` and `return` drop a `for` statement's iterator. None can raise.
_DROPS_ITERATOR = {"POP_TOP", "POP_ITER"}
# These always raise, and may add no entry to the traceback.
_RAISES = {"RAISE_VARARGS", "RERAISE"}
# Where a generator stands while it is being closed.
_SUSPENDED = {"YIELD_VALUE", "YIELD_FROM", "RESUME", "CLEANUP_THROW"}


def is_left_by_exception() -> bool:
    """Whether the calling generator is being closed because an exception has ended its loop.

    Python closes a generator in the same way whatever the cause, and hides the exception meanwhile.
    So this looks at the frame that drops the generator, past our own wrappers, and past generators
    that are being closed in turn, such as a progress bar's.
    """
    frame = inspect.currentframe()
    while frame is not None:
        instruction = dis.opname[frame.f_code.co_code[frame.f_lasti]]
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in ("tensoryard", "contextlib") and instruction not in _SUSPENDED:
            return instruction in _RAISES or (
                instruction not in _DROPS_ITERATOR and _has_raised(frame)
            )
        frame = frame.f_back
    return False


def _has_raised(frame: types.FrameType) -> bool:
    """Whether a traceback points at the frame's current instruction."""
    return any(
        isinstance(each, types.TracebackType) and each.tb_lasti == frame.f_lasti
        for each in gc.get_referrers(frame)
    )
