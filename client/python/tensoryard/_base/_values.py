"""Resource handles and op attributes: argument checks, and conversion to and from protobuf."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from tensoryard._base import _tensors
from tensoryard._base._errors import InvalidArgumentError
from tensoryard.v1 import values_pb2


class Handle(NamedTuple):
    """Names a resource. A handle does not keep the resource alive.

    Attributes:
        kind: "table", "variable", "ordered_map", "unordered_map", "model", "replay_buffer",
            "quantile_stream" or "dataset".
            Empty matches any kind.
        incarnation: If not 0, ties the handle to one resource: once that resource is deleted, the
            handle does not match a new one of the same name.
        scope: The id of the scope that owns a private resource, or else 0.
    """

    container: str
    name: str
    kind: str = ""
    incarnation: int = 0
    scope: int = 0

    def __str__(self) -> str:
        return f'{self.kind or "resource"} "{self.container or "default"}/{self.name}"'


def as_name(value: Any, what: str) -> str:
    """Returns a str or bytes `value` as a str. It must be valid UTF-8, as protobuf requires."""
    try:
        return value.decode() if isinstance(value, bytes) else str.encode(value).decode()
    except (TypeError, UnicodeError):
        raise InvalidArgumentError(f"{what} must be text, got {value!r}") from None


def as_list(value: Any, what: str) -> list[Any]:
    if (
        isinstance(value, (str, bytes))
        or not isinstance(value, Iterable)
        or getattr(value, "ndim", 1) == 0
    ):
        raise InvalidArgumentError(f"{what} must be a list, got {type(value).__name__}")
    return list(value)


def as_shape(value: Any, what: str) -> tuple[int, ...]:
    """Converts one size or several to a shape. None, an unknown size, becomes -1."""
    try:
        sizes = value if isinstance(value, Iterable) else [value]
        return tuple(-1 if size is None else operator.index(size) for size in sizes)
    except TypeError:
        raise InvalidArgumentError(f"{what} must be a list of sizes, got {value!r}") from None


def handle_to_proto(handle: Handle) -> values_pb2.ResourceRef:
    try:
        return values_pb2.ResourceRef(**handle._asdict())
    except (TypeError, ValueError):
        raise InvalidArgumentError(f"{handle!r} is not a valid handle") from None


def handle_from_proto(ref: values_pb2.ResourceRef) -> Handle:
    return Handle(ref.container, ref.name, ref.kind, ref.incarnation, ref.scope)


def encode_attr(type_name: str, value: Any, what: str) -> bytes:
    """Serializes `value` as an AttrValue. `type_name` is the `type` of the op's AttrDef."""
    fields: dict[str, Any]
    if type_name == "string":
        fields = {"string_value": as_name(value, what)}
    elif type_name == "dtype":
        fields = {"dtype": _tensors.NUMBER_OF_DTYPE[_tensors.as_dtype(value)]}
    elif type_name == "shape":
        unknown = {"unknown_rank": True}
        fields = {"shape": unknown if value is None else {"dims": as_shape(value, what)}}
    elif type_name == "dtype_list":
        numbers = [_tensors.NUMBER_OF_DTYPE[_tensors.as_dtype(v)] for v in as_list(value, what)]
        fields = {"dtype_list": {"values": numbers}}
    elif type_name == "int_list":
        fields = {"int_list": {"values": as_list(value, what)}}
    elif type_name == "shape_list":
        shapes = [{"dims": as_shape(shape, what)} for shape in as_list(value, what)]
        fields = {"shape_list": {"values": shapes}}
    elif type_name == "bytes":
        fields = {"bytes_value": value.encode() if isinstance(value, str) else value}
    elif type_name == "string_list":
        fields = {"string_list": {"values": [as_name(v, what) for v in as_list(value, what)]}}
    else:
        fields = {f"{type_name}_value": value.item() if isinstance(value, np.generic) else value}
    try:
        return values_pb2.AttrValue(**fields).SerializeToString()
    except (TypeError, ValueError):
        raise InvalidArgumentError(f"{what} is not a valid {type_name}: {value!r}") from None


def decode_attr(attr: values_pb2.AttrValue) -> Any:
    field = attr.WhichOneof("value")
    if field == "dtype":
        return _tensors.dtype_name(_tensors.DTYPE_OF_NUMBER[attr.dtype])
    if field == "shape":
        return None if attr.shape.unknown_rank else tuple(attr.shape.dims)
    if field == "dtype_list":
        return tuple(
            _tensors.dtype_name(_tensors.DTYPE_OF_NUMBER[n]) for n in attr.dtype_list.values
        )
    if field in ("string_list", "int_list"):
        return tuple(getattr(attr, field).values)
    if field == "shape_list":
        return tuple(tuple(shape.dims) for shape in attr.shape_list.values)
    return getattr(attr, field) if field else None
