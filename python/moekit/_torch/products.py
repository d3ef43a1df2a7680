"""PyTorch's grouped product, for the sizes and dtypes that it refuses too."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm, pad

# Weights that are mapped from a checkpoint's file may start at any multiple of 8 bytes.
_NEEDS_ALIGNMENT = torch.__version__ < "2.11"


@torch.library.custom_op("moekit_products::grouped_mm", mutates_args=())
def _opaque(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """PyTorch runs this product in any float type, but compiles it only in bfloat16."""
    if not (_NEEDS_ALIGNMENT and b.dim() == 3 and b.data_ptr() % 16):
        return grouped_mm(a, b, offs=ends).contiguous()
    result = a.new_empty(len(a), b.shape[-1])
    for matrix, (first, end) in zip(b, pairwise([0, *ends.tolist()]), strict=True):
        torch.mm(a[first:end], matrix, out=result[first:end])
    return result


@_opaque.register_fake
def _(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    return a.new_empty((*(ends.shape if b.dim() == 2 else ()), a.shape[0], b.shape[-1]))


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
    rows, weight, ends = ctx.saved_tensors
    grad = grad.contiguous()
    # In the weight's own layout. Autograd would copy it otherwise, which a DTensor may refuse.
    is_turned = weight.stride(-1) != 1
    of_weight = _opaque(grad.T, rows, ends).mT if is_turned else _opaque(rows.T, grad, ends)
    return _opaque(grad, weight.mT, ends), of_weight, None


_opaque.register_autograd(
    _backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)


def _multiply(a: Tensor, b: Tensor, ends: Tensor) -> Any:
    is_traced = torch.compiler.is_compiling() or type(a) is not Tensor
    if _NEEDS_ALIGNMENT or (is_traced and a.dtype != torch.bfloat16):
        return _opaque(a, b, ends)
    return grouped_mm(a, b, offs=ends)


def grouped_product(rows: Tensor, weight: Tensor, ends: Tensor) -> Any:
    """Each expert's `rows` times its `weight` [E, in, out]. Later rows are left unwritten."""
    _, inputs, outputs = weight.shape
    step = 16 // weight.element_size()
    if inputs % step or outputs % step:  # it needs whole 16-byte rows
        weight = pad(weight, (0, -outputs % step, 0, -inputs % step))
        return grouped_product(pad(rows, (0, -inputs % step)), weight, ends)[:, :outputs]
    if not (weight.is_contiguous() or weight.mT.is_contiguous()):
        weight = weight.contiguous()
    return _multiply(rows, weight, ends)
