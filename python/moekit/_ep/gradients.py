"""Dispatch and combine under autograd. Their backward passes are collective too."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from moekit._ep.end import End, Handle
from moekit._fp8 import dequantize


def _route_only(handle: Handle) -> Handle:
    """Without the link, which would tie the graph into a cycle."""
    return replace(handle, sources=None, _link=None)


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
    @once_differentiable
    def backward(ctx: Any, grad_rows: Tensor, grad_link: Tensor) -> tuple[Tensor | None, ...]:
        grad_x = ctx.end.combine(grad_rows, None, ctx.handle, None, False, False)
        ctx.end.in_flight = ()
        return None, grad_x.view(ctx.shape), None, None, None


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
    @once_differentiable
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        rows, scales, weights = ctx.saved_tensors
        if scales is not None:
            rows = dequantize(rows, scales, grad_y.dtype)
        grad_rows, grad_weights = ctx.end.combine_backward(
            grad_y, rows, ctx.shape, ctx.handle, weights
        )
        ctx.end.in_flight = ()
        grad_rows = grad_rows if ctx.needs_input_grad[1] and scales is None else None
        return None, grad_rows, None, grad_weights, None, None, None, None
