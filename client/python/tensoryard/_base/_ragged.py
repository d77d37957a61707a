"""Ragged inputs: lists of different lengths, as Python, NumPy, pandas or Arrow hold them."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from tensoryard._base import _tensors
from tensoryard._base._tensors import Array


def flatten(value: Any, what: str) -> tuple[Any, Array] | None:
    """Returns all items and the length of each list, or None if `value` is an ordinary array.

    A missing list, which is None, counts as empty.
    """
    if isinstance(value, (list, tuple)):
        lists: Any = value
    else:
        lists = _tensors.as_array(value, what)
        if lists.dtype != _tensors.STRING or lists.ndim != 1:
            return None
    if not all(map(_is_list, lists)):
        return None
    lengths = np.array([0 if each is None else len(each) for each in lists], np.int64)
    is_even = len(set(lengths.tolist())) <= 1 and all(each is not None for each in lists)
    if is_even and isinstance(value, (list, tuple)):
        return None
    filled = list(itertools.compress(lists, lengths))
    if all(isinstance(each, (list, tuple)) for each in filled):
        return list(itertools.chain.from_iterable(filled)), lengths
    arrays = [_tensors.as_array(each, what) for each in filled]
    if len({array.dtype for array in arrays}) > 1:  # NumPy would join int64 and uint64 as floats.
        return [item for array in arrays for item in array.tolist()], lengths
    return np.concatenate(arrays), lengths


def offsets_of(lengths: Array) -> Array:
    """Returns where each list starts."""
    offsets: Array = np.cumsum(lengths) - lengths
    return offsets


def _is_list(item: Any) -> bool:
    return item is None or isinstance(item, (list, tuple)) or getattr(item, "ndim", 0) > 0
