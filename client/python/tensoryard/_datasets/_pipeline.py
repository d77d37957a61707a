"""Pipeline: builds the graph of a `tf.data`-style input pipeline, one stage at a time."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from tensoryard._base import _errors, _structure, _tensors
from tensoryard._base._structure import PartialShape, TensorSpec
from tensoryard._base._tensors import Array
from tensoryard._datasets import _tracing
from tensoryard._datasets._graph import VARIANT, Node, Output, Shapes
from tensoryard._datasets._symbol import BOOL, INT64, Symbol, as_symbol, integers

_EAGER_GRAPH_SEED = 87654321  # TensorFlow's graph-level seed when no global seed is set.
_AUTOTUNE = -1

# Runs the op DatasetFindColumns, given a format, patterns and the names of columns.
FindColumns = Callable[[str, Array, Array], list[Any]]
_Builder = TypeVar("_Builder", bound=Callable[..., "Pipeline"])


def scalar(value: Any, what: str) -> Output | Array:
    """Converts a stage's int64 argument, which inside a traced function may be a Symbol."""
    if isinstance(value, Symbol):
        return value.astype(INT64)._source
    try:
        return np.array(operator.index(value), INT64)
    except (TypeError, OverflowError):
        raise _errors.InvalidArgumentError(f"{what} must be an integer, got {value!r}") from None


def stage(
    op: str, spec: Any, inputs: Sequence[Output | Array], types: str = "output_types", **attrs: Any
) -> Pipeline:
    """Returns a Pipeline that ends in `op`. `types` names the op's attribute for the dtypes."""
    specs = _structure.flatten(spec)
    if not specs:
        raise _errors.InvalidArgumentError("an element needs at least one component")
    attrs |= {types: [s.dtype for s in specs], "output_shapes": Shapes([s.shape for s in specs])}
    return Pipeline(Node(op, inputs, attrs).output("handle"), spec)


def deferrable(build: _Builder) -> _Builder:
    """Makes `build` wait for the registration if one of its arguments is a DeferredPipeline."""

    @functools.wraps(build)
    def now_or_later(*arguments: Any, **options: Any) -> Pipeline:
        given = [*arguments, *options.values()]
        if not any(map(_has_deferred, given)):
            return build(*arguments, **options)
        inspect.signature(build).bind(*arguments, **options)
        kept = [_tracing.frozen(value) for value in given]

        def later(find: FindColumns) -> Pipeline:
            ready = [_resolved(value, find) for value in kept]
            return build(
                *ready[: len(arguments)], **dict(zip(options, ready[len(arguments) :], strict=True))
            )

        return DeferredPipeline(later)

    return cast(_Builder, now_or_later)


def _has_deferred(value: Any) -> bool:
    if isinstance(value, (tuple, Mapping)):
        return any(map(_has_deferred, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, DeferredPipeline)


def _resolved(value: Any, find: FindColumns) -> Any:
    if not _has_deferred(value):
        return value
    leaves = _structure.flatten(value)
    return _structure.nest(
        value, (leaf._resolve(find) if isinstance(leaf, Pipeline) else leaf for leaf in leaves)
    )


def _common(first: PartialShape, second: PartialShape) -> PartialShape:
    if first is None or second is None or len(first) != len(second):
        return None
    return tuple(a if a == b else None for a, b in zip(first, second, strict=True))


def _tuples_for_lists(value: Any) -> Any:
    """Converts lists of symbols to tuples, since a traced function may return either."""
    if isinstance(value, Mapping):
        return {key: _tuples_for_lists(item) for key, item in value.items()}
    if type(value) is tuple or (
        isinstance(value, list) and any(isinstance(v, Symbol) for v in value)
    ):
        return tuple(map(_tuples_for_lists, value))
    return value


class Pipeline:
    """A recipe for elements, which `Container.dataset` registers. It runs in the daemon, not here.

    The functions of `tensoryard.data` start a pipeline, and each method returns a new pipeline with
    one more stage. The methods follow `tf.data`.

    Attributes:
        element_spec: A `TensorSpec` for each component, nested as the elements are.
    """

    def __init__(self, source: Output, element_spec: Any) -> None:
        self._source = source
        self.element_spec = element_spec

    def __repr__(self) -> str:
        return f"<pipeline of {self.element_spec}>"

    def __iter__(self) -> Any:
        raise TypeError(
            "a pipeline runs in the daemon; loop over `container.dataset(name, pipeline)`"
        )

    @deferrable
    def batch(self, batch_size: int, *, drop_remainder: bool = False) -> Pipeline:
        """Stacks elements of one shape along a new first axis."""
        spec = self._batched(batch_size, drop_remainder, [s.shape for s in self._specs()])
        inputs = [self._source, scalar(batch_size, "batch_size"), np.array(bool(drop_remainder))]
        return stage("BatchDatasetV2", spec, inputs)

    @deferrable
    def padded_batch(
        self,
        batch_size: int,
        padded_shapes: Any = None,
        padding_values: Any = None,
        *,
        drop_remainder: bool = False,
    ) -> Pipeline:
        """Like `batch`, but pads elements whose shapes differ.

        Args:
            padded_shapes: A list of sizes for each component, nested as the elements are. A size of
                None pads to the longest in the batch.
            padding_values: One value for all components, or one for each. Zeros and empty strings
                by default.
        """
        specs = self._specs()
        shapes = (
            [s.shape for s in specs]
            if padded_shapes is None
            else self._each(padded_shapes, "padded_shapes")
        )
        if any(shape is None for shape in shapes):
            raise _errors.InvalidArgumentError(
                f"padded_batch needs padded_shapes for {self.element_spec}"
            )
        known = [
            tuple(None if size in (None, -1) else size for size in shape or ()) for shape in shapes
        ]
        values = [
            _tensors.convert(
                ("" if s.dtype == _tensors.STRING else False) if value is None else value,
                s.dtype,
                "padding_values",
            )
            for s, value in zip(specs, self._each(padding_values, "padding_values"), strict=True)
        ]
        sizes = [integers(*(-1 if size is None else size for size in shape)) for shape in known]
        count, is_exact = scalar(batch_size, "batch_size"), np.array(bool(drop_remainder))
        inputs = [self._source, count, *sizes, *values, is_exact]
        spec = self._batched(batch_size, drop_remainder, known)
        return stage("PaddedBatchDatasetV2", spec, inputs, "Toutput_types", N=len(specs))

    @deferrable
    def unbatch(self) -> Pipeline:
        """Splits each element along its first axis."""
        if any(s.shape == () for s in self._specs()):
            raise _errors.InvalidArgumentError(
                f"cannot unbatch {self.element_spec}, which has a scalar"
            )
        rows = [s._replace(shape=s.shape and s.shape[1:]) for s in self._specs()]
        return stage("UnbatchDataset", _structure.nest(self.element_spec, rows), [self._source])

    @deferrable
    def shuffle(
        self, buffer_size: int, *, seed: int | None = None, reshuffle_each_iteration: bool = True
    ) -> Pipeline:
        """Shuffles through a buffer of elements. With a `seed`, the order matches TensorFlow's."""
        seeds = (0, 0) if seed is None else (_EAGER_GRAPH_SEED, operator.index(seed) % (2**31 - 1))
        inputs = [scalar(buffer_size, "buffer_size"), *(scalar(number, "seed") for number in seeds)]
        return self._same(
            "ShuffleDataset", *inputs, reshuffle_each_iteration=bool(reshuffle_each_iteration)
        )

    @deferrable
    def repeat(self, count: int | None = None) -> Pipeline:
        """Repeats the elements `count` times, or forever if `count` is None."""
        return self._same("RepeatDataset", scalar(-1 if count is None else count, "count"))

    @deferrable
    def take(self, count: int) -> Pipeline:
        return self._same("TakeDataset", scalar(count, "count"))

    @deferrable
    def skip(self, count: int) -> Pipeline:
        return self._same("SkipDataset", scalar(count, "count"))

    @deferrable
    def shard(self, num_shards: int, index: int) -> Pipeline:
        """Every `num_shards`th element, from `index` on."""
        return self._same("ShardDataset", scalar(num_shards, "num_shards"), scalar(index, "index"))

    @deferrable
    def prefetch(self, buffer_size: int = _AUTOTUNE) -> Pipeline:
        """Changes nothing in the daemon, which prepares every pipeline ahead."""
        return self._same("PrefetchDataset", scalar(buffer_size, "buffer_size"))

    @deferrable
    def cache(self) -> Pipeline:
        """Keeps the elements in the daemon's memory, for a `repeat` further on."""
        return self._same("CacheDataset", np.array(b"", object))

    @deferrable
    def concatenate(self, other: Pipeline) -> Pipeline:
        """Appends the elements of `other`, which must have the same nesting and dtypes."""
        mine, theirs = (
            _structure.nest(p.element_spec, (s.dtype for s in p._specs())) for p in (self, other)
        )
        if mine != theirs:
            raise _errors.InvalidArgumentError(
                f"cannot concatenate {self.element_spec} and {other.element_spec}"
            )
        specs = [
            a._replace(shape=_common(a.shape, b.shape))
            for a, b in zip(self._specs(), other._specs(), strict=True)
        ]
        spec = _structure.nest(self.element_spec, specs)
        return stage("ConcatenateDataset", spec, [self._source, other._source])

    @deferrable
    def map(
        self, function: Callable[..., Any], *, num_parallel_calls: int | None = None
    ) -> Pipeline:
        """Applies `function` to each element. A tuple is unpacked into its arguments.

        `function` is traced: it is called on `Symbol`s, and the daemon runs the ops that it
        recorded. For random numbers it must use `data.random_uniform` and its kin.

        Args:
            num_parallel_calls: How many of the daemon's cores may run the function at once; -1
                allows up to 16. The elements keep their order.

        Raises:
            UnimplementedError: `function` uses something that the daemon cannot run, which the
                message names, or it records other ops or numbers when it is called again.
        """
        traced = _tracing.trace(function, self.element_spec, _tensor_results)
        source, spec = self._with_seeds(traced)._source, traced.spec
        attrs: dict[str, Any] = {
            "f": traced.function,
            "Targuments": (),
            "preserve_cardinality": True,
        }
        if num_parallel_calls is None:
            return stage("MapDataset", spec, [source], **attrs)
        calls = scalar(num_parallel_calls, "num_parallel_calls")
        return stage("ParallelMapDatasetV2", spec, [source, calls], **attrs)

    @deferrable
    def filter(self, predicate: Callable[..., Any]) -> Pipeline:
        """Keeps the elements for which `predicate`, which is traced as in `map`, gives true."""
        traced = _tracing.trace(predicate, self.element_spec, _verdict_result)
        kept = self._with_seeds(traced)._same(
            "FilterDataset", predicate=traced.function, Targuments=()
        )
        return kept.map(lambda element, *seeds: element) if traced.seeds else kept

    @deferrable
    def flat_map(self, function: Callable[..., Pipeline]) -> Pipeline:
        """The elements of the pipeline that `function` builds from each element, in turn."""
        return self._nested("FlatMapDataset", function)

    @deferrable
    def interleave(
        self, function: Callable[..., Pipeline], cycle_length: int, block_length: int = 1
    ) -> Pipeline:
        """Like `flat_map`, taking `block_length` at a time from `cycle_length` pipelines."""
        lengths = scalar(cycle_length, "cycle_length"), scalar(block_length, "block_length")
        return self._nested("InterleaveDataset", function, *lengths)

    def _specs(self) -> list[TensorSpec]:
        return _structure.flatten(self.element_spec)

    def _same(self, op: str, *inputs: Output | Array, **attrs: Any) -> Pipeline:
        """Adds a stage that leaves the element spec unchanged."""
        return stage(op, self.element_spec, [self._source, *inputs], **attrs)

    def _each(self, given: Any, what: str) -> list[Any]:
        """Returns a value for each component: the leaves of `given`, or `given` repeated."""
        count, is_nested = len(self._specs()), not isinstance(self.element_spec, TensorSpec)
        items = (
            _structure.flatten(given)
            if is_nested and isinstance(given, (tuple, Mapping))
            else [given] * count
        )
        if len(items) != count:
            raise _errors.InvalidArgumentError(
                f"{what} must nest like {self.element_spec}, got {given}"
            )
        return items

    def _batched(self, size: Any, is_exact: bool, shapes: Sequence[PartialShape]) -> Any:
        first = int(size) if is_exact and isinstance(size, (int, np.integer)) else None
        specs = (
            s._replace(shape=None if shape is None else (first, *shape))
            for s, shape in zip(self._specs(), shapes, strict=True)
        )
        return _structure.nest(self.element_spec, specs)

    def _resolve(self, find: FindColumns) -> Pipeline:
        """Returns this pipeline, built on what `find` says about its files."""
        return self

    def _with_seeds(self, traced: _tracing.Trace) -> Pipeline:
        """Adds to each element the arguments that seed the random ops of `traced`."""
        given = [integers() if seed is None else integers(seed % 2**63) for seed in traced.seeds]
        seeds = [stage("RandomSeedsDataset", _tracing.SEED_SPEC, [seed]) for seed in given]
        parts = [self, *seeds]
        spec = tuple(part.element_spec for part in parts)
        return (
            stage("ZipDataset", spec, [part._source for part in parts], N=len(parts))
            if seeds
            else self
        )

    def _nested(
        self, op: str, function: Callable[..., Pipeline], *inputs: Output | Array
    ) -> Pipeline:
        traced = _tracing.trace(function, self.element_spec, _pipeline_result)
        source = self._with_seeds(traced)._source
        return stage(op, traced.spec, [source, *inputs], f=traced.function, Targuments=())


class DeferredPipeline(Pipeline):
    """A pipeline on files whose columns only the daemon knows. It is built at registration."""

    def __init__(self, build: Callable[[FindColumns], Pipeline]) -> None:
        self._build = build

    def __repr__(self) -> str:
        return "<pipeline whose columns the daemon will find>"

    def __getattr__(self, name: str) -> Any:
        if name not in ("element_spec", "_source"):
            raise AttributeError(name)
        raise _errors.FailedPreconditionError(
            "the files' columns are known only once `container.dataset` has registered the "
            "pipeline, so ask the dataset; in a function, read a path from the element"
        )

    def _resolve(self, find: FindColumns) -> Pipeline:
        return self._build(find)


def _tensor_results(result: Any) -> tuple[_tracing.Results, Any]:
    result = _tuples_for_lists(result)
    symbols = [as_symbol(leaf) for leaf in _structure.flatten(result)]
    spec = _structure.nest(result, (TensorSpec(s.dtype, s.shape) for s in symbols))
    return [(s._source, _tensors.NUMBER_OF_DTYPE[s.dtype]) for s in symbols], spec


def _verdict_result(verdict: Any) -> tuple[_tracing.Results, Any]:
    if not isinstance(verdict, Symbol) or verdict.dtype != BOOL or verdict.shape not in ((), None):
        raise _errors.InvalidArgumentError(
            f"filter's function must give one symbolic bool, got {verdict!r}"
        )
    return _tensor_results(verdict)


def _pipeline_result(inner: Any) -> tuple[_tracing.Results, Any]:
    if not isinstance(inner, Pipeline):
        raise _errors.InvalidArgumentError(f"the function must give a pipeline, got {inner!r}")
    return [(inner._source, VARIANT)], inner.element_spec
