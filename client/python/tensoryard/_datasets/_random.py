"""Random ops for a pipeline's functions, which draw anew for each element."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensoryard._base import _errors, _tensors
from tensoryard._datasets import _tracing
from tensoryard._datasets._graph import Node
from tensoryard._datasets._symbol import INT32, INT64, Symbol, as_symbol, integers

Size = int | Sequence[int] | Symbol
_PHILOX = 1


def _draw(op: str, shape: Size, dtype: Any, seed: int | None, *bounds: Any) -> Symbol:
    dtype = _tensors.as_dtype(dtype)
    if dtype not in (INT32, INT64) if bounds else dtype.kind not in "fV":
        raise _errors.InvalidArgumentError(
            f"dtype must be {'int32 or int64' if bounds else 'a float'}, got {dtype}"
        )
    sizes: Any
    if isinstance(shape, Symbol):
        sizes, known = (
            Node("Shape", [shape._source], {"T": shape.dtype, "out_type": INT64}).output(),
            shape.shape,
        )
    else:
        listed: Any = shape if np.ndim(shape) else [shape]
        if None in listed:
            raise _errors.InvalidArgumentError(
                f"the shape {shape} is not known; pass the value itself as the shape"
            )
        known = tuple(map(operator.index, listed))
        sizes = integers(*known)
    state = Node(
        "StatelessRandomGetKeyCounter",
        [_tracing.new_seed(None if seed is None else operator.index(seed))._source],
        {"Tseed": INT64},
    )
    limits = [as_symbol(bound, dtype).astype(dtype)._source for bound in bounds]
    inputs = [
        sizes,
        state.output("key"),
        state.output("counter"),
        np.array(_PHILOX, INT32),
        *limits,
    ]
    return Symbol(Node(op, inputs, {"dtype": dtype, "Tshape": INT64}).output(), dtype, known)


def random_uniform(
    shape: Size = (),
    low: Any = 0.0,
    high: Any = 1.0,
    *,
    dtype: Any = "float32",
    seed: int | None = None,
) -> Symbol:
    """Floats that are uniform from `low` to `high`, drawn anew for each element and each epoch.

    Args:
        shape: The result's shape, or a value whose shape it takes.
        seed: Makes the numbers the same in each run. Without it, they are the same only for the
            readers of one job, also after a restart.
    """
    result: Symbol = _draw("StatelessRandomUniformV2", shape, dtype, seed) * (high - low) + low
    return result


def random_normal(
    shape: Size = (),
    mean: Any = 0.0,
    stddev: Any = 1.0,
    *,
    dtype: Any = "float32",
    seed: int | None = None,
) -> Symbol:
    """Like `random_uniform`, from a normal distribution."""
    result: Symbol = _draw("StatelessRandomNormalV2", shape, dtype, seed) * stddev + mean
    return result


def random_integers(
    shape: Size, low: Any, high: Any, *, dtype: Any = "int64", seed: int | None = None
) -> Symbol:
    """Like `random_uniform`, for the integers from `low` up to, and without, `high`."""
    return _draw("StatelessRandomUniformIntV2", shape, dtype, seed, low, high)
