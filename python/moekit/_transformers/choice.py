"""Whether moekit's own matrix products beat PyTorch's for a call."""

from __future__ import annotations

import torch
from torch import Tensor

from moekit._core import native
from moekit._torch.shortcuts import HAS_MATRIX_UNITS

# Rows an expert, up to which a CPU's time is that of reading the weights.
_FEW_ROWS = 2


def own_products_win(x: Tensor, ids: Tensor, down: Tensor) -> bool:
    if x.is_cuda:
        return True
    if not x.is_cpu or native.CPU_VARIANT == "portable":
        return False
    is_fp8 = down.element_size() == 1
    vendor_is_fast = x.dtype == torch.float32 or HAS_MATRIX_UNITS or native.CPU_VARIANT == "neon"
    few = _FEW_ROWS * down.shape[0] * (8 if is_fp8 else 1)
    return not (vendor_is_fast or is_fp8) or ids.numel() <= few
