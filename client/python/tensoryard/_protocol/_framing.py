"""Encodes ExecuteRequests and decodes ExecuteResponses.

Tensor data travels in attachments: byte fields that this module writes and slices itself, so that
protobuf never copies them. The rest of a message tends to repeat from call to call, so its encoding
and parsing are cached.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensoryard._base import _errors, _tensors, _values
from tensoryard._base._tensors import Array
from tensoryard._base._values import Handle
from tensoryard._protocol._transport import Buffers
from tensoryard.v1 import ops_pb2, values_pb2

_ATTACHMENT_TAG = ops_pb2.ExecuteRequest.ATTACHMENTS_FIELD_NUMBER << 3 | 2
_RESULT_TAG = ops_pb2.ExecuteResponse.RESULTS_FIELD_NUMBER << 3 | 2
_PADDING_TAG = ops_pb2.ExecuteResponse.PADDING_FIELD_NUMBER << 3 | 2
_ASK_FOR_ATTACHMENTS = ops_pb2.ExecuteRequest(reply_encoding=ops_pb2.ATTACHED).SerializeToString()

# Larger ops and reply heads bypass the caches, which would otherwise use too much memory.
_MAX_CACHED_TENSORS = 64
_MAX_CACHED_BYTES = 4096
_MAX_CACHED_LAYOUTS = 4096
# Up to this size, copying an array is quicker than making a view of its bytes.
_SMALL_BYTES = 2048
# A result is copied if, as a view, it would keep alive a reply more than this many times its size.
_MOST_KEPT_ALIVE = 32


Attrs = tuple[tuple[str, bytes], ...]  # Pairs of a name and a value from `encode_attr`.


class OutputRef(NamedTuple):
    """An output of an earlier op in the same request."""

    op: int
    output: int


class Recall(NamedTuple):
    """How to give back what a take may have been granted, after its caller has been cancelled."""

    attrs: Attrs  # Added to the take's own, they make it a retry that does not wait.
    undo: Callable[[Op, list[Any]], Op | None]  # Gets that retry and its outputs.


class Op(NamedTuple):
    """One op to run, with its inputs by name."""

    name: str
    inputs: Mapping[str, Array | list[Array] | Handle | OutputRef]
    attrs: Attrs = ()
    node_name: str = ""
    discard_outputs: bool = False
    waits: bool = False  # Whether the op can block until another op runs, as a take does.
    # For an op on the keys of a sharded table: the shapes of a key and of a row.
    sharding: tuple[tuple[int, ...], tuple[int, ...]] | None = None
    is_in_transaction: bool = False  # The same for all the ops of a request.
    recall: Recall | None = None  # Only for the last op of a request.


class Reply(NamedTuple):
    """The outputs of the ops that succeeded, and the error that stopped the rest, if any."""

    outputs: list[list[Any]]  # Arrays, lists of them and handles, for each op that succeeded.
    error: _errors.Error | None


# A tensor's dtype, its shape, and the index of the attachment with its data. It is a plain tuple,
# which is several times as quick to make as a named one.
_Attached = tuple[_tensors.DType, tuple[int, ...], int]


class _AttachedList(NamedTuple):
    tensors: tuple[_Attached, ...]


_Source = _Attached | _AttachedList | Handle | OutputRef


class _Placed(NamedTuple):
    """A tensor of a reply, and the range of the reply that has its data."""

    dtype: _tensors.DType
    shape: tuple[int, ...]
    start: int
    end: int
    may_be_view: bool
    is_small: bool  # Whether it is a few numbers, which are simply copied.


class _Layout(NamedTuple):
    """All of a reply but its tensors' data."""

    outputs: list[list[_Placed | list[_Placed] | Handle]]
    failure: tuple[int, str, int | None] | None
    is_fixed: bool  # Whether any reply with this head and size has its tensors in these places.


_layouts: dict[tuple[bytes, int], _Layout] = {}  # The fixed ones, by their head and size.


def attrs(**typed_values: tuple[str, Any]) -> Attrs:
    """Op.attrs from `name=(type, value)` pairs."""
    return tuple(
        (name, _values.encode_attr(type_name, value, name))
        for name, (type_name, value) in typed_values.items()
    )


def _set_tensor(proto: values_pb2.Tensor, tensor: _Attached) -> None:
    dtype, shape, proto.attachment = tensor
    proto.dtype = _tensors.NUMBER_OF_DTYPE[dtype]  # type: ignore[assignment]
    proto.shape.extend(shape)


@functools.lru_cache(maxsize=4096)
def _op_field(
    name: str,
    inputs: tuple[tuple[str, _Source], ...],
    op_attrs: Attrs,
    node_name: str,
    discard_outputs: bool,
    is_in_transaction: bool,
) -> bytes:
    request = ops_pb2.ExecuteRequest()
    ops = request.transaction if is_in_transaction else request.ops
    op = ops.add(op=name, node_name=node_name, discard_outputs=discard_outputs)
    for attr, value in op_attrs:
        op.attrs[attr].ParseFromString(value)
    for input_name, source in inputs:
        target = op.inputs[input_name]
        if isinstance(source, Handle):
            target.resource.CopyFrom(_values.handle_to_proto(source))
        elif isinstance(source, OutputRef):
            target.output.op, target.output.index = source
        elif isinstance(source, _AttachedList):
            target.tensor_list.SetInParent()
            for tensor in source.tensors:
                _set_tensor(target.tensor_list.tensors.add(), tensor)
        else:
            _set_tensor(target.tensor, source)
    return request.SerializeToString()


@functools.lru_cache(maxsize=4096)
def _attachment_prefix(length: int) -> bytes:
    prefix = [_ATTACHMENT_TAG]
    while length > 0x7F:
        prefix.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*prefix, length])


def _check_size(size: int, limit: int, op: Op) -> None:
    if size > limit:
        names = "".join(f"{value}: " for value in op.inputs.values() if isinstance(value, Handle))
        raise _errors.ResourceExhaustedError(
            f"{op.name}: {names}the request would take at least {size} bytes, over the message "
            f"limit of {limit} bytes; use smaller batches or a paged transfer, or raise the "
            "daemon's --max-message-size"
        )


def encode_request(ops: Sequence[Op], other_fields: bytes, max_bytes: int, spare: int) -> Buffers:
    """Returns an ExecuteRequest as a list of buffers, which may be views of the input arrays.

    `other_fields` is a serialized ExecuteRequest to merge in. Raises ResourceExhaustedError unless
    the request fits `max_bytes` with `spare` bytes left over.
    """
    parts: list[bytes | memoryview] = [_ASK_FOR_ATTACHMENTS, other_fields]
    size = len(_ASK_FOR_ATTACHMENTS) + len(other_fields) + spare
    attachments = 0

    def attach(value: Array, op: Op) -> _Attached:
        nonlocal size, attachments
        dtype, length = value.dtype, value.nbytes
        if dtype.hasobject:
            length = len(packed := _tensors.pack(value))
        elif length <= _SMALL_BYTES:
            packed = value.tobytes()
        else:
            # Check before packing, which would materialize a broadcast view.
            _check_size(size + length, max_bytes, op)
            packed = _tensors.pack(value)
        prefix = _attachment_prefix(length)
        parts.extend((prefix, packed))
        size += len(prefix) + length
        attachments += 1
        return dtype, value.shape, attachments - 1

    for op in ops:
        first = attachments
        inputs: list[tuple[str, _Source]] = []
        for name, value in op.inputs.items():
            if isinstance(value, tuple):
                inputs.append((name, value))
            elif isinstance(value, list):
                inputs.append((name, _AttachedList(tuple([attach(item, op) for item in value]))))
            else:
                inputs.append((name, attach(value, op)))
        encode = _op_field if attachments - first <= _MAX_CACHED_TENSORS else _op_field.__wrapped__
        field = encode(
            op.name, tuple(inputs), op.attrs, op.node_name, op.discard_outputs, op.is_in_transaction
        )
        parts.append(field)
        size += len(field)
        if size > max_bytes:
            _check_size(size, max_bytes, op)
    return parts


def _read_varint(data: memoryview, at: int) -> tuple[int, int]:
    number = shift = 0
    while (byte := data[at]) > 0x7F:
        number |= (byte & 0x7F) << shift
        shift += 7
        at += 1
    return number | byte << shift, at + 1


def _skip_field(data: memoryview, at: int) -> int:
    tag, at = _read_varint(data, at)
    if tag & 7 in (1, 5):
        return at + (8 if tag & 7 == 1 else 4)
    number, at = _read_varint(data, at)
    return at + number if tag & 7 == 2 else at


def _parse_layout(data: memoryview, head_end: int) -> _Layout:
    ranges, at, size = [], head_end, len(data)
    while at < size:
        end = _skip_field(data, at)
        if data[at] == _ATTACHMENT_TAG:
            ranges.append((_read_varint(data, at + 1)[1], end))
        at = end
    has_strings = False

    def place(tensor: values_pb2.Tensor) -> _Placed:
        nonlocal has_strings
        dtype, shape = _tensors.DTYPE_OF_NUMBER[tensor.dtype], tuple(tensor.shape)
        start, end = ranges[tensor.attachment]
        has_strings |= dtype.hasobject
        may_be_view = start % 16 == 0 and _MOST_KEPT_ALIVE * (end - start) >= size
        is_small = end - start < _SMALL_BYTES and not dtype.hasobject and len(shape) < 32
        return _Placed(dtype, shape, start, end, may_be_view, is_small)

    def lay_out(value: values_pb2.Value) -> _Placed | list[_Placed] | Handle:
        if value.HasField("resource"):
            return _values.handle_from_proto(value.resource)
        if value.HasField("tensor_list"):
            return [place(tensor) for tensor in value.tensor_list.tensors]
        return place(value.tensor)

    response = ops_pb2.ExecuteResponse.FromString(bytes(data[:head_end]))
    outputs = [[lay_out(value) for value in result.outputs] for result in response.results]
    is_fixed = not has_strings
    if not response.HasField("failure"):
        return _Layout(outputs, None, is_fixed)
    failure = response.failure
    op_index = failure.op_index if failure.HasField("op_index") else None
    return _Layout(outputs, (failure.code, failure.message, op_index), is_fixed)


def _read(values: Sequence[Any], data: memoryview, copy: bool) -> list[Any]:
    results: list[Any] = []
    for value in values:
        if type(value) is not _Placed:
            results.append(_read(value, data, copy) if type(value) is list else value)
            continue
        dtype, shape, start, end, may_be_view, is_small = value
        if is_small:
            results.append(np.ndarray(shape, dtype, data, start).copy())
        elif may_be_view and not data.readonly:
            results.append(_tensors.unpack(dtype, shape, data[start:end], False))
        else:
            results.append(_tensors.unpack(dtype, shape, data[start:end].toreadonly(), copy))
    return results


def decode_reply(data: memoryview, copy: bool = True) -> Reply:
    """Decodes an ExecuteResponse, in which the daemon puts the attachments last.

    A large numeric array is a writable view of `data` if it is aligned, `data` is writable, and the
    array is not a tiny part of `data`. Any other is copied or, if `copy` is false, may be returned
    as a read-only view.
    """
    at, size = 0, len(data)
    while at < size and (tag := data[at]) != _ATTACHMENT_TAG and tag != _PADDING_TAG:
        is_short = tag == _RESULT_TAG and data[at + 1] < 0x80
        at = at + 2 + data[at + 1] if is_short else _skip_field(data, at)
    key = (bytes(data[:at]), size) if at <= _MAX_CACHED_BYTES else None
    if key is None or (layout := _layouts.get(key)) is None:
        layout = _parse_layout(data, at)
        if len(_layouts) >= _MAX_CACHED_LAYOUTS:
            _layouts.clear()
        if key is not None and layout.is_fixed:
            _layouts[key] = layout
    outputs = [_read(values, data, copy) for values in layout.outputs]
    return Reply(outputs, layout.failure and _errors.from_status(*layout.failure))
