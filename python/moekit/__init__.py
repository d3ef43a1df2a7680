"""Fast Mixture-of-Experts layers, on CPUs and NVIDIA GPUs.

Arrays in are NumPy's, PyTorch's, JAX's or CuPy's, and arrays out are of the same kind. A wrong
argument raises ValueError, or TypeError for a wrong type, before anything is written.
"""

import importlib
import sys

from moekit import _native
from moekit._checkpoints.api import load
from moekit._ep.end import Handle
from moekit._ep.group import ExpertParallel, Pending
from moekit._ep.placement import place_experts
from moekit._ops.activation import activate, activate_backward
from moekit._ops.balance import (
    balance_bias,
    balance_loss,
    count,
    drop,
    random_routing,
    share_capacity,
    z_loss,
)
from moekit._ops.cache import ExpertCache
from moekit._ops.ffn import expert_ffn, experts, grouped_mm
from moekit._ops.fp8 import dequantize, quantize
from moekit._ops.layer import layer
from moekit._ops.routing import Plan, plan, route, route_backward
from moekit._ops.rows import combine, combine_backward, permute, route_permute
from moekit._ops.weights import QuantizedWeights, quantize_weights
from moekit._transformers.api import describe, merge_packed, patch, record, replay, unpatch
from moekit._transformers.registration import register_once_imported as _register_once_imported

if hasattr(getattr(sys.modules.get("torch"), "Tensor", None), "__dlpack_c_exchange_api__"):
    import moekit._torch  # noqa: F401 (an exported program needs torch.ops.moekit to load)
_register_once_imported()

__version__ = _native.VERSION
__all__ = [
    "ExpertCache",
    "ExpertParallel",
    "Handle",
    "Pending",
    "Plan",
    "QuantizedWeights",
    "activate",
    "activate_backward",
    "balance_bias",
    "balance_loss",
    "combine",
    "combine_backward",
    "count",
    "dequantize",
    "describe",
    "drop",
    "expert_ffn",
    "experts",
    "grouped_mm",
    "layer",
    "load",
    "merge_packed",
    "patch",
    "permute",
    "place_experts",
    "plan",
    "quantize",
    "quantize_weights",
    "random_routing",
    "record",
    "replay",
    "route",
    "route_backward",
    "route_permute",
    "share_capacity",
    "unpatch",
    "z_loss",
]


def __getattr__(name: str) -> object:
    if name != "nn":  # which needs PyTorch
        raise AttributeError(f"module 'moekit' has no attribute {name!r}")
    return importlib.import_module("moekit.nn")
