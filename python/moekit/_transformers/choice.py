"""Whether moekit's own matrix products beat PyTorch's for a call."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from moekit import _native

# Rows an expert, up to which the time is that of reading the weights.
_FEW_ON_A_GPU, _FEW_ON_A_CPU = 32, 2
_CPU_FEATURES: Any = torch.cpu
_HAS_MATRIX_UNITS = (
    _CPU_FEATURES._is_amx_tile_supported() or _CPU_FEATURES._is_avx512_bf16_supported()
)
_HOPPERS: dict[int, bool] = {}


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_hopper(index: int) -> bool:
    if index not in _HOPPERS:
        _HOPPERS[index] = torch.cuda.get_device_capability(index) == (9, 0)
    return _HOPPERS[index]


def own_products_win(x: Tensor, slots: int, down: Tensor, transposed: bool) -> bool:
    experts, height, width = down.shape
    is_fp8 = down.element_size() == 1
    if x.is_cuda:
        if x.dtype == torch.float32 or (height | width) % 16:
            return False
        return _is_hopper(x.get_device()) or (not transposed and slots <= _FEW_ON_A_GPU * experts)
    if not x.is_cpu or _native.CPU_VARIANT == "portable":
        return False
    vendor_is_fast = x.dtype == torch.float32 or _HAS_MATRIX_UNITS or _native.CPU_VARIANT == "neon"
    return not (vendor_is_fast or is_fp8) or slots <= _FEW_ON_A_CPU * experts * (8 if is_fp8 else 1)
