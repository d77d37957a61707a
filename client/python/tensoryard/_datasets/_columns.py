"""The sources that read named columns from Parquet, Arrow IPC and JSON Lines files."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensoryard._base import _errors, _structure, _tensors
from tensoryard._base._structure import TensorSpec
from tensoryard._base._tensors import Array
from tensoryard._datasets._graph import Output
from tensoryard._datasets._pipeline import DeferredPipeline, FindColumns, Pipeline, stage
from tensoryard._datasets._symbol import integers

Columns = Sequence[str] | Mapping[str, Any] | None


class _Wanted(NamedTuple):
    """What the caller has said about a column. None leaves it to the file."""

    dtype: _tensors.DType | None = None
    shape: _structure.PartialShape = None
    default: Any = None


def _parse(entry: Any) -> _Wanted:
    kind, default = entry if type(entry) is tuple and len(entry) == 2 else (entry, None)
    dtype, shape = kind if isinstance(kind, TensorSpec) else (kind, None)
    return _Wanted(
        None if dtype is None else _tensors.as_dtype(dtype),
        None if shape is None else tuple(shape),
        default,
    )


def _source(
    file_format: str, paths: Output | Array, columns: dict[tuple[str, ...], _Wanted]
) -> Pipeline:
    """`columns` are by their path through the file's structs, which become dicts."""
    spec: dict[str, Any] = {}
    defaults = []
    for path in sorted(columns):  # The order in which dicts are flattened.
        dtype, shape, default = columns[path]
        assert dtype is not None
        parent = spec
        for name in path[:-1]:
            parent = parent.setdefault(name, {})
        if not isinstance(parent, dict):
            raise _errors.InvalidArgumentError(
                f"column {path[0]!r} holds both structs and other values"
            )
        parent[path[-1]] = TensorSpec(dtype, shape or ())
        defaults.append(
            _tensors.convert(
                [] if default is None else [default], dtype, f"the default of {path[-1]!r}"
            )
        )
    names = _texts([".".join(path) for path in sorted(columns)])
    ranks = integers(*(len(leaf.shape) for leaf in _structure.flatten(spec)))
    return stage("ColumnFileDataset", spec, [paths, _texts(file_format), names, ranks, *defaults])


def _texts(value: Any) -> Array:
    return _tensors.convert(value, _tensors.STRING, "columns")


def column_source(file_format: str, paths: Output | Array, columns: Columns) -> Pipeline:
    names = [columns] if isinstance(columns, str) else [] if columns is None else list(columns)
    if columns is not None and not names:
        raise _errors.InvalidArgumentError("columns is empty; leave it out to read them all")
    wanted = {
        name: _parse(columns[name]) if isinstance(columns, Mapping) else _Wanted() for name in names
    }
    if not isinstance(paths, np.ndarray):
        if not wanted or any(column.dtype is None for column in wanted.values()):
            raise _errors.InvalidArgumentError(
                "where a function computes the path, columns must be a dict that gives each "
                "a dtype, or for lists a TensorSpec"
            )
        return _source(file_format, paths, {(name,): column for name, column in wanted.items()})

    def build(find: FindColumns) -> Pipeline:
        files, column_paths, dtypes, shapes = find(file_format, paths, _texts(names))
        found = {}
        for parts, number, sizes in zip(column_paths, dtypes.tolist(), shapes, strict=True):
            path = tuple(part.decode(errors="replace") for part in parts)
            name = ".".join(path)
            selectors = (".".join(path[:end]) for end in range(len(path), 0, -1))
            dtype, shape, default = next((wanted[s] for s in selectors if s in wanted), _Wanted())
            found[(name,) if name in wanted else path] = _Wanted(
                _tensors.DTYPE_OF_NUMBER[number] if dtype is None else dtype,
                tuple(None if size < 0 else size for size in sizes.tolist())
                if shape is None
                else shape,
                default,
            )
        return _source(file_format, files, found)

    return DeferredPipeline(build)
