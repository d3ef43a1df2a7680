"""Whether moekit's own matrix products beat PyTorch's for a call."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from moekit._core import native
from moekit._torch.autocast import is_few
from moekit._torch.gate import autocast_dtype

_MANY_WEIGHTS = 1 << 20
_ROWS_WORTH_TWO_CASTS = 96  # an expert, with AVX-512 BF16

# Asked once, since torch.compile cannot trace into the extension.
_LEADING_ROWS = {
    (size, quantized): native.cpu_leading_rows(8 * size, quantized)
    for size in (2, 4)
    for quantized in (False, True)
}


def own_products_win(x: Tensor, slots: int, down: Tensor) -> bool:
    """`down` is the experts' second matrices, or their codes."""
    if not x.is_cpu:
        return x.is_cuda
    rows = _LEADING_ROWS.get((x.element_size(), down.element_size() == 1), 0)
    # A comparison with a traced size would add a guard, so it is made only where it matters.
    return rows > 0 and (rows == 2**31 - 1 or slots <= rows * down.shape[0])


def cast_is_costly(x: Tensor, slots: int, down: Any) -> bool:
    """Whether autocast would have a CPU write out a large stack anew."""
    if not (x.is_cpu and isinstance(down, Tensor) and autocast_dtype(x)) or is_compiling():
        return False
    is_cast = down.element_size() > 1 and down.dtype != x.dtype
    return is_cast and down.numel() >= _MANY_WEIGHTS and not is_few(slots, down)


def cast_pays(dtype: torch.dtype, slots: int, down: Tensor) -> bool:
    """Whether this CPU makes up for casting the experts one by one, and their gradients back."""
    if dtype != torch.bfloat16 or native.CPU_VARIANT not in ("avx512bf16", "amx"):
        return False
    is_trained = down.requires_grad and torch.is_grad_enabled()
    return not is_trained or slots > _ROWS_WORTH_TWO_CASTS * len(down)
