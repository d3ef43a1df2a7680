"""The backward pass of `expert_ffn`, from the separate operations and PyTorch's grouped product.

Only the tokens and the activation's input are kept. The experts' results are not needed: a weight's
gradient is <grad_y down, activated>, which the activation's backward sums anyway.
"""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import moekit
from moekit._places import rows_to_slots, slots_to_rows
from moekit._products import grouped_outer, grouped_product

_KEPT = ("x", "ids", "weights", "gate_up", "down", "gate_up_scales", "down_scales", "down_bias")


def keep(arguments: dict[str, Any], outputs: Sequence[Tensor]) -> dict[str, Any]:
    return {name: arguments[name] for name in _KEPT} | {
        "preactivation": outputs[1] if len(outputs) > 1 else None
    }


def _matrices(s: SimpleNamespace, values: Tensor, scales: Tensor | None) -> Tensor:
    """[E, outputs, inputs]."""
    plain: Tensor = (
        values if scales is None else moekit.dequantize(values, scales, s.x.dtype, block_rows=128)
    )
    return plain.mT if s.transposed else plain


def _sums(rows: Tensor, factors: Tensor, ends: Tensor) -> Tensor:
    """Each expert's rows times their factors, summed. Unlike atomics, a product repeats."""
    return grouped_outer(factors.to(rows.dtype)[:, None], rows, ends)[:, 0]


def backward(s: SimpleNamespace, grads: Sequence[Tensor | None]) -> dict[str, Tensor]:
    grad_y, needs = grads[0], s.needs
    if grad_y is None:
        return {}
    if s.preactivation is None:
        raise RuntimeError("keeps_preactivation: expected True, as a gradient is needed")
    options = {
        name: getattr(s, name)
        for name in ("activation", "interleaved", "limit", "alpha", "up_offset")
    }
    plan = moekit.plan(s.ids, s.down.shape[0])
    ends, places, found = plan.ends, (plan.rows, plan.slots), {"shared": grad_y}

    def outer(of_outputs: Tensor, of_inputs: Tensor) -> Tensor:
        return grouped_outer(
            *((of_inputs, of_outputs) if s.transposed else (of_outputs, of_inputs)), ends
        )

    weights = None if s.weights is None else slots_to_rows(s.weights, *places)
    grad_rows = moekit.permute(grad_y, plan)
    grad_activated = grouped_product(grad_rows, _matrices(s, s.down, s.down_scales), ends)
    grad_pre, grad_weights = moekit.activate_backward(
        grad_activated, s.preactivation, weights=weights, **options
    )
    del grad_activated
    if "down" in needs:
        found["down"] = outer(
            grad_rows, moekit.activate(s.preactivation, weights=weights, **options)
        )
    if "down_bias" in needs:
        found["down_bias"] = _sums(
            grad_rows, torch.ones_like(plan.slots) if weights is None else weights, ends
        )
    if "weights" in needs and grad_weights is not None:
        if s.down_bias is not None:
            bias = s.down_bias.to(grad_rows.dtype)[:, :, None]
            grad_weights = grad_weights + grouped_product(grad_rows, bias, ends)[:, 0]
        found["weights"] = rows_to_slots(grad_weights, *places)
    del grad_rows
    if "gate_up" in needs:
        found["gate_up"] = outer(grad_pre, moekit.permute(s.x, plan))
    if "gate_up_bias" in needs:
        found["gate_up_bias"] = _sums(grad_pre, torch.ones_like(plan.slots), ends)
    if "x" in needs:
        found["x"] = moekit.combine(
            grouped_product(grad_pre, _matrices(s, s.gate_up, s.gate_up_scales), ends), plan
        )
    return found
