"""The token path of Mixture-of-Experts layers, on CPUs and NVIDIA GPUs.

Arrays in are NumPy's, PyTorch's, JAX's or CuPy's, and arrays out are of the same kind. A wrong
argument raises ValueError, or TypeError for a wrong type, before anything is written.
"""

from moekit import _native
from moekit._activation import activate, activate_backward
from moekit._balance import (
    balance_bias,
    balance_loss,
    count,
    drop,
    random_routing,
    share_capacity,
    z_loss,
)
from moekit._ep.end import Handle
from moekit._ep.group import ExpertParallel, Pending
from moekit._ffn import expert_ffn
from moekit._fp8 import dequantize, quantize
from moekit._patch import patch, record, replay, unpatch
from moekit._routing import Plan, plan, route, route_backward
from moekit._rows import combine, combine_backward, permute, route_permute

__version__ = _native.VERSION
__all__ = [
    "ExpertParallel",
    "Handle",
    "Pending",
    "Plan",
    "activate",
    "activate_backward",
    "balance_bias",
    "balance_loss",
    "combine",
    "combine_backward",
    "count",
    "dequantize",
    "drop",
    "expert_ffn",
    "patch",
    "permute",
    "plan",
    "quantize",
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
