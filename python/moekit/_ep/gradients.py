"""Dispatch and combine under autograd. Their backward passes are collective too."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moekit._core.gradients import missing_derivative
from moekit._ep.end import End, Handle
from moekit._ops.dispatch import materialize
from moekit._ops.fp8 import dequantize


def _route_only(handle: Handle) -> Handle:
    """Without the link, which would tie the graph into a cycle."""
    return replace(handle, sources=None, _link=None)


def in_turn(backward: Callable[..., Any]) -> Callable[..., Any]:
    """The saved tensors are read first, as under checkpointing that makes calls of its own."""
    return lambda ctx, *grads: ctx.end.in_turn(backward, ctx, *grads, *ctx.saved_tensors)


class _FirstOrder(torch.autograd.Function):
    """Ties a gradient to all that it came from, so that differentiating it again raises."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *sources: Tensor | None) -> Tensor:
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        raise missing_derivative("ExpertParallel's backward")


def first_order(gradient: Tensor | None, *sources: Tensor | None) -> Any:
    if gradient is None or not torch.is_grad_enabled():
        return gradient
    return _FirstOrder.apply(gradient, *sources)


class Dispatch(torch.autograd.Function):
    """Its second output is empty, and goes into combine. So this backward runs on every rank, also
    on one whose experts had nothing to do and never touched the rows."""

    @staticmethod
    def forward(
        ctx: Any, end: End, x: Tensor, ids: Tensor, defer: bool, handles: list[Handle]
    ) -> tuple[Tensor, Tensor]:
        (rows,), handle = end.dispatch(x, None, ids, None, False, defer)
        handles.append(handle)
        ctx.end, ctx.handle, ctx.shape = end, _route_only(handle), x.shape
        return rows, x.new_empty(0)

    @staticmethod
    @in_turn
    def backward(ctx: Any, grad_rows: Tensor, grad_link: Tensor) -> tuple[Tensor | None, ...]:
        (grad_rows,) = materialize(["the rows' gradient"], grad_rows)
        grad_x = ctx.end.combine(grad_rows, None, ctx.handle, None, False, False)
        ctx.end.in_flight = ()
        return None, first_order(grad_x.view(ctx.shape), grad_rows), None, None, None


class Combine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        end: End,
        rows: Tensor,
        scales: Tensor | None,
        weights: Tensor | None,
        link: Tensor | None,
        handle: Handle,
        sum_per_rank: bool,
        defer: bool,
    ) -> Tensor:
        ctx.end, ctx.handle, ctx.shape = end, _route_only(handle), rows.shape
        ctx.save_for_backward(*((None, None, None) if weights is None else (rows, scales, weights)))
        return end.combine(rows, scales, handle, weights, sum_per_rank, defer)  # type: ignore[no-any-return]

    @staticmethod
    @in_turn
    def backward(ctx: Any, grad_y: Tensor, *saved: Tensor | None) -> tuple[Tensor | None, ...]:
        labels = "the result's gradient", "rows", "rows' scales", "weights"
        grad_y, rows, scales, weights = materialize(labels, grad_y, *saved)
        if scales is not None:
            rows = dequantize(rows, scales, grad_y.dtype)
        grad_rows, grad_weights = ctx.end.combine_backward(
            grad_y, rows, ctx.shape, ctx.handle, weights
        )
        ctx.end.in_flight = ()
        grad_rows = grad_rows if ctx.needs_input_grad[1] and scales is None else None
        grad_rows = first_order(grad_rows, grad_y, weights)
        grad_weights = first_order(grad_weights, grad_y, rows)
        return None, grad_rows, None, grad_weights, None, None, None, None
