"""Recognising what lies between an expert's two products by what it computes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moekit._ops.activation import activate
from moekit._transformers import probes

_GATED = "swiglu", "geglu", "geglu_tanh"
_UNGATED = "relu2", "relu", "silu", "gelu", "gelu_tanh"
_HUGE = 1e15


def own_gate(experts: Any, x: Tensor) -> Any:
    if not getattr(experts, "has_gate", True):
        return experts.act_fn(x)
    gate = getattr(experts, "_apply_gate", None)
    if gate is None:
        return experts.act_fn(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1]
    if not experts.is_concatenated and getattr(gate, "__name__", "") == "_default_apply_gate":
        return experts.act_fn(x[..., 0::2]) * x[..., 1::2]
    return gate(x)


def _measured_options(gate: Callable[[Tensor], Tensor]) -> dict[str, float]:
    """Solves g * sigmoid(alpha * g) * (min(up, limit) + up_offset) for its constants."""
    g, step = -1.0, 2.0**-6  # neither is clamped by any limit in use
    pairs = torch.tensor([[g, 0], [g, step], [g, _HUGE]], dtype=torch.float64)
    at_zero, at_step, at_most = gate(pairs).flatten()
    slope = (at_step - at_zero) / step
    options = {
        "alpha": (slope / g).logit() / g,
        "up_offset": at_zero / slope,
        "limit": (at_most - at_zero) / slope,
    }
    # Six digits hide the rounding of a gate that works in float32.
    rounded = {name: float(f"{value:.6g}") for name, value in options.items()}
    defaults = {"alpha": 1, "up_offset": 0, "limit": _HUGE}
    return {name: value for name, value in rounded.items() if value != defaults[name]}


def _candidates(gate: Callable[[Tensor], Tensor], gated: bool) -> Iterator[dict[str, Any]]:
    if not gated:
        yield from ({"activation": name} for name in _UNGATED)
        return
    measured = _measured_options(gate)
    for name in _GATED:
        constants = {k: v for k, v in measured.items() if k != "alpha" or name == "swiglu"}
        for interleaved in False, True:
            yield {"activation": name, "interleaved": interleaved, **constants}


def _agree(ours: Tensor, theirs: Tensor, x: Tensor) -> bool:
    """In value and in gradient. GELU's tail is only as exact as the largest input of its row."""
    slack = 1e-6 * x.detach().abs().amax(-1, keepdim=True).clamp(min=1) ** 2
    gradients = [torch.autograd.grad(y.sum(), x, retain_graph=True)[0] for y in (ours, theirs)]
    return all(
        bool(((a - b).abs() <= 1e-5 * b.abs() + slack).all())
        for a, b in ((ours, theirs), gradients)
    )


def activation_of(experts: Any) -> dict[str, Any] | None:
    """The options with which `activate` does what these experts' own gate does, if any."""
    with probes.plain_cpu():
        # With no tensors, a gate that has parameters fails, whatever their values are today.
        gate = partial(own_gate, probes.stand_in(experts, lambda _: None))
        x = (probes.normal(8, 64) * torch.logspace(-1, 2, 8)[:, None].float()).requires_grad_()
        try:
            theirs = gate(x.clone())
            for options in _candidates(gate, getattr(experts, "has_gate", True)):
                if _agree(activate(x, **options), theirs, x):
                    return options
        except Exception:  # whatever the model's code raises
            return None
    return None
