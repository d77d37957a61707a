"""Averages rows' gradients over the ranks of DistributedDataParallel (DDP).

Each rank has other keys, so DDP cannot reduce these gradients. It sees a zero in their place, and
when it is done, the ranks exchange them. Importing this module wraps DDP's constructor, to notice
a model with anchors.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from tensoryard._base import _errors
from tensoryard._pytorch._anchor import Anchor, Gradients, sum_by_key
from tensoryard._pytorch._backward import BackwardPass
from tensoryard._pytorch._request import id_of

_serials = itertools.count()


class Replicas:
    """The Reducer for the anchors of one DDP module."""

    def __init__(
        self, ddp: DistributedDataParallel, parameters: Iterable[torch.nn.Parameter]
    ) -> None:
        self.serial = next(_serials)
        self._ddp = weakref.ref(ddp)
        self._anchors: list[Anchor] = []
        self._is_due = False  # Whether DDP will reduce in the next backward pass.
        self._set_aside: list[Gradients | None] = []
        for parameter in parameters:
            if isinstance(parameter, Anchor):
                parameter.replicas = self
                self._anchors.append(parameter)
            # Watch them all, since a rank may use none of the anchors in some pass.
            if parameter.requires_grad:
                hook = parameter.register_post_accumulate_grad_hook(self._join_pass)
                weakref.finalize(ddp, hook.remove)

    @property
    def process_group(self) -> Any:
        return self._module().process_group

    def note_forward(self) -> None:
        ddp = self._module()
        if ddp._join_config.enable:
            raise _errors.FailedPreconditionError(
                "embeddings in tables cannot follow DDP's join(); give every rank as many batches"
            )
        if torch.is_grad_enabled():
            self._is_due = ddp.require_backward_grad_sync

    def note_lookup(self) -> None:
        """Covers a program that calls the DDP module's `forward`, which skips its hooks."""
        active = DistributedDataParallel._get_active_ddp_module()
        if active is not None and active is self._ddp():
            self.note_forward()

    def _module(self) -> DistributedDataParallel:
        if (ddp := self._ddp()) is None:
            raise _errors.FailedPreconditionError(
                "the DDP module was deleted in the middle of a step"
            )
        return ddp

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _join_pass(self, parameter: torch.nn.Parameter) -> None:
        if not self._is_due:
            return
        self._is_due = False
        BackwardPass.current().reducers.add(self)
        self.set_aside()

    def set_aside(self) -> None:
        """Gives the anchors gradients of their own shape, which DDP needs, until `put_back`."""
        self._set_aside = [anchor.held() for anchor in self._anchors]
        for anchor in self._anchors:
            if anchor.grad is not None:
                anchor.keys = None
                anchor.set_grad(torch.zeros_like(anchor))

    def put_back(self) -> None:
        for anchor, held in zip(self._anchors, self._set_aside, strict=False):
            if anchor.grad is not None:
                anchor.hold(held)
        self._set_aside = []

    def average(self) -> None:
        own = [
            (id_of(anchor.table), None if held is None else (held[0], held[1].numpy()))
            for anchor in self._anchors
            for held in [anchor.held()]
        ]
        ranks: list[Any] = [None] * torch.distributed.get_world_size(self.process_group)
        torch.distributed.all_gather_object(ranks, own, self.process_group)
        for anchor, each_rank in zip(self._anchors, zip(*ranks, strict=True), strict=True):
            parts = [(held[0], torch.from_numpy(held[1])) for _, held in each_rank if held]
            if not parts:
                continue
            if len({table for table, _ in each_rank}) > 1:
                raise _errors.FailedPreconditionError(
                    f"{anchor.table.handle}: all ranks of DDP must have one table in this module, "
                    "but another rank has another"
                )
            keys, sums = sum_by_key(parts)
            anchor.hold((keys, sums.div_(len(ranks))))
            anchor.is_averaged = True


_replicas: weakref.WeakKeyDictionary[Any, Replicas] = weakref.WeakKeyDictionary()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _before_forward(ddp: DistributedDataParallel, *arguments: Any) -> None:
    # An early forward pass builds DDP's buckets anew, and may copy the gradients into them.
    if ddp.gradient_as_bucket_view and not ddp._has_rebuilt_buckets:
        _replicas[ddp].set_aside()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _after_forward(ddp: DistributedDataParallel, *arguments: Any) -> None:
    _replicas[ddp].put_back()
    _replicas[ddp].note_forward()


def _noticing_anchors(method: Any) -> Any:
    @functools.wraps(method)
    def wrapper(ddp: DistributedDataParallel, *args: Any, **kwargs: Any) -> None:
        method(ddp, *args, **kwargs)
        named = ddp.module.named_parameters()
        parameters = [each for path, each in named if path not in ddp.parameters_to_ignore]
        if not any(isinstance(each, Anchor) for each in parameters):
            return
        _replicas[ddp] = Replicas(ddp, parameters)
        if _after_forward not in ddp._forward_hooks.values():  # A copy has the original's.
            ddp.register_forward_pre_hook(_before_forward)
            ddp.register_forward_hook(_after_forward, always_call=True)

    return wrapper


DistributedDataParallel.__init__ = _noticing_anchors(DistributedDataParallel.__init__)
DistributedDataParallel.__setstate__ = _noticing_anchors(DistributedDataParallel.__setstate__)
