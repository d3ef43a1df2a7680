"""Clipping and unscaling gradients that are plain tensors and DTensors of several meshes at once,
which PyTorch takes only one kind at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from moekit._torch import shortcuts


def _by_kind(tensors: Iterable[Tensor], part: Callable[[Any], Any] = lambda t: t) -> list[Any]:
    """In the same order on all ranks, as what follows is collective. Plain tensors come first."""
    kinds: dict[Any, list[Tensor]] = {None: []}
    for tensor in tensors:
        t = part(tensor)
        kind = (t.device_mesh, t.placements) if isinstance(t, DTensor) else None
        kinds.setdefault(kind, []).append(tensor)
    return [alike for alike in kinds.values() if alike]


def _sum_of_squares(grads: list[Any]) -> Tensor:
    if not isinstance(grads[0], DTensor):
        return get_total_norm(grads).double().square()
    mesh = grads[0].device_mesh
    summed = [Replicate() if place.is_partial() else place for place in grads[0].placements]
    local = _sum_of_squares([grad.redistribute(mesh, summed).to_local() for grad in grads])
    shares = [place if place.is_replicate() else Partial() for place in summed]
    return DTensor.from_local(local, mesh, shares).full_tensor()


@torch.no_grad()
def clip_grad_norm_(parameters: Tensor | Iterable[Tensor], max_norm: float) -> Tensor:
    """As `torch.nn.utils.clip_grad_norm_`, for sharded experts beside plain tensors or FSDP's.

    Returns the 2-norm of all ranks' gradients together, before clipping, as a plain float32 tensor.
    With sharded parameters the call is collective.
    """
    given = [parameters] if isinstance(parameters, Tensor) else parameters
    kinds = _by_kind((p for p in given if p.grad is not None), lambda p: p.grad)
    sums = [_sum_of_squares([p.grad for p in alike]) for alike in kinds] or [torch.zeros(())]
    norm = torch.stack([each.to(sums[0].device) for each in sums]).sum().sqrt().float()
    for alike in kinds:
        clip_grads_with_norm_(alike, max_norm, norm)
    return norm


@cache
def extend_unscaling() -> None:
    """`GradScaler` hands over all of an optimiser's gradients in one list. Each kind in turn shares
    the flag for overflow among its mesh, so all ranks skip the same steps."""
    operator = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default
    handlers = shortcuts.handlers_of(DTensor)
    stock = handlers[operator]

    def unscale(op: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        for alike in _by_kind(arguments[0]):
            if isinstance(alike[0], DTensor):
                stock(op, (alike, *arguments[1:]), keywords)
            else:
                op(alike, *arguments[1:], **keywords)

    handlers[operator] = unscale
