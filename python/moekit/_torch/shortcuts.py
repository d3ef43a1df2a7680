"""Every private name of PyTorch that moekit uses. Without one, calls are slower but the same,
except that routes cannot be replayed under activation checkpointing, which then says so,
and that `moekit.nn.MoE` needs those in its own section.

The figures are for one token's `route_permute` on a 2-core machine, where it takes 22 us.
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

_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
_GLOBAL_HOOKS = [(name, _find(f"nn.modules.module._global{name}")) for name in _HOOKS]


def hooks_of(module: torch.nn.Module) -> list[Any]:
    """Those that a call would run, or [None] if it cannot be told. Such a module is called."""
    own, found = module.__dict__, []
    for name, shared in _GLOBAL_HOOKS:
        hooks = own.get(name)
        if hooks is None or shared is None:
            return [None]
        if hooks or shared:
            found += [*hooks.values(), *shared.values()]
    return found


# What Inductor's generated code allocates with. With `torch.empty`: 75 us.
EMPTY_ON_CPU = _find("_C._dynamo.guards._empty_strided_cpu")
EMPTY_ON_CURRENT_GPU = _find("_C._dynamo.guards._empty_strided_cuda")
CURRENT_GPU = _find("_C._cuda_getDevice") or torch.cuda.current_device

# The public function adds 0.4 to 0.8 us to a call with `out=`.
MARK_WRITTEN = _find("_C._increment_version") or torch.autograd.graph.increment_version

# Autograd numbers its nodes, which tells to which forward pass a recomputation belongs.
NEXT_NODE_NUMBER = _find("autograd._get_sequence_nr") or _find("_C._autograd._get_sequence_nr")
_RUNNING_NODE = _find("_C._current_autograd_node")
RUNNING_BACKWARD_PASS = _find("_C._current_graph_task_id")
AFTER_BACKWARD_PASS = _find("autograd.Variable._execution_engine.queue_callback")
KEEPS_GRAPH = _find("_C._autograd._get_current_graph_task_keep_graph") or _always
NUMBERS_NODES = all((NEXT_NODE_NUMBER, _RUNNING_NODE, RUNNING_BACKWARD_PASS, AFTER_BACKWARD_PASS))


def running_node_number() -> int:
    node = _RUNNING_NODE()
    return -1 if node is None else int(node._sequence_nr())


# For `moekit.nn.MoE`, with those about backward passes above.
WITHOUT_TRANSFORMS = _find("_C._DisableFuncTorch")


def is_in_function() -> bool:
    """An autograd function's `forward` turns off forward mode too, which `no_grad` does not."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def ends_recomputation(error: BaseException) -> bool:
    """Checkpointing raises this once it has all the tensors that it needs."""
    return type(error) is _find("utils.checkpoint._StopRecomputationError")


def with_side_effects(function: Callable[..., None], *arguments: Any) -> None:
    """A compiled checkpoint would not repeat them, so it allows them only on request."""
    if torch.compiler.is_dynamo_compiling():
        torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(
            function, *arguments
        )
    else:
        function(*arguments)


def handlers_of(dtensor: Any) -> Any:
    """By operator, the functions that DTensor runs in place of its sharding rules."""
    return dtensor._op_dispatcher._custom_op_handlers


def _c_function(name: str) -> Any:
    """One of PyTorch's stable C functions, or None."""
    try:
        return getattr(ctypes.CDLL(_find("_C.__file__")), name)
    except (AttributeError, OSError):
        return None


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


# PyTorch's own threads. Where its OpenMP is not ours, a second pool would spin beside them.
PARALLEL_FOR = _address(_c_function("torch_parallel_for"))


def keep_in_order(operator: str, library: Any) -> None:
    """The one name without a stand-in. A compiler that dropped or reordered a collective on one
    rank would send rows to another layer's experts."""
    ordered = _find("_library.effects.EffectType.ORDERED")
    _find("library._register_effectful_op")(operator, ordered, lib=library)
