"""The experts implementation "moekit": permute, two grouped products, combine."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

import moekit
from moekit import Plan
from moekit._transformers.products import grouped_product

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
    "MiniMaxM3VLExperts._apply_gate": {
        "limit": "swiglu_limit",
        "alpha": "swiglu_alpha",
        "up_offset": 1.0,
    },
}


class Permuted(NamedTuple):
    """What a router that ran `route_permute` leaves on its ids for the experts."""

    tokens: Tensor
    version: int
    plan: Plan
    rows: Tensor


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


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
    weight, device = getattr(experts, name), rows.device.type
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


def _permute(experts: Any, tokens: Tensor, ids: Tensor) -> tuple[Plan, Tensor]:
    ready = None if torch.compiler.is_compiling() else ids.__dict__.pop("_moekit_permuted", None)
    if (
        ready is not None
        and ready.tokens.is_set_to(tokens)
        and (ready.version, 0) == (version_of(tokens), version_of(ids))
        and ready.rows.requires_grad == (tokens.requires_grad and torch.is_grad_enabled())
        and len(ready.plan.counts) == experts.num_experts
    ):
        return ready.plan, ready.rows
    plan = moekit.plan(ids, experts.num_experts)
    return plan, moekit.permute(tokens, plan)


def forward(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
    plan, rows = _permute(experts, hidden_states, top_k_index)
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
