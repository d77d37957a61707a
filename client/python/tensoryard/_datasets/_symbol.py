"""Symbol: the placeholder on which a pipeline's functions are traced into a graph."""

from __future__ import annotations

import inspect
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from tensoryard._base import _errors, _tensors
from tensoryard._base._structure import PartialShape, TensorSpec
from tensoryard._base._tensors import Array, DType
from tensoryard._datasets._graph import Node, Output

BOOL: DType = np.dtype(bool)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)

_COMPARISONS = {"Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual"}
# The NumPy dtype kinds on which an op works, if not all numbers. "V" is bfloat16.
_KINDS_OF_OP = {
    **dict.fromkeys(("Sqrt", "Exp", "Log", "Floor", "Ceil", "IsNan"), "fV"),
    **dict.fromkeys(("Equal", "NotEqual"), "biufVcO"),
}
_OP_OF_UFUNC = {
    **{"add": "AddV2", "subtract": "Sub", "multiply": "Mul", "divide": "RealDiv"},
    **{"floor_divide": "FloorDiv", "remainder": "FloorMod", "power": "Pow"},
    **{"minimum": "Minimum", "maximum": "Maximum", "equal": "Equal", "not_equal": "NotEqual"},
    **{"less": "Less", "less_equal": "LessEqual"},
    **{"greater": "Greater", "greater_equal": "GreaterEqual"},
    **{"logical_and": "LogicalAnd", "logical_or": "LogicalOr", "logical_not": "LogicalNot"},
    **{"bitwise_and": "LogicalAnd", "bitwise_or": "LogicalOr", "invert": "LogicalNot"},
    **{"negative": "Neg", "absolute": "Abs", "square": "Square", "sqrt": "Sqrt", "exp": "Exp"},
    **{"log": "Log", "floor": "Floor", "ceil": "Ceil", "isnan": "IsNan"},
}
# The NumPy functions, other than ufuncs, that work on symbols, by name. `_functions.py` fills it.
FUNCTIONS: dict[str, Callable[..., Any]] = {}


def untraceable(what: str, hint: str = "do that in the trainer") -> _errors.Error:
    return _errors.UnimplementedError(f"a pipeline's function cannot use {what}; {hint}")


def integers(*numbers: int) -> Array:
    return np.array(numbers, INT64)


def broadcast(*shapes: PartialShape) -> PartialShape:
    known = [shape[::-1] for shape in shapes if shape is not None]
    result = []
    for sizes in itertools.zip_longest(*known, fillvalue=1):
        if len(wide := set(sizes) - {1, None}) > 1:
            raise _errors.InvalidArgumentError(f"the shapes {list(shapes)} do not broadcast")
        result.append(wide.pop() if wide else None if None in sizes else 1)
    return tuple(result[::-1]) if len(known) == len(shapes) else None


def as_symbol(value: Any, dtype: DType | None = None) -> Symbol:
    """Returns a Symbol unchanged, and makes any other value a constant, of `dtype` if given."""
    if isinstance(value, Symbol):
        return value
    array = (
        _tensors.infer(value, "a constant")
        if dtype is None
        else _tensors.convert(value, dtype, "a constant")
    )
    node = Node("Const", attrs={"dtype": array.dtype, "value": array})
    return Symbol(node.output(), array.dtype, array.shape)


def alike(op: str, values: Sequence[Any]) -> list[Symbol]:
    """Converts `values` to symbols of one dtype. Constants take the dtype of the first Symbol."""
    dtype = next((value.dtype for value in values if isinstance(value, Symbol)), None)
    try:
        symbols = [as_symbol(value, dtype) for value in values]
    except _errors.InvalidArgumentError as error:
        raise _errors.InvalidArgumentError(f"{op}: {error}; or cast the other operand") from None
    if len({symbol.dtype for symbol in symbols}) > 1:
        raise _errors.InvalidArgumentError(
            f"{op} needs one dtype, got {symbols}; cast with astype()"
        )
    return symbols


def elementwise(op: str, *operands: Any) -> Symbol:
    if op == "RealDiv":  # As in NumPy, integers divide as floats.
        operands = tuple(
            x.astype(np.float32 if x.dtype.itemsize <= 2 else np.float64)
            if isinstance(x, Symbol) and x.dtype.kind in "iu"
            else x
            for x in operands
        )
    symbols = alike(op, operands)
    dtype, is_logical = symbols[0].dtype, op.startswith("Logical")
    kinds = "b" if is_logical else _KINDS_OF_OP.get(op, "iufV")
    if dtype.kind not in kinds:
        raise _errors.InvalidArgumentError(
            f"{op} does not work on {symbols[0]!r}; cast with astype()"
        )
    node = Node(op, [symbol._source for symbol in symbols], {} if is_logical else {"T": dtype})
    result = BOOL if op in _COMPARISONS or op == "IsNan" else dtype
    shape = broadcast(*(symbol.shape for symbol in symbols))
    return Symbol(node.output("z" if len(symbols) == 2 else "y"), result, shape)


class Symbol(np.lib.mixins.NDArrayOperatorsMixin):
    """Stands for one component of each element while a stage such as `map` traces a function.

    It has NumPy's operators and basic indexing. Operands must have one dtype, which a Python number
    takes on.

    Attributes:
        dtype: A NumPy dtype; `object` for strings.
        shape: The shape, with None for a size or a rank that is unknown until the pipeline runs.
    """

    def __init__(self, source: Output, dtype: DType, shape: PartialShape) -> None:
        self._source = source
        self.dtype = dtype
        self.shape = shape

    def __repr__(self) -> str:
        return repr(TensorSpec(self.dtype, self.shape))

    def _apply(
        self, op: str, shape: PartialShape, *inputs: Any, output: str = "output", **attrs: Any
    ) -> Symbol:
        """Applies `op`, with this symbol as its first input. The result has this symbol's dtype."""
        node = Node(op, [self._source, *inputs], {"T": self.dtype, **attrs})
        return Symbol(node.output(output), self.dtype, shape)

    def astype(self, dtype: Any) -> Symbol:
        target = _tensors.as_dtype(dtype)
        if target == self.dtype:
            return self
        if _tensors.STRING in (target, self.dtype):
            raise untraceable(
                f"a cast of {self!r} to {_tensors.dtype_name(target)}",
                "see decode_raw and from_csv",
            )
        node = Node("Cast", [self._source], {"SrcT": self.dtype, "DstT": target})
        return Symbol(node.output("y"), target, self.shape)

    def reshape(self, *shape: Any) -> Symbol:
        sizes = [
            operator.index(size)
            for size in (shape[0] if len(shape) == 1 and np.ndim(shape[0]) else shape)
        ]
        result = tuple(None if size == -1 else size for size in sizes)
        if self.shape is not None and None not in self.shape:
            try:
                result = np.broadcast_to(0, [size or 0 for size in self.shape]).reshape(sizes).shape
            except ValueError:
                raise _errors.InvalidArgumentError(f"cannot reshape {self!r} to {sizes}") from None
        return self._apply("Reshape", result, integers(*sizes), Tshape=INT64)

    def transpose(self, *axes: Any) -> Symbol:
        shape = self._ranked("transpose")
        order = (
            list(axes[0] if len(axes) == 1 and np.ndim(axes[0]) else axes)
            or list(range(len(shape)))[::-1]
        )
        if sorted(order) != list(range(len(shape))):
            raise _errors.InvalidArgumentError(f"{order} does not order the axes of {self!r}")
        result = tuple(shape[axis] for axis in order)
        return self._apply("Transpose", result, integers(*order), output="y", Tperm=INT64)

    @property
    def T(self) -> Symbol:
        return self.transpose()

    def _ranked(self, use: str) -> tuple[int | None, ...]:
        """Returns the shape. Raises UnimplementedError, naming `use`, if the rank is unknown."""
        if self.shape is None:
            raise untraceable(f"{use} on a value of unknown rank", "reshape it first")
        return self.shape

    def __getitem__(self, index: Any) -> Symbol:
        entries = index if isinstance(index, tuple) else (index,)
        shape = self._ranked("indexing")
        masks = dict.fromkeys(("begin", "end", "ellipsis", "new_axis", "shrink_axis"), 0)
        rows: list[Any] = []
        result: list[int | None] = []
        sizes = iter(shape)
        used = sum(entry is not None and entry is not Ellipsis for entry in entries)
        if used > len(shape):
            raise _errors.InvalidArgumentError(f"{used} indices are too many for {self!r}")
        for bit, entry in enumerate(entries):
            row: tuple[int, ...] = 0, 0, 1
            if entry is None:
                masks["new_axis"] |= 1 << bit
                result.append(1)
            elif entry is Ellipsis:
                masks["ellipsis"] |= 1 << bit
                result.extend(itertools.islice(sizes, len(shape) - used))
            elif isinstance(entry, slice):
                masks["begin"] |= (entry.start is None) << bit
                masks["end"] |= (entry.stop is None) << bit
                row = tuple(
                    default if n is None else operator.index(n)
                    for n, default in zip((entry.start, entry.stop, entry.step), row, strict=True)
                )
                size = next(sizes)
                result.append(None if size is None else len(range(size)[entry]))
            elif isinstance(entry, (int, np.integer)) and not isinstance(entry, bool):
                masks["shrink_axis"] |= 1 << bit
                row = int(entry), int(entry) + 1, 1
                if (size := next(sizes)) is not None and not -size <= entry < size:
                    raise _errors.InvalidArgumentError(
                        f"index {entry} is out of range for {self!r}"
                    )
            else:
                raise untraceable(
                    f"{type(entry).__name__} as an index", "use integers and slices, or numpy.take"
                )
            rows.append(row)
        begin, end, strides = np.array(rows, INT64).reshape(-1, 3).T.copy()
        attrs: dict[str, Any] = {f"{name}_mask": mask for name, mask in masks.items()}
        return self._apply(
            "StridedSlice", (*result, *sizes), begin, end, strides, Index=INT64, **attrs
        )

    def __len__(self) -> int:
        if not self.shape or self.shape[0] is None:
            raise untraceable(f"len() or a loop on {self!r}")
        return self.shape[0]

    def __iter__(self) -> Iterator[Symbol]:
        return (self[index] for index in range(len(self)))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Symbol:
        name = ufunc.__name__.replace("true_", "")
        if name not in _OP_OF_UFUNC or method != "__call__":
            raise untraceable(f"numpy.{name}" + f".{method}" * (method != "__call__"))
        if options:
            raise untraceable(f"numpy.{name} with {', '.join(options)}=", "use its result")
        if name in ("bitwise_and", "bitwise_or", "invert") and self.dtype != BOOL:
            raise untraceable(f"numpy.{name} on {self!r}", "&, | and ~ are for bools")
        return elementwise(_OP_OF_UFUNC[name], *inputs)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        if function.__name__ not in FUNCTIONS:
            raise untraceable(f"numpy.{function.__name__}")
        traced = FUNCTIONS[function.__name__]
        if unknown := sorted(options.keys() - inspect.signature(traced).parameters.keys()):
            raise untraceable(f"numpy.{function.__name__} with {unknown[0]}=", "leave that out")
        return traced(*arguments, **options)

    def _not_in_place(self, other: Any) -> Any:
        """Declines in-place operators, so that `x += 1` binds `x` to a new symbol."""
        return NotImplemented

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ifloordiv__ = _not_in_place
    __imod__ = __ipow__ = __iand__ = __ior__ = _not_in_place

    def __str__(self) -> NoReturn:
        raise untraceable("a value as text, as str() and f-strings do", "list the strings up front")

    def __format__(self, spec: str) -> str:
        return str(self)

    def __bool__(self) -> NoReturn:
        raise untraceable("`if`, `and`, `or` or `not` on a value", "use &, |, ~ and numpy.where")

    def __array__(self, *arguments: Any, **options: Any) -> NoReturn:
        raise untraceable(
            "the numbers of a value, as numpy.asarray does",
            "numpy.stack joins values, and data.take looks them up in an array",
        )

    def __float__(self) -> NoReturn:
        raise untraceable(
            "a value as a Python number, as int(), float() and math do", "use astype() and NumPy"
        )

    __int__ = __index__ = __float__

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise untraceable(f".{name}")
