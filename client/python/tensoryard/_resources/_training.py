"""Initializers and optimizers, which a table keeps. docs/training.md has their formulas."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

import numpy as np

from tensoryard._base._errors import InvalidArgumentError
from tensoryard._base._tensors import Array


class _Default(float):
    """A setting that the caller has left out. It is not sent, so a stored table keeps its own."""


@dataclasses.dataclass(frozen=True)
class _Rule:
    _name: ClassVar[str]  # The daemon's name for this initializer or optimizer.


class Initializer(_Rule):
    """How `Table.lookup` fills a new row. The row depends only on the initializer and the key.

    Without a `seed`, a new table takes one that comes from its name.
    """


class Optimizer(_Rule):
    """How `Table.apply_gradients` updates a row."""


@dataclasses.dataclass(frozen=True)
class Constant(Initializer):
    _name = "constant"
    value: float = _Default(0.0)


@dataclasses.dataclass(frozen=True)
class Uniform(Initializer):
    _name = "uniform"
    low: float = _Default(-0.05)
    high: float = _Default(0.05)
    seed: int | None = None


@dataclasses.dataclass(frozen=True)
class Normal(Initializer):
    _name = "normal"
    mean: float = _Default(0.0)
    stddev: float = _Default(1.0)
    seed: int | None = None


@dataclasses.dataclass(frozen=True)
class SGD(Optimizer):
    """`v = momentum*v + g; row -= lr*v`"""

    _name = "sgd"
    learning_rate: float = _Default(0.001)
    momentum: float = _Default(0.0)


@dataclasses.dataclass(frozen=True)
class Adagrad(Optimizer):
    """`acc += g*g; row -= lr*g / (sqrt(acc) + epsilon)`"""

    _name = "adagrad"
    learning_rate: float = _Default(0.01)
    initial_accumulator: float = _Default(0.0)
    epsilon: float = _Default(1e-10)


@dataclasses.dataclass(frozen=True)
class RowwiseAdagrad(Optimizer):
    """Adagrad with one accumulator for the whole row: `acc += mean(g*g)`."""

    _name = "rowwise_adagrad"
    learning_rate: float = _Default(0.01)
    initial_accumulator: float = _Default(0.1)
    epsilon: float = _Default(1e-7)


@dataclasses.dataclass(frozen=True)
class Adam(Optimizer):
    """Lazy Adam: a row's moments and its step count move only when it gets a gradient."""

    _name = "adam"
    learning_rate: float = _Default(0.001)
    beta1: float = _Default(0.9)
    beta2: float = _Default(0.999)
    epsilon: float = _Default(1e-8)


@dataclasses.dataclass(frozen=True)
class Ftrl(Optimizer):
    """FTRL-Proximal, like TensorFlow's with a `learning_rate_power` of -0.5."""

    _name = "ftrl"
    learning_rate: float = _Default(0.01)
    initial_accumulator: float = _Default(0.1)
    l1: float = _Default(0.0)
    l2: float = _Default(0.0)
    beta: float = _Default(0.0)


RuleT = TypeVar("RuleT", bound=_Rule)


def to_attrs(base: type[_Rule], rule: Any) -> dict[str, tuple[str, Any]]:
    """Returns the typed OpenTable attributes for `rule`, an instance of `base` or None."""
    if rule is None:
        return {}
    attr = base.__name__.lower()
    if not isinstance(rule, base) or type(rule) is base:
        known = ", ".join(f"tensoryard.{kind.__name__}(...)" for kind in base.__subclasses__())
        raise InvalidArgumentError(f"{attr} must be one of {known}, got {rule!r}")
    attrs: dict[str, tuple[str, Any]] = {attr: ("string", rule._name)}
    for name, value in vars(rule).items():
        if value is None and name != "seed":
            raise InvalidArgumentError(f"{attr}'s {name} must be a number, got None")
        if not isinstance(value, _Default):
            attrs[name] = ("int" if name == "seed" else "float", value)
    return attrs


def table_attrs(**settings: Any) -> dict[str, tuple[str, Any]]:
    """Returns the typed attributes for settings of a table. None stays None."""
    types = {
        "learning_rate": "float",
        "time_to_live": "float",
        "eviction": "string",
        "expiry": "string",
        "quantization": "string",
        "columns": "string_list",
    }
    return {
        name: (types.get(name, "int"), value.lower() if isinstance(value, str) else value)
        for name, value in settings.items()
    }


def from_spec(base: type[RuleT], spec: Mapping[str, Any]) -> RuleT | None:
    """Rebuilds a table's initializer or optimizer from its spec. None if the table has none."""
    for kind in base.__subclasses__():
        if kind._name == spec.get(base.__name__.lower()):
            return kind(**{field.name: spec[field.name] for field in dataclasses.fields(kind)})
    return None


def slot_kind(optimizer: Optimizer | None) -> str:
    """Names what the optimizer's slots mean. Tables of one kind can exchange their slots."""
    if isinstance(optimizer, SGD):
        return "SGD with momentum" if optimizer.momentum else "SGD"
    return "no optimizer" if optimizer is None else type(optimizer).__name__


class Slots(np.ndarray[Any, np.dtype[np.float32]]):
    """Exported optimizer slots. Their `slot_kind` stays with slices, copies and pickles."""

    kind: str | None

    @staticmethod
    def of(array: Array, kind: str | None) -> Slots:
        slots = array.view(Slots)
        slots.kind = kind
        return slots

    def __array_finalize__(self, source: Any) -> None:
        self.kind = getattr(source, "kind", None)

    def __reduce__(self) -> tuple[Any, ...]:
        return Slots.of, (np.asarray(self), self.kind)
