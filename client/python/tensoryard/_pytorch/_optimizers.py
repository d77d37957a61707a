"""Steps a module's rows when a torch optimizer that has the module's Anchor steps.

PyTorch does not tell a parameter that an optimizer has taken it. So importing this module wraps the
two methods by which an optimizer gets parameters. Only an optimizer with an Anchor gets hooks.
"""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from tensoryard._base import _errors
from tensoryard._pytorch import _steps
from tensoryard._pytorch._anchor import Anchor

Group = dict[str, Any]

# The key under which a parameter group keeps the `lr` that it began with. A scheduler's own
# `initial_lr` will not do: some schedulers set none, and OneCycleLR sets another rate.
_FIRST_RATE = "tensoryard_first_lr"


def anchors_of(optimizer: Optimizer) -> Iterator[tuple[Anchor, Group]]:
    for group in optimizer.param_groups:
        yield from ((each, group) for each in group["params"] if isinstance(each, Anchor))


def rate_of(anchor: Anchor, group: Group) -> tuple[float | None, float]:
    """Returns the learning rate, or None for the table's, and the schedule's factor."""
    rate, first = group.get("lr"), group.get(_FIRST_RATE)
    if rate is None or first is None:
        return anchor.options.get("learning_rate"), 1.0
    if first == 0:  # No factor leads from 0 to another rate.
        return float(rate), 1.0
    return anchor.options.get("learning_rate"), float(rate) / first


def _nested_steps(optimizer: Optimizer) -> int:
    """Returns how many `step` methods call each other, and has PyTorch run the hooks for each.

    A subclass may clip gradients or set the rate before it calls its base class's `step`.
    """
    classes: list[Any] = [
        each for each in type(optimizer).__mro__ if "step" in vars(each) and each is not Optimizer
    ]
    for count, each in enumerate(classes, 1):
        if not getattr(each.step, "hooked", False):
            each.step = Optimizer.profile_hook_step(each.step)
            each.step.hooked = True
        if "step" not in inspect.unwrap(each.step).__code__.co_names:
            return count
    return len(classes)


class _Hooks:
    """One optimizer's hooks. They hide the anchors' gradients from the optimizer's own step."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._hidden: list[tuple[Anchor, torch.Tensor]] = []
        self._nested_steps = _nested_steps(optimizer)
        self.steps_entered = 0
        self.before_id: int = optimizer.register_step_pre_hook(self._before).id
        optimizer.register_step_post_hook(self._after)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.steps_entered += 1
        if self.steps_entered < self._nested_steps:
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._step_rows(optimizer)
            return None

        def closure_then_rows() -> Any:
            self._show()
            loss = closure()
            self._step_rows(optimizer)
            return loss

        if "closure" in kwargs:
            return args, kwargs | {"closure": closure_then_rows}
        return (args[0], closure_then_rows, *args[2:]), kwargs

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _after(self, *arguments: Any) -> None:
        self.steps_entered = max(self.steps_entered - 1, 0)
        self._show()

    def _show(self) -> None:
        for anchor, grad in self._hidden:
            if anchor.grad is None:
                anchor.set_grad(grad)
        self._hidden.clear()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _step_rows(self, optimizer: Optimizer) -> None:
        anchors = [(each, group) for each, group in anchors_of(optimizer) if each.grad is not None]
        # A GradScaler leaves it to a fused optimizer to unscale, and to skip a step that overflows.
        scale, overflows = (getattr(optimizer, name, None) for name in ("grad_scale", "found_inf"))
        parts = []
        for anchor, group in anchors:
            if scale is not None:
                anchor.grad /= scale.to(anchor.device)
            if overflows or anchor.options.get("auto_step") is not None:
                continue
            if torch._C._current_graph_task_id() != -1:
                raise _errors.FailedPreconditionError(
                    f"{anchor.table.handle}: its rows cannot follow an optimizer that steps inside "
                    "backward; create the module with auto_step=True"
                )
            if isinstance(optimizer, torch.optim.LBFGS) and anchor.keys is not None:
                raise _errors.FailedPreconditionError(
                    f"{anchor.table.handle}: LBFGS tries steps and takes them back, which rows "
                    "cannot follow; give the module to another optimizer"
                )
            if part := _steps.part_of(anchor, *rate_of(anchor, group)):
                if group.get("maximize"):
                    part.gradients = -part.gradients
                parts.append((anchor, part))
        _steps.send_held(parts)
        if anchors:  # Anything still hidden is from a step that has failed.
            self._hidden = [(anchor, anchor.grad) for anchor, _ in anchors]
        for anchor, _ in anchors:
            anchor.set_grad(None)


_hooks: weakref.WeakKeyDictionary[Optimizer, _Hooks] = weakref.WeakKeyDictionary()


def expect_step(optimizer: Optimizer) -> None:
    """Called at the end of each `backward` that concerns the optimizer."""
    hooks = _hooks[optimizer]
    hooks.steps_entered = 0  # A step that has raised an error has not counted down.
    # The program's own hooks, which may clip gradients, must run before the rows step.
    optimizer._optimizer_step_pre_hooks.move_to_end(hooks.before_id)


def _noticing_anchors(method: Callable[[Optimizer, Any], None]) -> Callable[[Optimizer, Any], None]:
    @functools.wraps(method)
    def wrapper(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        # Loading a state replaces the groups, perhaps by ones that have never had an anchor.
        before = [group.get(_FIRST_RATE) for group in vars(optimizer).get("param_groups", ())]
        method(optimizer, *args, **kwargs)
        for index, group in enumerate(optimizer.param_groups):
            anchors = [each for each in group["params"] if isinstance(each, Anchor)]
            if not anchors:
                continue
            if group.get("lr") is not None:
                earlier = before[index] if index < len(before) else None
                group.setdefault(_FIRST_RATE, float(group["lr"]) if earlier is None else earlier)
            for anchor in anchors:
                anchor.optimizers.add(optimizer)
            if optimizer not in _hooks:
                _hooks[optimizer] = _Hooks(optimizer)

    return wrapper


Optimizer.add_param_group = _noticing_anchors(Optimizer.add_param_group)
Optimizer.__setstate__ = _noticing_anchors(Optimizer.__setstate__)
