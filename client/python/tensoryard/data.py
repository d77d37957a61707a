"""Builds pipelines for `Container.dataset`, without TensorFlow. See docs/datasets.md.

File paths are on the daemon's machine, under its `--dataset-root`. A `compression` is "GZIP",
"ZLIB", "ZSTD" or None. With None, compressed text is recognized by itself.
"""

from __future__ import annotations

import builtins
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensoryard._base import _errors, _structure, _tensors
from tensoryard._base._structure import TensorSpec
from tensoryard._base._tensors import Array
from tensoryard._datasets._columns import Columns, column_source
from tensoryard._datasets._functions import Feature, decode_raw, one_hot, parse_example, take
from tensoryard._datasets._graph import Node, Output, Texts
from tensoryard._datasets._pipeline import Pipeline, deferrable, scalar, stage
from tensoryard._datasets._random import random_integers, random_normal, random_uniform
from tensoryard._datasets._symbol import INT64, Symbol, integers

__all__ = [
    "Feature",
    "Pipeline",
    "Symbol",
    "TensorSpec",
    "decode_raw",
    "from_arrow",
    "from_csv",
    "from_fixed_length_records",
    "from_json_lines",
    "from_parquet",
    "from_tensor_slices",
    "from_tensors",
    "from_text_lines",
    "from_tfrecords",
    "one_hot",
    "parse_example",
    "random_integers",
    "random_normal",
    "random_uniform",
    "range",
    "take",
    "zip",
]

# Arrays are sent in pieces of this size, which fits the smallest message limit. Pieces are larger
# only if there would otherwise be more than `_MAX_PIECES`.
_PIECE_BYTES = 512 << 10
_MAX_PIECES = 8192
_BUFFER_BYTES = np.array(256 << 10)  # The daemon ignores it, but TensorFlow's dispatcher does not.


def _components(element: Any) -> list[Symbol | Array]:
    leaves = _structure.flatten(element)
    return [
        leaf if isinstance(leaf, Symbol) else _tensors.infer(leaf, "an element") for leaf in leaves
    ]


def _source(op: str, like: Any, parts: Sequence[Symbol | Array], skipped_axes: int) -> Pipeline:
    specs = (TensorSpec(part.dtype, part.shape and part.shape[skipped_axes:]) for part in parts)
    inputs = [part._source if isinstance(part, Symbol) else part for part in parts]
    return stage(op, _structure.nest(like, specs), inputs, "Toutput_types")


def range(start: Any, stop: Any = None, step: Any = 1) -> Pipeline:
    """A pipeline of the numbers in Python's `range`, as int64."""
    bounds = (0, start, step) if stop is None else (start, stop, step)
    return stage(
        "RangeDataset", TensorSpec(INT64, ()), [scalar(bound, "a bound") for bound in bounds]
    )


def from_tensors(element: Any) -> Pipeline:
    """A pipeline of one element: an array, or tuples and dicts of arrays."""
    return _source("TensorDataset", element, _components(element), 0)


def from_tensor_slices(arrays: Any) -> Pipeline:
    """A pipeline of the rows of an array, or of tuples and dicts of equally long arrays.

    The arrays can be of any size, and must not change until the pipeline is registered. Python
    numbers become int32 or float32.
    """
    parts = _components(arrays)
    lengths = {part.shape[0] for part in parts if part.shape} - {None}
    if len(lengths) > 1 or any(part.shape == () for part in parts):
        raise _errors.InvalidArgumentError(
            f"the arrays need one length, got the shapes {[part.shape for part in parts]}"
        )
    columns = [part for part in parts if isinstance(part, np.ndarray)]
    if len(columns) < len(parts) or not any(lengths):
        return _source("TensorSliceDataset", arrays, parts, 1)
    piece_bytes = max(
        _PIECE_BYTES, sum(column.nbytes for column in columns) * len(columns) // _MAX_PIECES
    )
    pieces = [
        _source("TensorSliceDataset", arrays, [column[begin:end] for column in columns], 1)
        for begin, end in _tensors.page_bounds(piece_bytes, *columns)
    ]
    while len(pieces) > 1:  # Concatenate as a balanced tree, to keep the graph shallow.
        joined = [
            a.concatenate(b) for a, b in builtins.zip(pieces[::2], pieces[1::2], strict=False)
        ]
        pieces = joined + pieces[2 * len(joined) :]
    return pieces[0]


@deferrable
def zip(*pipelines: Any) -> Pipeline:
    """Combines one element from each pipeline, until the shortest pipeline ends.

    Pass several pipelines, or one tuple or dict of pipelines.
    """
    nested = pipelines[0] if len(pipelines) == 1 else pipelines
    parts = _structure.flatten(nested)
    if not all(isinstance(part, Pipeline) for part in parts):
        raise _errors.InvalidArgumentError(
            f"zip takes pipelines, or a tuple or dict of them, got {nested!r}"
        )
    spec = _structure.nest(nested, (part.element_spec for part in parts))
    return stage("ZipDataset", spec, [part._source for part in parts], N=len(parts))


def _text(value: str | None, what: str) -> Array:
    return _tensors.convert(value or "", _tensors.STRING, what)


def _paths(paths: Any) -> Output | Array:
    if isinstance(paths, Symbol):
        return paths._source
    listed = [paths] if isinstance(paths, (str, bytes, os.PathLike)) else list(paths)
    if not listed:
        raise _errors.InvalidArgumentError("there are no paths to read")
    return np.array([os.fsencode(path) for path in listed], object)


def _records(op: str, *inputs: Output | Array) -> Pipeline:
    return Pipeline(Node(op, inputs).output("handle"), TensorSpec(_tensors.STRING, ()))


def from_tfrecords(paths: Any, *, compression: str | None = None) -> Pipeline:
    """A pipeline of the records in one or more TFRecord files, as strings. See `parse_example`."""
    return _records(
        "TFRecordDataset", _paths(paths), _text(compression, "compression"), _BUFFER_BYTES
    )


def from_text_lines(paths: Any, *, compression: str | None = None) -> Pipeline:
    """A pipeline of the lines in one or more files, without newlines or any carriage returns.

    Lines end at LF, and also at CR in a file where most do. A byte-order mark is left out.
    """
    return _records(
        "TextLineDataset", _paths(paths), _text(compression, "compression"), _BUFFER_BYTES
    )


def from_fixed_length_records(
    paths: Any,
    record_bytes: int,
    *,
    header_bytes: int = 0,
    footer_bytes: int = 0,
    compression: str | None = None,
) -> Pipeline:
    """A pipeline of the fixed-length records in one or more files, as strings. See `decode_raw`."""
    sizes = [
        scalar(size, "a number of bytes") for size in (header_bytes, record_bytes, footer_bytes)
    ]
    return _records(
        "FixedLengthRecordDatasetV2",
        _paths(paths),
        *sizes,
        _BUFFER_BYTES,
        _text(compression, "compression"),
    )


def from_csv(
    paths: Any,
    columns: Sequence[Any] | Mapping[str, Any],
    *,
    header: bool = False,
    separator: str = ",",
    quotes: bool = True,
    na_value: str = "",
    select: Sequence[int] = (),
    compression: str | None = None,
) -> Pipeline:
    """A pipeline of the rows in one or more CSV files, each a tuple or a dict of scalars.

    Args:
        columns: Each is a dtype (int32, int64, float32, float64 or string) for a required column,
            or `(dtype, default)`. A dict's keys are looked up in each file's header. A list, or
            a dict without a header or with `select`, is in the file's order.
        header: Whether each file's first row names the columns.
        na_value: A field with this text counts as empty.
        select: The indices of `columns` in the file, ascending from 0, if the file has others too.
    """
    defaults = []
    for column in columns.values() if isinstance(columns, Mapping) else columns:
        dtype, *default = column if isinstance(column, tuple) else (column,)
        defaults.append(_tensors.convert(default, _tensors.as_dtype(dtype), "a column's default"))
    inputs = [
        *(_paths(paths), _text(compression, "compression"), _BUFFER_BYTES, np.array(bool(header))),
        *(_text(separator, "separator"), np.array(bool(quotes)), _text(na_value, "na_value")),
        *(integers(*select), *defaults, integers()),
    ]
    names: dict[str, Any] = (
        {"_column_names": Texts(list(map(str, columns)))} if isinstance(columns, Mapping) else {}
    )
    rows = stage(
        "CSVDatasetV2", tuple(TensorSpec(array.dtype, ()) for array in defaults), inputs, **names
    )
    if isinstance(columns, Mapping):
        return rows.map(lambda *fields: dict(builtins.zip(columns, fields, strict=True)))
    return rows


def from_parquet(paths: Any, columns: Columns = None) -> Pipeline:
    """A pipeline of the rows in Parquet files, each a dict by column name.

    A list is an array, and a struct is a dict. A null is NaN, b"" or an empty list, so integers and
    bools that have nulls read as float64. The files are found, and the functions of later stages
    are traced, when the pipeline is registered.

    Args:
        paths: A file, a folder or a glob, or a list of those.
        columns: The names of the columns to read; all by default. A dict also gives each None, a
            dtype to convert to, or `(dtype, default)` with the value for its nulls.
    """
    return column_source("parquet", _paths(paths), columns)


def from_arrow(paths: Any, columns: Columns = None) -> Pipeline:
    """Like `from_parquet`, for Arrow IPC files and streams, such as Feather's."""
    return column_source("arrow", _paths(paths), columns)


def from_json_lines(paths: Any, columns: Columns = None) -> Pipeline:
    """Like `from_parquet`, for files with a JSON object on each line, which may be compressed.

    The first 32 MiB decide the columns' dtypes. A field that is left out is null.
    """
    return column_source("json_lines", _paths(paths), columns)
