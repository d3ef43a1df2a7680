"""The experts implementation "moekit": `expert_ffn`, or its steps one by one."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from moekit._ops.activation import activate
from moekit._ops.ffn import expert_ffn, grouped_mm
from moekit._ops.fp8 import dequantize
from moekit._ops.routing import Plan
from moekit._ops.routing import plan as make_plan
from moekit._ops.rows import combine, permute
from moekit._torch.gate import autocast_dtype
from moekit._torch.products import grouped_product
from moekit._torch.shortcuts import parameter_of
from moekit._transformers.choice import own_products_win

NAME = "moekit"

_GATED = {
    "SiLU": "swiglu",
    "SiLUActivation": "swiglu",
    "GELUActivation": "geglu",
    "GELUTanh": "geglu_tanh",
    "NewGELUActivation": "geglu_tanh",
}
_UNGATED = {
    "ReLUSquaredActivation": "relu2",
    "ReLU": "relu",
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
}
# Gates of their own that `activate` can do: each option, as an attribute's name or a number.
_CLAMPED: dict[str, dict[str, str | float]] = {
    "GptOssExperts._apply_gate": {"limit": "limit", "alpha": "alpha", "up_offset": 1.0},
    "DeepseekV4Experts._apply_gate": {"limit": "limit"},
    "FP8Experts._apply_gate": {"limit": "swiglu_limit", "alpha": "swiglu_alpha", "up_offset": 1.0},
    "MiniMaxM3VLExperts._apply_gate": {
        "limit": "swiglu_limit",
        "alpha": "swiglu_alpha",
        "up_offset": 1.0,
    },
}


def is_fp8(experts: Any) -> bool:
    return hasattr(experts, "down_proj_scale_inv")


def _matrices(experts: Any, name: str, weight: Tensor) -> Any:
    return (weight, getattr(experts, f"{name}_scale_inv")) if weight.element_size() == 1 else weight


def _has_default_gate(experts: Any) -> bool:
    return bool(experts._apply_gate.__name__ == "_default_apply_gate")


def _own_activation(experts: Any, x: Tensor) -> Any:
    if not experts.has_gate:
        return experts.act_fn(x)
    if not experts.is_concatenated and _has_default_gate(experts):
        return experts.act_fn(x[..., 0::2]) * x[..., 1::2]
    return experts._apply_gate(x)


def fused_activation(experts: Any) -> dict[str, Any] | None:
    """The options with which `activate` does what these experts' own gate does, if any."""
    options: dict[str, Any] = {"interleaved": not experts.is_concatenated}
    if not experts.has_gate or _has_default_gate(experts):
        known = _GATED if experts.has_gate else _UNGATED
        options["activation"] = known.get(type(experts.act_fn).__name__)
    elif is_fp8(experts) and experts.swiglu_alpha is None:
        options |= {"activation": _GATED.get(type(experts.act_fn).__name__), "limit": experts.limit}
    elif clamped := _CLAMPED.get(getattr(experts._apply_gate, "__qualname__", "")):
        options["activation"] = "swiglu"
        options |= {
            key: getattr(experts, value) if isinstance(value, str) else value
            for key, value in clamped.items()
        }
    if not options.get("activation"):
        return None
    # The names only suggest a formula, so it is tried too.
    x = 30 * torch.arange(256, dtype=torch.float32, device="cpu").sin().pow(3).view(4, 64)
    agrees = torch.allclose(activate(x, **options), _own_activation(experts, x), 1e-4, 1e-4)
    return options if agrees else None


def _activate(experts: Any, x: Tensor, plan: Plan) -> Any:
    options = getattr(experts, "_moekit_activation", None)
    if options is not None:
        return activate(x, **options)
    return _clear_padding(_own_activation(experts, _clear_padding(x, plan)), plan)


def _clear_padding(rows: Tensor, plan: Plan) -> Tensor:
    """Grouped products leave the rows past the last expert unwritten, forward and backward. That
    matters only to code with parameters of its own, whose gradients sum over all rows."""
    return rows.masked_fill((plan.slots < 0).unsqueeze(1), 0) if rows.requires_grad else rows


def _for_product(x: Tensor, weight: Tensor) -> Tensor:
    """16-bit tokens take the type of float weights, unless autocast chooses one for both."""
    dtype = x.dtype
    if dtype == weight.dtype or dtype == torch.float32 or weight.element_size() == 1:
        return x
    return x if autocast_dtype(x) else x.to(weight.dtype)


def _project(experts: Any, name: str, rows: Tensor, plan: Plan) -> Any:
    weight = getattr(experts, name)
    return grouped_mm(
        _for_product(rows, weight),
        _matrices(experts, name, weight),
        plan.offsets,
        bias=getattr(experts, f"{name}_bias") if experts.has_bias else None,
        transposed=experts.is_transposed,
    )


def _project_by_torch(experts: Any, name: str, rows: Tensor, plan: Plan) -> Any:
    weight = _matrices(experts, name, getattr(experts, name))
    if isinstance(weight, tuple):
        weight = dequantize(weight[0], weight[1], rows.dtype, block_rows=128)
    if dtype := autocast_dtype(rows):
        weight = weight.to(dtype)
    weight = weight if experts.is_transposed else weight.transpose(1, 2)
    rows = rows if rows.dtype == weight.dtype else rows.to(weight.dtype)
    result = grouped_product(rows, weight, plan.ends)
    if not experts.has_bias:
        return result
    # Padding's -1 picks an added row, which also absorbs padding's gradient.
    bias = torch.nn.functional.pad(getattr(experts, f"{name}_bias"), (0, 0, 0, 1))
    return result.add_(bias[plan.row_experts()])


def _in_steps(experts: Any, x: Tensor, ids: Tensor, weights: Tensor, own_products: bool) -> Any:
    project = _project if own_products else _project_by_torch
    plan = make_plan(ids, experts.num_experts)
    rows = project(
        experts, "gate_up_proj" if experts.has_gate else "up_proj", permute(x, plan), plan
    )
    rows = project(experts, "down_proj", _activate(experts, rows, plan), plan)
    if getattr(experts, "has_post_expert_norm", False):
        rows = experts._apply_post_expert_norm(
            _clear_padding(rows, plan), plan.row_experts().clamp(min=0).long()
        )
    return combine(rows, plan, weights)


def forward(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
    options, down = experts.__dict__.get("_moekit_whole"), parameter_of(experts, "down_proj")
    own_products = own_products_win(hidden_states, top_k_index, down)
    if options is None or not own_products:
        y = _in_steps(experts, hidden_states, top_k_index, top_k_weights, own_products)
    else:
        first = "gate_up_proj" if experts.has_gate else "up_proj"
        x, gate_up = hidden_states, parameter_of(experts, first)
        if x.dtype != down.dtype:
            x = _for_product(x, down)
            gate_up, down = (
                _matrices(experts, first, gate_up),
                _matrices(experts, "down_proj", down),
            )
        if experts.has_bias:
            options = options | {
                "gate_up_bias": getattr(experts, f"{first}_bias"),
                "down_bias": experts.down_proj_bias,
            }
        y = expert_ffn(x, top_k_index, top_k_weights, gate_up, down, **options)
    return y if y.dtype == hidden_states.dtype else y.to(hidden_states.dtype)
