"""Every private name of PyTorch that moekit uses. Without one, calls are slower but the same.

The figures are for one token's `route_permute` on a 2-core machine, where it takes 24 us.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

import torch


def _find(path: str) -> Any:
    """None if this version lacks it."""
    found: Any = torch
    for name in path.split("."):
        found = getattr(found, name, None)
    return found


def _always() -> bool:
    return True


# A function mode, such as `torch.set_default_device`'s, would run for each question that the gate
# asks of a tensor: 70 us, against 37 with these. Only the mode of a trace needs to see the call.
WITHOUT_FUNCTION_MODES = _find("_C.DisableTorchFunction")
_HAS_FUNCTION_MODES = _find("_C._is_torch_function_mode_enabled") or bool
_CURRENT_TRACE = _find("_ops._len_torch_dispatch_stack_pre_dispatch") or _always


def may_skip_function_modes() -> bool:
    return bool(WITHOUT_FUNCTION_MODES and _HAS_FUNCTION_MODES() and not _CURRENT_TRACE())


# Each says whether something wants to see the calls: a dispatch mode, torch.func or torch.jit.
# Without them every call goes through the dispatcher: 115 us.
PROBES: tuple[Callable[[], object], ...] = (
    _find("_C._len_torch_dispatch_stack") or _always,
    _find("_C._are_functorch_transforms_active") or _always,
    _find("_C._is_tracing") or _always,
    _HAS_FUNCTION_MODES,
)
# Likewise, for whether any tensor can have a tangent.
FORWARD_AD, FORWARD_LEVEL = vars(torch.autograd.forward_ad), "_current_level"

# The dispatch key at which torch.func first sees an operator. moekit's own functions do without it.
TRANSFORMS_KEY = "FuncTorchDynamicLayerFrontMode"

# What Inductor's generated code allocates with. With `torch.empty`: 75 us.
EMPTY_ON_CPU = _find("_C._dynamo.guards._empty_strided_cpu")
EMPTY_ON_CURRENT_GPU = _find("_C._dynamo.guards._empty_strided_cuda")
CURRENT_GPU = _find("_C._cuda_getDevice") or torch.cuda.current_device

# The public function adds 0.4 to 0.8 us to the 16 of a call with `out=`.
MARK_WRITTEN = _find("_C._increment_version") or torch.autograd.graph.increment_version


def _torch_parallel_for() -> int:
    try:
        function = ctypes.CDLL(_find("_C.__file__")).torch_parallel_for
    except (AttributeError, OSError):
        return 0
    return ctypes.cast(function, ctypes.c_void_p).value or 0


# PyTorch's own threads. Where its OpenMP is not ours, a second pool would spin beside them.
PARALLEL_FOR = _torch_parallel_for()

# With AMX or AVX-512 BF16, PyTorch's 16-bit products overtake ours from a few rows an expert.
HAS_MATRIX_UNITS = any(
    (_find(f"cpu.{name}") or bool)()
    for name in ("_is_amx_tile_supported", "_is_avx512_bf16_supported")
)
