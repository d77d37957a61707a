"""Flattens, rebuilds and serializes the tuples and dicts in which a dataset's elements nest."""

from __future__ import annotations

import collections
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tensoryard._base import _tensors
from tensoryard._base._errors import InvalidArgumentError, UnimplementedError
from tensoryard.v1 import graph_pb2

# None stands for an unknown size or, in place of the tuple, an unknown rank.
PartialShape = tuple[int | None, ...] | None


class TensorSpec(NamedTuple):
    """One component of a dataset's elements. None stands for an unknown size or rank."""

    dtype: _tensors.DType
    shape: PartialShape

    def __repr__(self) -> str:
        sizes = (
            ["..."] if self.shape is None else ["?" if n is None else str(n) for n in self.shape]
        )
        return f"{_tensors.dtype_name(self.dtype)}[{','.join(sizes)}]"


def _is_tuple(value: Any) -> bool:
    return isinstance(value, tuple) and not isinstance(value, TensorSpec)


def flatten(value: Any) -> list[Any]:
    """Returns the leaves of nested tuples and dicts, with dicts in key order. A list is a leaf."""
    if isinstance(value, Mapping):
        if not all(isinstance(key, str) for key in value):
            raise InvalidArgumentError(f"an element's keys must be strings, got {list(value)}")
        value = tuple(value[key] for key in sorted(value))
    return [leaf for item in value for leaf in flatten(item)] if _is_tuple(value) else [value]


def builder(like: Any) -> Callable[[Sequence[Any]], Any]:
    """Returns the inverse of `flatten`: a function that nests leaves as `like` is nested."""

    def build(part: Any, places: Iterator[int]) -> Callable[[Sequence[Any]], Any]:
        if isinstance(part, Mapping):
            items = [(key, build(part[key], places)) for key in sorted(part)]
            return lambda leaves: {key: pick(leaves) for key, pick in items}
        if not _is_tuple(part):
            return operator.itemgetter(next(places))
        picks, make = [build(item, places) for item in part], getattr(part, "_make", tuple)
        return lambda leaves: make([pick(leaves) for pick in picks])

    return build(like, iter(range(len(flatten(like)))))


def nest(like: Any, leaves: Iterable[Any]) -> Any:
    return builder(like)(list(leaves))


def shape_to_proto(shape: PartialShape) -> graph_pb2.Shape:
    axes = [graph_pb2.Shape.Axis(size=-1 if size is None else size) for size in shape or ()]
    return graph_pb2.Shape(axes=axes, unknown_rank=shape is None)


def to_proto(spec: Any) -> graph_pb2.Structure:
    proto = graph_pb2.Structure()
    if isinstance(spec, TensorSpec):
        proto.tensor.dtype = _tensors.NUMBER_OF_DTYPE[spec.dtype]
        proto.tensor.shape.CopyFrom(shape_to_proto(spec.shape))
    elif isinstance(spec, Mapping):
        proto.dict.SetInParent()
        for key, item in spec.items():
            proto.dict.items[key].CopyFrom(to_proto(item))
    elif hasattr(spec, "_fields"):
        proto.named_tuple.name = type(spec).__name__
        for key, item in zip(spec._fields, spec, strict=True):
            proto.named_tuple.items.add(key=key, value=to_proto(item))
    else:
        proto.tuple.SetInParent()
        proto.tuple.items.extend(map(to_proto, spec))
    return proto


def from_proto(proto: graph_pb2.Structure) -> Any:
    kind = proto.WhichOneof("kind")
    if kind == "tensor" and proto.tensor.dtype in _tensors.DTYPE_OF_NUMBER:
        shape = proto.tensor.shape
        sizes = tuple(None if axis.size < 0 else axis.size for axis in shape.axes)
        return TensorSpec(
            _tensors.DTYPE_OF_NUMBER[proto.tensor.dtype], None if shape.unknown_rank else sizes
        )
    if kind == "dict":
        return {key: from_proto(proto.dict.items[key]) for key in sorted(proto.dict.items)}
    if kind in ("tuple", "list"):
        return tuple(map(from_proto, getattr(proto, kind).items))
    if kind == "named_tuple":
        items = proto.named_tuple.items
        make: Any = collections.namedtuple  # The names come at run time.
        return make(proto.named_tuple.name, [item.key for item in items])._make(
            from_proto(item.value) for item in items
        )
    raise UnimplementedError("a dataset's elements can hold only dense tensors")
