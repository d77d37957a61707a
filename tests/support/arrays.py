"""Makes test arrays, and compares them bit for bit."""

import numpy as np

DTYPES = [
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128", "string"),
]


def random_array(random, dtype, shape):
    """Any bits at all, so NaNs, infinities and bytes that are not UTF-8 too."""
    count = int(np.prod(shape))
    if dtype == "string":
        return strings([random.bytes(random.integers(0, 6)) for _ in range(count)]).reshape(shape)
    if dtype == "bool":
        return np.asarray(random.random(shape) < 0.5)
    return (
        np.frombuffer(random.bytes(count * np.dtype(dtype).itemsize), dtype).reshape(shape).copy()
    )


def strings(items):
    return np.array(items, object)


def bits(array):
    """Equal only for arrays that are the same in dtype, shape and every bit."""
    array = np.asarray(array, object if isinstance(array, bytes) else None)
    return array.dtype, array.shape, array.tolist() if array.dtype == object else array.tobytes()


def f32(value):
    return np.array(value, np.float32)
