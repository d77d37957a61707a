"""Functions on symbols: `parse_example` and its kin, and the supported NumPy functions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensoryard._base import _errors, _tensors, _values
from tensoryard._datasets._graph import Node, Shapes
from tensoryard._datasets._symbol import (
    BOOL,
    FUNCTIONS,
    INT32,
    INT64,
    Symbol,
    alike,
    as_symbol,
    broadcast,
    elementwise,
)


class Feature(NamedTuple):
    """A dense feature of a `tf.train.Example`.

    Attributes:
        dtype: int64, float32 or string.
        shape: If it starts with None, the feature may have any length, and a batch is padded.
        default: The value for a record that lacks the feature, or the padding value. Without a
            default, a feature of fixed shape is required.
    """

    dtype: Any
    shape: Sequence[int | None] = ()
    default: Any = None


def _strings(value: Any, use: str) -> Symbol:
    symbol = as_symbol(value)
    if symbol.dtype != _tensors.STRING:
        raise _errors.InvalidArgumentError(f"{use} takes strings, got {symbol!r}")
    return symbol


def _axis(axis: int, rank: int) -> int:
    if not isinstance(axis, (int, np.integer)) or not -rank <= axis < rank:
        raise _errors.InvalidArgumentError(f"there is no axis {axis} among {rank}")
    return axis % rank


def parse_example(records: Symbol, features: Mapping[str, Feature]) -> dict[str, Symbol]:
    """Parses `features` from a serialized `tf.train.Example`, or (faster) from a batch of them."""
    records, names = _strings(records, "parse_example"), sorted(features)
    shapes, defaults = [], []
    for name in names:
        if not isinstance(features[name], Feature):
            raise _errors.InvalidArgumentError(
                f"feature {name!r} must be a data.Feature, got {type(features[name]).__name__}"
            )
        feature = features[name]
        dtype, shape = _tensors.as_dtype(feature.dtype), tuple(feature.shape)
        default = feature.default
        if _tensors.dtype_name(dtype) not in ("int64", "float32", "string") or None in shape[1:]:
            raise _errors.InvalidArgumentError(
                f"feature {name!r} must be int64, float32 or string, and only its first size "
                "may be None"
            )
        is_padded = None in shape
        if default is None:
            default = [] if not is_padded else "" if dtype == _tensors.STRING else 0
        array = _tensors.convert(default, dtype, f"the default of {name!r}")
        shapes.append(shape)
        defaults.append(array if is_padded or not array.size else np.broadcast_to(array, shape))  # type: ignore[arg-type]
    none = np.empty(0, object)
    attrs = {
        "Tdense": [array.dtype for array in defaults],
        "dense_shapes": Shapes(shapes),
        "num_sparse": 0,
        **dict.fromkeys(("sparse_types", "ragged_value_types", "ragged_split_types"), ()),
    }
    keys = _tensors.convert(names, _tensors.STRING, "features")
    node = Node("ParseExampleV2", [records._source, none, none, keys, none, *defaults], attrs)
    batch = records._ranked("parse_example")
    return {
        name: Symbol(node.output("dense_values", i), defaults[i].dtype, batch + shapes[i])
        for i, name in enumerate(names)
    }


def decode_raw(strings: Symbol, dtype: Any, *, little_endian: bool = True) -> Symbol:
    """Reads each string as a vector of `dtype`, along a new last axis."""
    strings, dtype = _strings(strings, "decode_raw"), _tensors.as_dtype(dtype)
    node = Node(
        "DecodeRaw", [strings._source], {"out_type": dtype, "little_endian": bool(little_endian)}
    )
    return Symbol(node.output(), dtype, None if strings.shape is None else (*strings.shape, None))


def one_hot(indices: Symbol, depth: int, dtype: Any = "float32") -> Symbol:
    """Adds a last axis of size `depth`, with 1 at each index and 0 elsewhere."""
    indices, dtype = as_symbol(indices), _tensors.as_dtype(dtype)
    if indices.dtype.kind not in "iu":
        raise _errors.InvalidArgumentError(f"one_hot takes integers, got {indices!r}")
    inputs = [
        indices.astype(INT64)._source,
        np.array(depth, INT32),
        np.ones((), dtype),
        np.zeros((), dtype),
    ]
    node = Node("OneHot", inputs, {"T": dtype, "TI": INT64, "axis": -1})  # type: ignore[arg-type]
    return Symbol(node.output(), dtype, None if indices.shape is None else (*indices.shape, depth))


def _where(condition: Any, x: Any, y: Any) -> Symbol:
    condition, (x, y) = as_symbol(condition, BOOL).astype(BOOL), alike("where", (x, y))
    node = Node("SelectV2", [condition._source, x._source, y._source], {"T": x.dtype})
    return Symbol(node.output(), x.dtype, broadcast(condition.shape, x.shape, y.shape))


def _clip(a: Any, a_min: Any = None, a_max: Any = None) -> Any:
    a = a if a_min is None else elementwise("Maximum", a, a_min)
    return a if a_max is None else elementwise("Minimum", a, a_max)


def _concatenate(arrays: Any, axis: int = 0) -> Symbol:
    parts = alike("concatenate", _values.as_list(arrays, "arrays"))
    shapes = [part._ranked("concatenate") for part in parts]
    axis = _axis(axis, len(shapes[0]))
    known = [set(sizes) - {None} for sizes in zip(*shapes, strict=False)]
    if len(set(map(len, shapes))) > 1 or any(
        len(sizes) > 1 for i, sizes in enumerate(known) if i != axis
    ):
        raise _errors.InvalidArgumentError(f"cannot join {parts} along axis {axis}")
    shape = [min(sizes, default=None) for sizes in known]
    lengths: list[Any] = [each[axis] for each in shapes]
    shape[axis] = None if None in lengths else sum(lengths)
    if len(parts) == 1:
        return parts[0]
    others = [part._source for part in parts[1:]]
    return parts[0]._apply("ConcatV2", tuple(shape), *others, np.array(axis, INT32), N=len(parts))


def _expand_dims(a: Symbol, axis: int) -> Symbol:
    return a[(slice(None),) * _axis(axis, len(a._ranked("expand_dims")) + 1) + (None,)]


def _stack(arrays: Any, axis: int = 0) -> Symbol:
    parts = alike("stack", _values.as_list(arrays, "arrays"))
    return _concatenate([_expand_dims(part, axis) for part in parts], axis)


def _squeeze(a: Symbol, axis: int | None = None) -> Symbol:
    shape = a._ranked("squeeze")
    axes = (
        [i for i, size in enumerate(shape) if size == 1]
        if axis is None
        else [_axis(axis, len(shape))]
    )
    if any(shape[i] != 1 for i in axes):
        raise _errors.InvalidArgumentError(f"axis {axis} of {a!r} is not known to have size 1")
    return a[tuple(0 if i in axes else slice(None) for i in range(len(shape)))]


def take(a: Any, indices: Any, axis: int | None = None) -> Symbol:
    """Like `numpy.take`, but `a` may be a plain array. A negative index needs a known axis size."""
    source = as_symbol(a).reshape(-1) if axis is None else as_symbol(a)
    picks, shape = as_symbol(indices, INT64).astype(INT64), source._ranked("take")
    axis = _axis(axis or 0, len(shape))
    if (size := shape[axis]) is not None:
        picks = _where(picks < 0, picks + size, picks)
    attrs = {"Tparams": source.dtype, "Tindices": INT64, "Taxis": INT32}
    node = Node("GatherV2", [source._source, picks._source, np.array(axis, INT32)], attrs)
    return Symbol(
        node.output(), source.dtype, shape[:axis] + picks._ranked("take") + shape[axis + 1 :]
    )


FUNCTIONS.update(
    where=_where,
    clip=_clip,
    concatenate=_concatenate,
    stack=_stack,
    expand_dims=_expand_dims,
    squeeze=_squeeze,
    take=take,
    reshape=lambda a, shape: a.reshape(shape),
    transpose=lambda a, axes=(): a.transpose(axes),
    zeros_like=lambda a: a._apply("ZerosLike", a.shape, output="y"),
)
