"""A cache of memory blocks for large results. A block is reused once no array refers to it.

malloc returns large blocks to the kernel, and the page faults of a fresh block add half to the time
of a lookup. A library should not change the program's malloc thresholds, so the client keeps some
blocks itself.
"""

from __future__ import annotations

import math
import weakref
from typing import Any

import numpy as np
import numpy.typing as npt

SMALLEST = 64 << 10  # Bytes. malloc reuses smaller blocks by itself.
_LARGEST = 16 << 20
# Limits on the cache, for the whole process. Blocks in use count too. The oldest are dropped first.
_MOST_BYTES = 32 << 20
_MOST_BLOCKS = 64


class _Block:
    """A block of memory and a weak reference to the array on it. Free once that array is gone."""

    __slots__ = ("array", "memory", "size")

    def __init__(self, memory: memoryview, array: npt.NDArray[Any]) -> None:
        self.memory, self.size, self.array = memory, len(memory), weakref.ref(array)


# Maps each block to its size, the most recently used last. A thread claims a block by popping it,
# so no lock is needed.
_blocks: dict[_Block, int] = {}


def empty_bytes(count: int) -> npt.NDArray[np.uint8]:
    """Like `np.empty(count, np.uint8)`, but reuses a cached block if one fits."""
    if not SMALLEST <= count <= _LARGEST:
        return np.empty(count, np.uint8)
    # Round up by at most an eighth, so that similar sizes share blocks.
    step = 1 << (count.bit_length() - 4)
    size = -(-count // step) * step
    for block in reversed(_blocks.copy()):
        if block.size == size and block.array() is None and _blocks.pop(block, 0):
            memory = block.memory
            break
    else:
        memory = np.empty(size, np.uint8).data
        _make_room(size)
    # The base of this array is a memoryview, so NumPy makes every view refer to this array itself.
    # The weak reference therefore lasts as long as any view does.
    array = np.frombuffer(memory, np.uint8, count)
    _blocks[_Block(memory, array)] = size
    return array


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> npt.NDArray[Any]:
    """Like `np.empty`, but a large array reuses a cached block if one fits."""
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
