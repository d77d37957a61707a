"""The parameter that stands for a module's rows, and holds their gradients."""

from __future__ import annotations

import collections
import dataclasses
import math
import weakref
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch._guards import TracingContext
from torch.utils.hooks import RemovableHandle

from tensoryard._base import _errors, _tensors
from tensoryard._base._tensors import Array
from tensoryard._resources._table import Table

# Keys, and a flat float32 gradient on the CPU for each.
Gradients = tuple[Array, torch.Tensor]

_MOST_SPARE_ZEROS = 251


def sum_by_key(parts: Sequence[Gradients]) -> Gradients:
    """Returns the distinct keys of `parts`, and the sum of each one's gradients."""
    keys = np.concatenate([keys for keys, _ in parts])
    gradients = torch.cat([gradients for _, gradients in parts]) if len(parts) > 1 else parts[0][1]
    if len(keys) == 0:
        return keys, gradients
    codes = keys
    if keys.ndim != 1 or keys.dtype.kind != "i":
        seen: dict[Any, int] = {}
        items = keys.tolist() if keys.ndim == 1 else map(tuple, keys.tolist())
        codes = np.array([seen.setdefault(item, len(seen)) for item in items], np.int64)
    order = np.argsort(codes, kind="stable")
    in_order = codes[order]
    is_first = np.ones(len(order), bool)
    np.not_equal(in_order[1:], in_order[:-1], out=is_first[1:])
    firsts = order[is_first]
    if len(order) - len(firsts) > len(order) // 16:
        # Pooling each key's gradients as a bag is several times as fast as `index_add_`.
        starts = np.flatnonzero(is_first)
        bags = torch.from_numpy(order), gradients.contiguous(), torch.from_numpy(starts)
        return keys[firsts], torch.nn.functional.embedding_bag(*bags, mode="sum")
    # NumPy is as fast when few keys repeat. It also leaves torch's threads asleep, which would
    # otherwise spin on the cores that the daemon is about to need.
    rows, repeats = gradients.detach().float().numpy(), np.flatnonzero(~is_first)
    sums = rows.take(firsts, axis=0)
    with np.errstate(all="ignore"):  # A GradScaler looks for overflows itself.
        np.add.at(sums, repeats - np.arange(1, len(repeats) + 1), rows[order[repeats]])
    return keys[firsts], torch.from_numpy(sums)


@dataclasses.dataclass
class Options:
    """A module's options. One that is None is taken from the module's collection."""

    learning_rate: float | None = None
    auto_step: bool | None = None
    live_rows: bool | None = None
    collection: Options | None = None

    def get(self, name: str) -> Any:
        value = getattr(self, name)
        return self.collection.get(name) if value is None and self.collection else value


class Anchor(torch.nn.Parameter):  # type: ignore[misc]
    """A parameter of one element, whose `grad` holds the gradients of a module's rows.

    `grad` is a flat float32 tensor, with the summed gradient of each of `keys`. So whatever scales,
    clips, checks or zeroes a model's gradients does that to the rows' too. The parameter itself
    is always 0, and its shape stays as optimizers, DDP and `state_dict` first saw it.

    Attributes:
        optimizers: The torch optimizers that have been given the parameter.
        replicas: The Replicas of the DDP module that it is in, or None.
        is_averaged: Whether every rank of that module holds the same gradients.
        was_bypassed: Whether the last gradients were computed by `autograd.grad`, and so dropped.
    """

    table: Table
    options: Options
    keys: Array | None = None
    optimizers: weakref.WeakSet[Any]
    replicas: Any = None
    is_averaged = False
    was_bypassed = False
    is_watched = False  # Whether a hook tells the backward pass that it has reached `grad`.

    def __init__(self, *arguments: Any) -> None:
        self.optimizers = weakref.WeakSet()
        self.gradient_hooks: dict[int, Callable[[torch.Tensor], Any]] = collections.OrderedDict()

    @staticmethod
    def adopt(parameter: torch.nn.Parameter) -> None:
        """Turns a plain parameter into an Anchor."""
        parameter.__class__ = Anchor
        Anchor.__init__(parameter)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return Anchor, (self.data, self.requires_grad)

    @property
    def grad(self) -> torch.Tensor | None:
        grad = torch.Tensor.grad.__get__(self)
        # torch.compile cannot model such a gradient. This error makes it run the code eagerly.
        if grad is not None and self.keys is not None and TracingContext.try_get() is not None:
            raise torch._dynamo.exc.Unsupported("the gradients of a table's rows")
        return grad

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        if value is None:
            self.keys = None
        elif self.was_bypassed and value.shape == self.shape and value is not self.grad:
            raise _errors.FailedPreconditionError(
                f"{self.table.handle}: autograd.grad does not return the rows' gradients, so "
                "assigning its result cannot train them; use backward"
            )
        self.set_grad(value)

    def set_grad(self, value: torch.Tensor | None) -> None:
        """Sets `grad` to a tensor of any shape, and leaves `keys` as they are."""
        if value is None or (value.shape, value.dtype) == (self.shape, self.dtype):
            torch.Tensor.grad.__set__(self, value)
            return
        # PyTorch checks a gradient's shape and dtype only when it is assigned.
        holder = torch.zeros_like(self)
        torch.Tensor.grad.__set__(self, holder)
        holder.data = value.detach()

    def register_hook(self, hook: Callable[[torch.Tensor], Any]) -> RemovableHandle:
        """The hook gets the rows' gradients of each `backward`, and may return others."""
        handle = RemovableHandle(self.gradient_hooks)
        self.gradient_hooks[handle.id] = hook
        return handle

    def after_hooks(self, parts: list[Gradients]) -> list[Gradients]:
        """Returns the gradients of one `backward` as the hooks of `register_hook` leave them."""
        if not self.gradient_hooks:
            return parts
        keys, sums = sum_by_key(parts)
        for hook in list(self.gradient_hooks.values()):
            changed = hook(sums)
            sums = sums if changed is None else changed
        return [(keys, sums)]

    def held(self) -> Gradients | None:
        """Returns the gradients in `grad`. None if there are none, or `zero_grad` has run."""
        grad = self.grad
        if grad is None or self.keys is None or not (grad[0] or grad.any()):
            return None
        count, width = len(self.keys), math.prod(self.table.value_shape)
        return self.keys, grad.detach()[: count * width].to("cpu", torch.float32).view(count, width)

    def hold(self, gradients: Gradients | None) -> None:
        """Puts gradients, whose keys must be distinct, in `grad`. None leaves a single zero."""
        if gradients is None or len(gradients[0]) == 0:
            self.keys = None
            self.set_grad(torch.zeros(1, dtype=torch.float32, device=self.device))
            return
        self.keys, rows = gradients
        # A number of zeros that depends on the keys follows. A program that adds up the `grad` of
        # two batches or ranks then nearly always gets a shape error, and not a sum over other ids.
        spare = np.zeros(zlib.crc32(_tensors.pack(self.keys)) % _MOST_SPARE_ZEROS, np.float32)
        flat = np.concatenate([rows.numpy(force=True).reshape(-1), spare])
        self.set_grad(torch.from_numpy(flat).to(self.device))
