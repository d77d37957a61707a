"""Turns a NumPy index into the arguments of a strided slice, or into coordinates."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from tensoryard._base._tensors import Array
from tensoryard._protocol import _framing

_NOTHING = np.dtype([])
_INT64 = np.iinfo(np.int64)


def _entries(index: Any) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)


def is_basic(index: Any) -> bool:
    """Whether `index` has only integers, slices, `...` and None."""
    return all(
        entry is None
        or entry is Ellipsis
        or (isinstance(entry, (slice, int, np.integer)) and not isinstance(entry, bool))
        for entry in _entries(index)
    )


def _int64(number: Any) -> int:
    return min(max(operator.index(number), _INT64.min), _INT64.max)


def strided_slice(index: Any) -> tuple[dict[str, Array], _framing.Attrs]:
    """Returns the inputs and attributes of the strided slice that equals a basic index."""
    masks = dict.fromkeys(("begin", "end", "ellipsis", "new_axis", "shrink_axis"), 0)
    rows = []
    for place, entry in enumerate(_entries(index)):
        # Keeps the masks within int64. The daemon refuses such a long index.
        bit = 1 << min(place, 62)
        if isinstance(entry, slice):
            masks["begin"] |= bit if entry.start is None else 0
            masks["end"] |= bit if entry.stop is None else 0
            step = 1 if entry.step is None else entry.step
            rows.append([_int64(entry.start or 0), _int64(entry.stop or 0), _int64(step)])
        elif entry is None or entry is Ellipsis:
            masks["new_axis" if entry is None else "ellipsis"] |= bit
            rows.append([0, 0, 1])
        else:
            masks["shrink_axis"] |= bit
            rows.append([_int64(entry), 0, 1])
    begin, end, strides = np.array(rows, np.int64).reshape(-1, 3).T
    attrs = _framing.attrs(**{f"{name}_mask": ("int", mask) for name, mask in masks.items()})
    return {"begin": begin, "end": end, "strides": strides}, attrs


def coordinates(index: Any, shape: tuple[int, ...], max_bytes: int) -> Array | None:
    """Returns the coordinates that any NumPy index selects, on the leading axes that it indexes.

    The last axis of the result holds one coordinate. Returns None if the result would exceed
    `max_bytes`.
    """
    entries = list(_entries(index))
    while entries and isinstance(entries[-1], slice) and entries[-1] == slice(None):
        if any(entry is Ellipsis for entry in entries):
            break
        entries.pop()
    # NumPy checks the whole index, on an array of empty elements that takes no memory.
    np.empty(shape, _NOTHING)[index]
    depth = 0
    for entry in entries:
        if entry is Ellipsis:
            depth = len(shape)
            break
        if entry is not None:
            array = np.asarray(0 if isinstance(entry, slice) else entry)
            depth += array.ndim if array.dtype == bool else 1
    leading = shape[:depth]
    picked = tuple(entries)
    if np.empty(leading, _NOTHING)[picked].size * depth * 8 > max_bytes:
        return None
    if depth == 1 and len(picked) == 1 and (rows := np.asarray(picked[0])).dtype.kind == "i":
        rows = rows.astype(np.int64)  # Plain row numbers need no `np.indices` over a long axis.
        return np.where(rows < 0, rows + shape[0], rows)[..., None]
    if depth == 0:
        return np.empty((*np.empty(())[picked].shape, 0), np.int64)
    axes = np.indices(leading, np.int64, sparse=True)
    return np.stack([np.broadcast_to(axis, leading)[picked] for axis in axes], axis=-1)
