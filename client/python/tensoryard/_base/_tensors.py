"""Converts callers' values to NumPy arrays, and arrays to and from their packed wire form.

A `what` argument names the value in the message of an InvalidArgumentError.
"""

from __future__ import annotations

import itertools
import math
from typing import Any

import ml_dtypes
import numpy as np
import numpy.typing as npt

from tensoryard._base import _buffers
from tensoryard._base._errors import InvalidArgumentError
from tensoryard.v1 import values_pb2

Array = npt.NDArray[Any]
DType = np.dtype[Any]

# A string tensor is an array of `bytes` objects.
STRING: DType = np.dtype(object)
_MAX_AXES = 32 if np.__version__.startswith("1.") else 64
_LENGTH: DType = np.dtype("<u4")
_BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)

DTYPE_OF_NUMBER: dict[int, DType] = {
    number: STRING if name == "STRING" else np.dtype(name.lower())
    for name, number in values_pb2.DataType.items()
    if number
}
NUMBER_OF_DTYPE = {dtype: number for number, dtype in DTYPE_OF_NUMBER.items()}


def dtype_name(dtype: DType) -> str:
    return "string" if dtype == STRING else dtype.name


def as_dtype(spec: Any, what: str = "dtype") -> DType:
    """Takes a name, a NumPy dtype or type, `str` or `bytes`, or a TensorFlow or PyTorch dtype."""
    if type(spec).__module__.partition(".")[0] in ("tensorflow", "torch"):
        spec = getattr(spec, "name", None) or str(spec).removeprefix("torch.")
    try:
        dtype = STRING if isinstance(spec, str) and spec == "string" else np.dtype(spec)
    except (TypeError, ValueError):
        dtype = None
    if dtype is not None and spec is not None:
        dtype = STRING if dtype.kind in "SUT" else dtype.newbyteorder("=")
        if dtype in NUMBER_OF_DTYPE:
            return dtype
    known = ", ".join(sorted(map(dtype_name, NUMBER_OF_DTYPE)))
    raise InvalidArgumentError(f"{what} must be one of {known}, got {spec!r}")


def is_plain(value: Any) -> bool:
    """Whether `value` is a Python scalar or sequence, which has no dtype of its own."""
    return isinstance(value, (bool, int, float, complex, str, bytes, list, tuple, range))


def as_array(value: Any, what: str, dtype: DType | None = None) -> Array:
    if hasattr(getattr(value, "type", None), "index_type"):
        # NumPy would get an arbitrary entry of Arrow's dictionary in place of each null.
        value = value.cast(value.type.value_type)
    try:
        try:
            array = np.asarray(value, dtype)
        except (TypeError, RuntimeError):
            array = np.asarray(_on_host(value), dtype)
        # Arrow's and pandas' columns of lists come as arrays of arrays.
        if array.dtype == STRING and array.ndim == 1 and _are_alike_arrays(array):
            return np.array(array.tolist(), dtype)
        return array
    except (TypeError, ValueError, OverflowError, RuntimeError, BufferError) as error:
        raise InvalidArgumentError(f"{what} cannot be made into an array: {error}") from None


def _are_alike_arrays(items: Array) -> bool:
    return len(items) > 0 and all(
        isinstance(item, np.ndarray) and item.shape == items[0].shape for item in items
    )


def _on_host(value: Any) -> Any:
    """Converts the tensors in `value` that NumPy's array protocol refuses."""
    if isinstance(value, (list, tuple)):
        return [_on_host(item) for item in value]
    if not hasattr(value, "__dlpack__") or isinstance(value, np.ndarray):
        return value
    if not hasattr(value, "detach"):
        return np.from_dlpack(value, device="cpu")
    # DLPack does not help with PyTorch: it refuses a tensor that has a gradient, and NumPy's side
    # knows neither bfloat16 nor the 8-bit floats. float32 holds all of those exactly.
    name = str(value.dtype).removeprefix("torch.")
    if not hasattr(ml_dtypes, name):
        return value.numpy(force=True)
    wide = value.detach().float().numpy(force=True)
    return wide.astype(_BFLOAT16) if name == _BFLOAT16.name else wide


def _strings(value: Any, what: str) -> Array:
    # Convert through an object array, since NumPy's fixed-width strings drop trailing NULs.
    given = as_array(value, what, STRING)
    items = given.ravel().tolist()
    strings = np.empty(len(items), STRING)
    try:
        strings[:] = [item if isinstance(item, bytes) else str.encode(item) for item in items]
    except TypeError:
        wrong = next(item for item in items if not isinstance(item, (str, bytes)))
        raise InvalidArgumentError(f"{what} must be strings, got {type(wrong).__name__}") from None
    except UnicodeEncodeError as error:
        raise InvalidArgumentError(f"{what} must be valid text or bytes: {error}") from None
    return strings.reshape(given.shape)


def _kind(dtype: DType) -> int:
    """Orders bool, integers, floats and complex numbers; anything else comes after."""
    kind = "f" if dtype == _BFLOAT16 else dtype.kind
    return {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3}.get(kind, 4)


def convert(value: Any, dtype: DType, what: str) -> Array:
    """Converts `value` to `dtype`. Python numbers may be rounded; an array must lose nothing."""
    if dtype == STRING:
        return _strings(value, what)
    if type(value) is np.ndarray and value.dtype == dtype:
        return value
    array = as_array(value, what)
    plain = is_plain(value)
    if plain and array.size == 0:
        return array.astype(dtype)
    source, target = _kind(array.dtype), _kind(dtype)
    if plain and target == 1 and source > 1:
        # NumPy turns a list of integers into floats or objects if neither int64 nor uint64 holds
        # all.
        exact = as_array(value, what, STRING)
        if all(isinstance(item, (int, np.integer)) for item in exact.flat):
            array, source = exact, 1
    if source == target == 1:
        limits = np.iinfo(dtype)
        for extreme in (int(array.min()), int(array.max())) if array.size else ():
            if not limits.min <= extreme <= limits.max:
                raise InvalidArgumentError(f"{what} must fit {dtype.name}, got {extreme}")
        return array.astype(dtype)
    if plain and source <= target:
        with np.errstate(over="ignore"):
            converted = array.astype(dtype)
        if (np.isfinite(converted) != np.isfinite(array)).any():
            raise InvalidArgumentError(f"{what} must fit {dtype.name}, but a number is too large")
        return converted
    # NumPy considers a cast from 64-bit integers to float64 safe, but it loses precision.
    wide_integers = source == 1 and array.dtype.itemsize == 8
    if source <= target and np.can_cast(array.dtype, dtype) and not wide_integers:
        return array.astype(dtype)
    given = array.dtype.name
    if source == 4:
        given = "strings" if array.dtype.kind in "SUT" else f"a {type(value).__name__} of objects"
        if array.dtype == STRING and array.ndim == 0:
            given = f"a {type(value).__name__}, which is no number, list or array"
    hint = "" if source == 4 else "; convert with astype() if losing precision is fine"
    raise InvalidArgumentError(f"{what} must be {dtype.name}, got {given}{hint}")


def as_keys(value: Any, dtype: DType, what: str) -> Array:
    """Like `convert`, but unsigned 64-bit hashes become the int64 keys that have their bits."""
    try:
        return convert(value, dtype, what)
    except InvalidArgumentError as refusal:
        if dtype != np.int64:
            raise
        try:
            return convert(value, np.dtype(np.uint64), what).view(np.int64)
        except InvalidArgumentError:
            raise refusal from None


def infer(value: Any, what: str) -> Array:
    """Converts `value` to an array. Python numbers become int32 or float32, as in TensorFlow.

    Integers that do not fit int32 keep 64 bits, and an array keeps its dtype.
    """
    array = as_array(value, what)
    if array.dtype.kind in "OSUT":
        return _strings(value, what)
    if is_plain(value) and not isinstance(value, np.generic) and not _holds_arrays(value):
        if array.dtype.kind == "f":
            return convert(value, np.dtype(np.float32), what)
        if array.dtype.kind == "i" and np.array_equal(narrow := array.astype(np.int32), array):
            return narrow
    return array.astype(as_dtype(array.dtype), copy=False)


def _holds_arrays(value: Any) -> bool:
    while isinstance(value, (list, tuple)) and value:
        value = value[0]
    return hasattr(value, "__array__")


def pack(array: Array) -> bytes | memoryview:
    """Returns the array's wire bytes. A contiguous numeric array is not copied.

    Strings are packed as all their lengths (little-endian uint32), and then all their bytes.
    """
    if array.dtype == STRING:
        items = array.ravel().tolist()
        return b"".join([np.fromiter(map(len, items), _LENGTH, len(items)).tobytes(), *items])
    return array.ravel().view(np.uint8).data


def unpack(dtype: DType, shape: tuple[int, ...], packed: memoryview, copy: bool = True) -> Array:
    """The inverse of `pack`. Without `copy`, a numeric result is a view of `packed`."""
    if len(shape) > _MAX_AXES:
        raise InvalidArgumentError(f"NumPy holds {_MAX_AXES} axes, but a result has {len(shape)}")
    if dtype != STRING:
        view: Array = np.ndarray(shape, dtype, packed)
        if not copy:
            return view
        if view.nbytes < _buffers.SMALLEST:
            return view.copy()
        own = _buffers.empty(shape, dtype)
        own[...] = view
        return own
    count = math.prod(shape)
    lengths = np.frombuffer(packed, _LENGTH, count)
    text = bytes(packed[lengths.nbytes :])
    bounds = itertools.pairwise(itertools.accumulate(lengths.tolist(), initial=0))
    strings = np.empty(count, STRING)
    strings[:] = [text[start:end] for start, end in bounds]
    return strings.reshape(shape)


def page_bounds(max_bytes: int, *columns: Array) -> list[tuple[int, int]]:
    """Splits the columns' common first axis into ranges that pack into about `max_bytes`."""
    count = len(columns[0])
    if count == 0:
        return []
    fixed = sum(column.nbytes // count for column in columns)
    texts = [column for column in columns if column.dtype == STRING]
    if not texts:
        step = max(1, max_bytes // max(1, fixed))
        return [(start, min(start + step, count)) for start in range(0, count, step)]
    sizes = np.full(count, fixed, np.int64)
    for column in texts:
        lengths = np.fromiter(map(len, column.flat), np.int64, column.size)
        sizes += lengths.reshape(count, column.size // count).sum(axis=1)
    ends = np.cumsum(sizes)
    edges = [0]
    while (start := edges[-1]) < count:
        room = ends[start] - sizes[start] + max_bytes
        edges.append(max(start + 1, int(np.searchsorted(ends, room, side="right"))))
    return list(itertools.pairwise(edges))
