"""PyTorch as the extension sees it."""

from __future__ import annotations

import torch
from torch import Tensor

from moekit._core.host import Allocators, Gate, Host
from moekit._core.kinds import kind_of_namespace
from moekit._core.table import ELEMENTS
from moekit._torch import shortcuts

if not hasattr(Tensor, "__dlpack_c_exchange_api__"):
    raise ImportError(f"moekit needs PyTorch 2.10 or later, found {torch.__version__}")

KIND = kind_of_namespace(torch)

_QUICK = Allocators(
    shortcuts.EMPTY_ON_CPU,
    shortcuts.EMPTY_ON_CURRENT_GPU,
    shortcuts.CURRENT_GPU,
    tuple(KIND.dtype(name) if name else None for name in ELEMENTS),
)
_GATE = Gate(
    Tensor,
    torch.nn.Parameter,
    shortcuts.PROBES,
    shortcuts.FORWARD_AD,
    shortcuts.FORWARD_LEVEL,
    torch.is_grad_enabled,
    torch.is_autocast_enabled,
    shortcuts.MARK_WRITTEN,
)

ADMITTED = Host(
    shortcuts.PARALLEL_FOR,
    None,
    False,
    KIND.allocate,
    True,
    None if None in _QUICK else _QUICK,
)
"""For tensors that have been through `gate.admit` or the dispatcher."""
EAGER = ADMITTED._replace(gate=_GATE)
"""For tensors straight from the caller."""
AUTOCAST_DONE = ADMITTED._replace(gate=_GATE._replace(is_autocast_enabled=None))
