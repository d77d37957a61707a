"""Takes the columns out of Arrow tables and data frames, without importing their libraries."""

from __future__ import annotations

import collections
import decimal
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensoryard._base import _tensors
from tensoryard._base._errors import InvalidArgumentError
from tensoryard._base._tensors import Array, DType


def is_frame(value: Any) -> bool:
    """Whether `value` is a pyarrow table or record batch, or a pandas or Polars data frame."""
    return hasattr(type(value), "columns")


def columns_of(frame: Any, names: Sequence[Any] | None, what: str) -> dict[Any, Any]:
    """Returns the columns `names` of a frame or a dict, or all of them, by name."""
    if isinstance(frame, Mapping):
        present = list(frame)
    else:
        present = list(
            frame.column_names if hasattr(type(frame), "column_names") else frame.columns
        )
    counts = collections.Counter(present)
    wanted = present if names is None else names
    if missing := [name for name in wanted if not counts[name]]:
        raise InvalidArgumentError(f"{what} lacks {missing}; it has {present[:20]}")
    if twice := [name for name in wanted if counts[name] > 1]:
        raise InvalidArgumentError(f"{what} has two columns named {twice[0]!r}")
    return {name: frame[name] for name in wanted}


class ColumnOrder:
    """For a resource whose columns have no names: keeps the order of its first frame."""

    def __init__(self) -> None:
        self._names: list[Any] = []

    def arrange(self, columns: dict[Any, Any], what: str) -> dict[Any, Any]:
        """Puts `columns` into the first frame's order. Fails if they have other names."""
        if len(columns) < 2 or not self._names:
            return columns
        if set(columns) != set(self._names):
            raise InvalidArgumentError(
                f"{what} has the columns {list(columns)[:20]}, but an earlier frame had "
                f"{self._names[:20]}; rename them, or pass an array to go by place"
            )
        return {name: columns[name] for name in self._names}

    def keep(self, columns: dict[Any, Any]) -> None:
        """Call it once `columns` have proved valid."""
        if len(columns) > 1:
            self._names = list(columns)


def with_nan_for_nulls(array: Array) -> Array:
    """Converts an array of number objects and nulls to float64. Returns any other as it is."""
    if array.dtype != object:
        return array
    items = [np.nan if v is None or type(v).__name__ == "NAType" else v for v in array.flat]
    if not all(isinstance(v, (numbers.Real, np.bool_, decimal.Decimal)) for v in items):
        return array
    return np.array(items, np.float64).reshape(array.shape)


def convert_column(column: Any, dtype: DType, what: str) -> Array:
    """Like `_tensors.convert`, but floats are rounded, as a frame's are float64 by default.

    A null becomes NaN among floats, and is an error elsewhere.
    """
    array = _tensors.as_array(column, what)
    is_float = dtype.kind in "fV"
    if nulls := count_nulls(column):
        array = with_nan_for_nulls(array)
        if not is_float or array.dtype.kind != "f":
            raise InvalidArgumentError(f"{what} has {nulls} nulls; fill or drop them")
    if is_float and array.dtype.kind in "iuf":
        with np.errstate(over="ignore", invalid="ignore"):
            rounded = array.astype(dtype)
            is_kept = (
                np.isinf(rounded) == np.isinf(array)
                if array.dtype.kind == "f"
                else rounded.astype(array.dtype) == array
            )
        if is_kept.all():
            return rounded
    return _tensors.convert(array.tolist() if array.dtype == object else array, dtype, what)


def is_column(value: Any) -> bool:
    """Whether `value` is a pyarrow array, or a pandas or Polars series."""
    return hasattr(type(value), "null_count") or hasattr(type(value), "isna")


def count_nulls(column: Any) -> int:
    if hasattr(column, "isna"):
        return int(column.isna().sum())
    count = getattr(column, "null_count", 0)
    return int(count() if callable(count) else count)
