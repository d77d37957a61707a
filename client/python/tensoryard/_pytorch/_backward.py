"""Takes rows' gradients from autograd, and at the end of `backward` holds or sends them."""

from __future__ import annotations

import collections
import functools
import weakref
from collections.abc import Iterable
from typing import Any, ClassVar, Protocol

import torch

from tensoryard._base import _errors
from tensoryard._pytorch import _optimizers, _steps
from tensoryard._pytorch._anchor import Anchor, Gradients, sum_by_key
from tensoryard._pytorch._request import Request, id_of


class Reducer(Protocol):
    """Averages held gradients over ranks, at the end of a backward pass."""

    serial: int  # All ranks must run their reducers in one order.

    def put_back(self) -> None:
        """Called before the pass adds its gradients to those that the anchors hold."""

    def average(self) -> None:
        """Called after that."""


class BackwardPass:
    """Gathers the gradients of one `backward` call.

    Only autograd holds a strong reference, so a `backward` that fails drops its gradients.

    Attributes:
        gradients: What has come back for each anchor's requests.
        reached: The anchors into whose `grad` autograd has accumulated. `autograd.grad` computes
            gradients too, but reaches none.
        is_scaled: Whether the loss has gone through a GradScaler.
    """

    _running: ClassVar[weakref.WeakValueDictionary[int, BackwardPass]] = (
        weakref.WeakValueDictionary()
    )

    def __init__(self) -> None:
        self.gradients: dict[Anchor, list[tuple[Request, torch.Tensor]]] = collections.defaultdict(
            list
        )
        self.reached: set[Anchor] = set()
        self.reducers: set[Reducer] = set()
        self.is_scaled = False

    @classmethod
    def current(cls) -> BackwardPass:
        task = torch._C._current_graph_task_id()
        if (found := cls._running.get(task)) is None:
            cls._running[task] = found = cls()
            # DDP queues its own last callback later in the pass, and that one must run first.
            queue = torch.autograd.Variable._execution_engine.queue_callback
            queue(lambda: queue(found._end))
        return found

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _end(self) -> None:
        # Reentrant checkpointing runs a nested `backward` inside a node of the outer one. In that
        # case, hand everything on to the outer one.
        outer_node = torch._C._current_autograd_node()
        if outer_node is None:
            return self._finish()

        def rejoin(*_: Any) -> None:
            hook.remove()
            outer = BackwardPass.current()
            for anchor, gradients in self.gradients.items():
                outer.gradients[anchor] += gradients
            outer.reached |= self.reached
            outer.reducers |= self.reducers

        hook = outer_node.register_hook(rejoin)

    def _finish(self) -> None:
        reducers = sorted(self.reducers, key=lambda each: each.serial)
        for reducer in reducers:
            reducer.put_back()
        arrived = {
            anchor: each for anchor, each in self.gradients.items() if anchor in self.reached
        }
        for anchor in self.gradients:
            anchor.was_bypassed = anchor not in arrived
        for anchor in arrived:
            if anchor.table.optimizer is None:
                raise _errors.FailedPreconditionError(
                    f"{anchor.table.handle} has no optimizer, so its rows cannot train; create it "
                    "with one, or freeze its module with requires_grad_(False)"
                )
        holders = _holders_of(arrived)
        to_send: list[_steps.Part] = []
        to_hold: dict[Anchor, list[Gradients]] = {anchor: [] for anchor in arrived}
        for anchor, gradients in arrived.items():
            if (holder := holders.get(anchor)) is not None:
                to_hold.setdefault(holder, []).extend(_by_key(*each) for each in gradients)
            elif self.is_scaled and anchor.options.get("auto_step") is None:
                raise _errors.FailedPreconditionError(
                    f"{anchor.table.handle}: its module is in no optimizer, so the GradScaler "
                    "cannot unscale its gradients; give the optimizer the module's parameters, or "
                    "freeze it with requires_grad_(False)"
                )
            else:
                rate = anchor.options.get("learning_rate")
                to_send += [_steps.Part(request, each, rate) for request, each in gradients]
        for anchor, parts in to_hold.items():
            held = anchor.held()
            if parts:
                anchor.is_averaged = False
                held = sum_by_key([*([held] if held else []), *anchor.after_hooks(parts)])
            anchor.hold(held)
        for reducer in reducers:
            reducer.average()
        _steps.send(to_send)


def _by_key(request: Request, gradients: torch.Tensor) -> Gradients:
    keys, gradients = request.unpool(gradients)
    if request.creates or request.table.initializer is None:
        return keys, gradients
    # In eval mode, an absent id has read as zeros. That gradient would be wrong for the row that
    # the initializer makes, so the id only gets that row, to train from the next step on.
    is_present = request.table.contains(keys)
    if not is_present.all():
        request.table.lookup(keys[~is_present])
    return keys[is_present], gradients[torch.from_numpy(is_present)]


def _holders_of(anchors: Iterable[Anchor]) -> dict[Anchor, Anchor]:
    """Returns the anchor that is to hold each one's gradients. The rest step at once.

    Modules that share a table are like tied weights: one anchor holds the sum of their gradients,
    so that its norm is that of the sum.
    """
    anchors = list(anchors)
    ways: dict[Anchor, list[Any]] = collections.defaultdict(list)
    for optimizer in {each for anchor in anchors for each in anchor.optimizers}:
        _optimizers.expect_step(optimizer)
        for anchor, group in _optimizers.anchors_of(optimizer):
            if anchor.requires_grad and anchor.options.get("auto_step") is None:
                ways[anchor].append(
                    (optimizer, _optimizers.rate_of(anchor, group), group.get("maximize"))
                )
    firsts: dict[Any, Anchor] = {}
    holders = {
        anchor: firsts.setdefault((id_of(anchor.table), anchor.replicas, *way), anchor)
        for anchor, way in ways.items()
    }
    by_table = {id_of(anchor.table): holders[anchor] for anchor in anchors if anchor in holders}
    for anchor in anchors:
        auto_step = anchor.options.get("auto_step")
        if auto_step is not None and not auto_step:
            holders[anchor] = anchor
        elif auto_step is None and id_of(anchor.table) in by_table:
            holders.setdefault(anchor, by_table[id_of(anchor.table)])
    return holders


class _Rows(torch.autograd.Function):  # type: ignore[misc]
    """Gives rows to autograd, and their gradient to the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, source: torch.Tensor, anchor: Anchor, request: Request, rows: list[torch.Tensor]
    ) -> torch.Tensor:
        ctx.zero, ctx.anchor, ctx.request = torch.zeros_like(source), anchor, request
        return rows[0]

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        on_host = gradient.detach().to("cpu", torch.float32)
        BackwardPass.current().gradients[ctx.anchor].append((ctx.request, on_host))
        return ctx.zero.clone(), None, None, None


def attach(
    rows: torch.Tensor, request: Request, anchor: Anchor, source: torch.Tensor
) -> torch.Tensor:
    """Returns `rows` as a function of `source`, which is `anchor` or DataParallel's copy of it."""
    if not anchor.is_watched:
        anchor.is_watched = True
        anchor.register_post_accumulate_grad_hook(_note_reached)
        # A penalty on all parameters gives the anchor a gradient, which would add to every row's.
        torch.Tensor.register_hook(anchor, torch.zeros_like)
    anchor.data.zero_()  # So would weight decay, if a loop over all parameters had initialized it.
    attached: torch.Tensor = _Rows.apply(source, anchor, request, [rows])
    return attached


def _note_reached(anchor: Anchor) -> None:
    BackwardPass.current().reached.add(anchor)


def _note_scaled(gradient: torch.Tensor) -> None:
    BackwardPass.current().is_scaled = True


def _marking_losses(scale: Any) -> Any:
    """Wraps GradScaler.scale, so that rows never step by gradients that are still scaled."""

    @functools.wraps(scale)
    def wrapper(scaler: torch.amp.GradScaler, outputs: Any) -> Any:
        scaled = scale(scaler, outputs)
        if (
            not torch.compiler.is_compiling()
            and scaled is not outputs
            and getattr(scaled, "requires_grad", False)
        ):
            scaled.register_hook(_note_scaled)
        return scaled

    return wrapper


torch.amp.GradScaler.scale = _marking_losses(torch.amp.GradScaler.scale)
