"""Initializers and optimizers, which a table keeps. docs/training.md has their formulas."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

from tensoryard._base._errors import InvalidArgumentError

_INTEGERS = ("seed",)


@dataclasses.dataclass(frozen=True)
class _Rule:
    _name: ClassVar[str]  # The daemon's name for this initializer or optimizer.


class Initializer(_Rule):
    """How `Table.lookup` fills a new row. The row depends only on the initializer and the key."""


class Optimizer(_Rule):
    """How `Table.apply_gradients` updates a row."""


@dataclasses.dataclass(frozen=True)
class Constant(Initializer):
    _name = "constant"
    value: float = 0.0


@dataclasses.dataclass(frozen=True)
class Uniform(Initializer):
    _name = "uniform"
    low: float = -0.05
    high: float = 0.05
    seed: int = 0


@dataclasses.dataclass(frozen=True)
class Normal(Initializer):
    _name = "normal"
    mean: float = 0.0
    stddev: float = 1.0
    seed: int = 0


@dataclasses.dataclass(frozen=True)
class SGD(Optimizer):
    """`v = momentum*v + g; row -= lr*v`"""

    _name = "sgd"
    learning_rate: float = 0.01
    momentum: float = 0.0


@dataclasses.dataclass(frozen=True)
class Adagrad(Optimizer):
    """`acc += g*g; row -= lr*g / (sqrt(acc) + epsilon)`"""

    _name = "adagrad"
    learning_rate: float = 0.01
    initial_accumulator: float = 0.1
    epsilon: float = 1e-7


@dataclasses.dataclass(frozen=True)
class RowwiseAdagrad(Optimizer):
    """Adagrad with one accumulator for the whole row: `acc += mean(g*g)`."""

    _name = "rowwise_adagrad"
    learning_rate: float = 0.01
    initial_accumulator: float = 0.1
    epsilon: float = 1e-7


@dataclasses.dataclass(frozen=True)
class Adam(Optimizer):
    """Lazy Adam: a row's moments and its step count move only when it gets a gradient."""

    _name = "adam"
    learning_rate: float = 0.001
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-7


@dataclasses.dataclass(frozen=True)
class Ftrl(Optimizer):
    """FTRL-Proximal, like TensorFlow's with a `learning_rate_power` of -0.5."""

    _name = "ftrl"
    learning_rate: float = 0.01
    initial_accumulator: float = 0.1
    l1: float = 0.0
    l2: float = 0.0
    beta: float = 0.0


RuleT = TypeVar("RuleT", bound=_Rule)


def to_attrs(base: type[_Rule], rule: Any) -> dict[str, tuple[str, Any]]:
    """Returns the typed OpenTable attributes for `rule`, an instance of `base` or None."""
    if rule is None:
        return {}
    attr = base.__name__.lower()
    if not isinstance(rule, base) or type(rule) is base:
        known = ", ".join(f"tensoryard.{kind.__name__}(...)" for kind in base.__subclasses__())
        raise InvalidArgumentError(f"{attr} must be one of {known}, got {rule!r}")
    fields = dataclasses.asdict(rule)
    if missing := [name for name, value in fields.items() if value is None]:
        raise InvalidArgumentError(f"{attr}'s {missing[0]} must be a number, got None")
    typed = {name: ("int" if name in _INTEGERS else "float", v) for name, v in fields.items()}
    return {attr: ("string", rule._name), **typed}


def from_spec(base: type[RuleT], spec: Mapping[str, Any]) -> RuleT | None:
    """Rebuilds a table's initializer or optimizer from its spec. None if the table has none."""
    for kind in base.__subclasses__():
        if kind._name == spec.get(base.__name__.lower()):
            return kind(**{field.name: spec[field.name] for field in dataclasses.fields(kind)})
    return None
