"""Traces a pipeline's function into a graph, and refuses one whose traces differ."""

from __future__ import annotations

import contextlib
import contextvars
import copy
import dataclasses
import inspect
import pickle
import random
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tensoryard._base import _errors, _structure, _tensors
from tensoryard._base._structure import TensorSpec
from tensoryard._datasets._graph import Function, GraphWriter, Node, Output
from tensoryard._datasets._symbol import INT64, Symbol, untraceable

SEED_SPEC = TensorSpec(INT64, (2,))
# A branch on a coin flip traces alike twice in half of all cases, but hardly ever this often.
_TRACES_WITH_RANDOMNESS = 1000

Results = Sequence[tuple[Output, int]]
_seeds: contextvars.ContextVar[list[tuple[Symbol, int | None]]] = contextvars.ContextVar("seeds")


@dataclasses.dataclass(frozen=True)
class Trace:
    """A traced function.

    Attributes:
        function: It takes an element's components, and then an int64[2] for each random op.
        spec: The element spec of its result.
        seeds: The seed that each random op was given.
    """

    function: Function
    spec: Any
    seeds: list[int | None]


def new_seed(seed: int | None) -> Symbol:
    """Adds an argument to the function that is being traced, which differs for each element."""
    if (seeds := _seeds.get(None)) is None:
        raise _errors.InvalidArgumentError(
            "random ops work only in a pipeline's function, as in map"
        )
    seeds.append((Symbol(Node("_Arg").output(), *SEED_SPEC), seed))
    return seeds[-1][0]


def trace(
    function: Callable[..., Any], spec: Any, finish: Callable[[Any], tuple[Results, Any]]
) -> Trace:
    """Calls `function` on symbols of `spec`. `finish` turns its result into outputs and a spec."""
    generators = list(_generators(function))
    before = _states(generators)
    first = _trace_once(function, spec, finish)
    expected = GraphWriter.serialize(first.function), first.seeds
    for _ in range(1 if _states(generators) == before else _TRACES_WITH_RANDOMNESS):
        again = _trace_once(function, spec, finish)
        if (GraphWriter.serialize(again.function), again.seeds) != expected:
            raise untraceable(
                "a value that differs from call to call, such as a random number or the time, "
                "since one value would serve for all elements",
                "use data.random_uniform, data.random_normal or data.random_integers",
            )
    return first


def _trace_once(
    function: Callable[..., Any], spec: Any, finish: Callable[[Any], tuple[Results, Any]]
) -> Trace:
    symbols = [Symbol(Node("_Arg").output(), *leaf) for leaf in _structure.flatten(spec)]
    element = _structure.nest(spec, symbols)
    seeds: list[tuple[Symbol, int | None]] = []
    token = _seeds.set(seeds)
    try:
        results, result_spec = finish(
            function(*element) if type(element) is tuple else function(element)
        )
    finally:
        _seeds.reset(token)
    arguments = [
        (s._source.node, _tensors.NUMBER_OF_DTYPE[s.dtype])
        for s in symbols + [symbol for symbol, _ in seeds]
    ]
    return Trace(Function(arguments, results), result_spec, [seed for _, seed in seeds])


def _generators(function: Any) -> Iterator[Any]:
    """Yields the random generators that `function`, or the object that it belongs to, refers to."""
    owner = getattr(function, "__self__", function)
    values = [
        *getattr(owner, "__dict__", {}).values(),
        *(getattr(function, "__defaults__", None) or ()),
    ]
    with contextlib.suppress(TypeError, ValueError):
        found = inspect.getclosurevars(function)
        values += [*found.nonlocals.values(), *found.globals.values()]
    kinds = random.Random, np.random.Generator, np.random.RandomState
    return (
        value
        for value in values
        if isinstance(value, kinds) and not isinstance(value, random.SystemRandom)
    )


def _states(generators: list[Any]) -> bytes:
    torch = sys.modules.get("torch")
    of_torch = torch and torch.get_rng_state().numpy().tobytes()
    return pickle.dumps([random.getstate(), np.random.get_state(), of_torch, generators])


def frozen(function: Any) -> Any:
    """Returns a copy of a function that keeps the present values of the variables that it uses.

    A lambda made in a loop, and traced after the loop, would otherwise see the last round's values.
    """
    if not isinstance(function, types.FunctionType):
        return function
    cells = [types.CellType() for _ in function.__closure__ or ()]
    for cell, original in zip(cells, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            cell.cell_contents = original.cell_contents
    result = types.FunctionType(
        function.__code__,
        dict(function.__globals__),
        function.__name__,
        function.__defaults__,
        tuple(cells),
    )
    result.__kwdefaults__ = copy.copy(function.__kwdefaults__)
    return result
