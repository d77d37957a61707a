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


def has_names(labels: Sequence[Any]) -> bool:
    """Whether several columns have labels other than the 0, 1, 2... that pandas gives a matrix."""
    return len(labels) > 1 and list(labels) != list(range(len(labels)))


def is_named_row(value: Any, width: int) -> bool:
    """Whether `value` is a row of a pandas frame with `width` named columns."""
    is_series = hasattr(value, "iloc") and value.shape == (width,)
    return is_series and has_names(value.index) and np.ndim(value.iloc[0]) == 0


def split_off_keys(
    frame: Any, key_column: str | None, value_columns: Sequence[str] | None, what: str
) -> tuple[Any, dict[Any, Any]]:
    """Returns a frame's column of keys, and the columns that make a row."""
    key_name = "key" if key_column is None else key_column
    if key_name in getattr(getattr(frame, "index", None), "names", ()) and key_name not in frame:
        frame = frame.reset_index(key_name)
    keys = columns_of(frame, [key_name], f"{what} needs a key_column: it")[key_name]
    names = [value_columns] if isinstance(value_columns, str) else value_columns
    columns = columns_of(frame, names, what)
    if names is None:
        del columns[key_name]
        columns.pop("__index_level_0__", None)  # Where Arrow keeps pandas' unnamed index.
    return keys, columns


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
