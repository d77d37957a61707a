"""Memory for large results, which is used again once the caller has let go of it.

malloc hands large blocks back to the kernel, and the page faults of a fresh one add half to the
time of a lookup. malloc's thresholds belong to the program, so the client keeps some blocks itself.
"""

from __future__ import annotations

import math
import weakref
from typing import Any

import numpy as np
import numpy.typing as npt

SMALLEST = 64 << 10  # Bytes. malloc reuses smaller blocks by itself.
_LARGEST = 16 << 20
# For the whole process. Blocks that are in use count too, and the oldest are forgotten first.
_MOST_BYTES = 32 << 20
_MOST_BLOCKS = 64


class _Block:
    """`memory`, and the array through which every view of it has been made."""

    __slots__ = ("array", "memory", "size")

    def __init__(self, memory: memoryview, array: npt.NDArray[Any]) -> None:
        self.memory, self.size, self.array = memory, len(memory), weakref.ref(array)


# With their sizes, the latest last. A thread claims one by popping it, so there is no lock.
_blocks: dict[_Block, int] = {}


def empty_bytes(count: int) -> npt.NDArray[np.uint8]:
    """As `np.empty(count, np.uint8)`."""
    if not SMALLEST <= count <= _LARGEST:
        return np.empty(count, np.uint8)
    step = 1 << (count.bit_length() - 4)  # So that counts within an eighth share blocks.
    size = -(-count // step) * step
    for block in reversed(_blocks.copy()):
        if block.size == size and block.array() is None and _blocks.pop(block, 0):
            memory = block.memory
            break
    else:
        memory = np.empty(size, np.uint8).data
        _make_room(size)
    # Its base is no array, so NumPy has its views keep it alive, and not just the memory.
    array = np.frombuffer(memory, np.uint8, count)
    _blocks[_Block(memory, array)] = size
    return array


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> npt.NDArray[Any]:
    """As `np.empty`."""
    count = math.prod(shape) * dtype.itemsize
    if count < SMALLEST or dtype.hasobject:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, empty_bytes(count))


def _make_room(size: int) -> None:
    kept = _blocks.copy()
    total, count = sum(kept.values()) + size, len(kept) + 1
    for block in kept:
        if total <= _MOST_BYTES and count <= _MOST_BLOCKS:
            return
        _blocks.pop(block, 0)
        total, count = total - block.size, count - 1
