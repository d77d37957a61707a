"""Maps table keys and resource names to a cluster's 1,024 hash slots.

The hash must match the daemon's. docs/cluster.md specifies it.
"""

from __future__ import annotations

import functools
import zlib

import numpy as np

from tensoryard._base import _tensors
from tensoryard._base._tensors import Array

_FIRST, _SECOND = np.uint64(0xFF51AFD7ED558CCD), np.uint64(0xC4CEB9FE1A85EC53)
_FOLD, _TO_SLOT = np.uint64(33), np.uint64(54)


def _mix(bits: Array) -> Array:
    mixed: Array = bits ^ bits >> _FOLD
    mixed *= _FIRST
    mixed ^= mixed >> _FOLD
    mixed *= _SECOND
    mixed ^= mixed >> _FOLD
    return mixed


def of_keys(keys: Array) -> Array:
    """Returns the hash slot of each key. `keys` is a matrix with one key in each row."""
    if keys.dtype == _tensors.STRING:
        numbers = np.fromiter(map(zlib.crc32, keys.flat), np.uint64, keys.size).reshape(keys.shape)
    else:
        numbers = keys.astype(np.int64, copy=False).view(np.uint64)
    bits = _mix(numbers[:, 0])
    for column in numbers.T[1:]:
        bits = _mix(bits ^ column)
    bits >>= _TO_SLOT
    return bits.view(np.int64)


@functools.lru_cache(maxsize=4096)
def of_name(container: str, name: str) -> int:
    """Returns a resource's hash slot. Only the part of `name` before the first "/" counts."""
    key = [(container or "default").encode(), name.partition("/")[0].encode()]
    return int(of_keys(np.array([key], _tensors.STRING))[0])
