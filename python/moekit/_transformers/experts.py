"""The experts implementation "moekit": `expert_ffn`, or its steps around PyTorch's products."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

import moekit
from moekit import Plan
from moekit._products import grouped_product
from moekit._transformers import decode
from moekit._transformers.choice import own_products_win

NAME = "moekit"

_GATED = {
    "SiLU": "swiglu",
    "SiLUActivation": "swiglu",
    "GELUActivation": "geglu",
    "GELUTanh": "geglu_tanh",
    "NewGELUActivation": "geglu_tanh",
}
_UNGATED = {"ReLUSquaredActivation": "relu2"}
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


def _matrices(experts: Any, name: str) -> Any:
    weight = getattr(experts, name)
    if weight.element_size() != 1:
        return weight
    return weight.detach(), getattr(experts, f"{name}_scale_inv").detach()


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
    agrees = torch.allclose(moekit.activate(x, **options), _own_activation(experts, x), 1e-4, 1e-4)
    return options if agrees else None


def _activate(experts: Any, x: Tensor, plan: Plan) -> Any:
    options = getattr(experts, "_moekit_activation", None)
    if options is not None:
        return moekit.activate(x, **options)
    return _clear_padding(_own_activation(experts, _clear_padding(x, plan)), plan)


def _clear_padding(rows: Tensor, plan: Plan) -> Tensor:
    """Grouped products leave the rows past the last expert unwritten, forward and backward. That
    matters only to code with parameters of its own, whose gradients sum over all rows."""
    return rows.masked_fill((plan.slots < 0).unsqueeze(1), 0) if rows.requires_grad else rows


def _project(
    experts: Any, name: str, rows: Tensor, ends: Tensor, row_experts: Tensor | None
) -> Any:
    weight, device = _matrices(experts, name), rows.device.type
    if isinstance(weight, tuple):
        weight = moekit.dequantize(weight[0], weight[1], rows.dtype, block_rows=128)
    if torch.is_autocast_enabled(device):
        weight = weight.to(torch.get_autocast_dtype(device))
    weight = weight if experts.is_transposed else weight.transpose(1, 2)
    rows = rows if rows.dtype == weight.dtype else rows.to(weight.dtype)
    result = grouped_product(rows, weight, ends)
    if not experts.has_bias:
        return result
    # Padding's -1 picks an added row, which also absorbs padding's gradient.
    bias = torch.nn.functional.pad(getattr(experts, f"{name}_bias"), (0, 0, 0, 1))
    return result.add_(bias[row_experts])


def _as_one_call(experts: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Any:
    """None unless `expert_ffn` can do it, and sooner."""
    options, down = experts.__dict__.get("_moekit_whole"), experts.down_proj
    if options is None or not own_products_win(x, ids.numel(), down, experts.is_transposed):
        return None
    device, is_plain = "cuda" if x.is_cuda else "cpu", x.dtype == down.dtype
    if not is_plain and down.element_size() != 1:
        return None
    if torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) != x.dtype:
        return None
    first = "gate_up_proj" if experts.has_gate else "up_proj"
    if experts.has_bias:
        options = options | {
            "gate_up_bias": getattr(experts, f"{first}_bias"),
            "down_bias": experts.down_proj_bias,
        }
    return moekit.expert_ffn(
        x,
        ids,
        weights,
        _matrices(experts, first),
        down if is_plain else _matrices(experts, "down_proj"),
        **options,
    )


def forward(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
    if (y := decode.experts(experts, hidden_states, top_k_index, top_k_weights)) is not None:
        return y
    if (y := _as_one_call(experts, hidden_states, top_k_index, top_k_weights)) is not None:
        return y
    plan = moekit.plan(top_k_index, experts.num_experts)
    rows = moekit.permute(hidden_states, plan)
    has_norm = getattr(experts, "has_post_expert_norm", False)
    ends, row_experts = plan.ends, plan.row_experts() if experts.has_bias or has_norm else None
    rows = _project(
        experts, "gate_up_proj" if experts.has_gate else "up_proj", rows, ends, row_experts
    )
    rows = _project(experts, "down_proj", _activate(experts, rows, plan), ends, row_experts)
    if has_norm and row_experts is not None:
        rows = experts._apply_post_expert_norm(
            _clear_padding(rows, plan), row_experts.clamp(min=0).long()
        )
    y = moekit.combine(rows, plan, top_k_weights)
    return y if y.dtype == hidden_states.dtype else y.to(hidden_states.dtype)
