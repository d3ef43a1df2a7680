"""What a block's passes leave behind, where PyTorch may repeat one or hide it from autograd."""

from __future__ import annotations

from typing import NoReturn, TypeAlias

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from moekit._torch import gate, passes, shortcuts

Loss: TypeAlias = Tensor | float


def _refuse_gradient(grad: Tensor | None = None) -> NoReturn:
    raise RuntimeError(
        "aux_loss: has no gradient under reentrant checkpointing; pass use_reentrant=False, or "
        "return aux_loss from the checkpointed function"
    )


def _refuse_outside_capture(grad: Tensor) -> None:
    if not torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "aux_loss: has no gradient outside the CUDA graph that captured its pass; capture the "
            "backward pass too, or return aux_loss from the graphed callable"
        )


def add_counts(total: Tensor, counts: Tensor) -> None:
    """In place, for CUDA graphs. A recomputed pass adds nothing, but by the same operation, since
    selective checkpointing follows those."""
    if is_dynamo_compiling() or not gate.is_transformed(counts):
        total.add_(counts, alpha=0 if passes.IS_RECOMPUTING else 1)
        return
    with shortcuts.WITHOUT_TRANSFORMS():  # vmap has stacked its members' counts in front
        add_counts(total, torch.func.debug_unwrap(counts).reshape(-1, len(total)).sum(0))


class Ledger:
    def __init__(self) -> None:
        self.with_gradient: Loss = 0.0
        self.is_hidden = False  # that one was, and so has no gradient after all
        self.latest: Loss = 0.0
        self.recomputed: tuple[int, Loss] | None = None
        self.is_bias_new = False  # it has changed since that pass
        passes.HOLDERS.add(self)

    def check_bias(self) -> None:
        if passes.IS_RECOMPUTING and self.is_bias_new:
            raise RuntimeError(
                "update_bias: expected a call after the backward pass, as checkpointing would "
                "route the tokens again with the new bias"
            )

    def write(self, loss: Loss) -> None:
        if passes.IS_RECOMPUTING:
            self.recomputed = passes.THREAD, loss
            return
        self.latest = loss
        if isinstance(loss, Tensor) and loss.requires_grad:
            self.latest = loss.detach()
            if loss.is_cuda and not is_dynamo_compiling():  # noqa: SIM102
                if torch.cuda.is_current_stream_capturing():
                    loss.register_hook(_refuse_outside_capture)
        if torch.is_grad_enabled() or passes.IS_IN_FUNCTION:
            self.with_gradient, self.is_hidden = loss, not torch.is_grad_enabled()
            self.is_bias_new = False

    def read(self) -> Loss:
        if passes.IS_RECOMPUTING and self.recomputed is not None:
            return self.recomputed[1]
        if not torch.is_grad_enabled():
            return self.latest
        if not (self.is_hidden and isinstance(self.with_gradient, Tensor)):
            return self.with_gradient
        if is_dynamo_compiling():
            _refuse_gradient()
        value = self.with_gradient.detach().requires_grad_().clone()
        value.register_hook(_refuse_gradient)
        return value
