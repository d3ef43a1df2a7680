"""What moekit runs in each layer of a model, and why not more."""

from __future__ import annotations

from typing import Any

import torch

from moekit._transformers import cached, llama4, overrides
from moekit._transformers.choice import own_products_win
from moekit._transformers.layers import Layer, is_llama4, layers_of
from moekit._transformers.model import is_patched
from moekit._transformers.packed import is_packed
from moekit._transformers.settings import NAME, Settings, settings_of

_MANY_ROWS = 1 << 20


def _router(layer: Layer) -> str:
    if not layer.routers:
        return "stock: no module named gate or router lies beside the experts"
    router = layer.routers[-1]
    override = overrides.override_of(router)
    if isinstance(router, torch.nn.Linear) and type(router).forward is torch.nn.Linear.forward:
        return "stock: the block itself chooses the experts"
    if override is None:
        return "stock: it was not part of what was patched"
    if not overrides.is_reached(router):
        return "stock: its forward method has been replaced"
    finding = override.finding(router)
    if (rule := finding.result) is None:
        return f"stock: {finding.why_not}"
    facts = [rule.options["score"], "given ids" if rule.top_k is None else f"top {rule.top_k}"]
    facts += ["selection bias"] * rule.has_bias
    if (groups := rule.options.get("groups", 1)) > 1:
        facts.append(f"{rule.options['top_groups']} of {groups} groups")
    return f"route ({', '.join(facts)})"


def _leaves_large_batches(experts: Any) -> bool:
    down = getattr(experts, "down_proj", None)
    if not isinstance(down, torch.Tensor) or down.is_meta or down.ndim != 3:  # it is put away
        return False
    dtype = down.dtype if down.element_size() > 1 else torch.bfloat16
    x = torch.empty(0, dtype=dtype, device=down.device)
    return not own_products_win(x, _MANY_ROWS, down)


def _steps(experts: Any, settings: Settings) -> str:
    form = settings.form(experts)
    gate = form.activation
    if gate is None:
        steps = f"grouped_mm around their own gate, as {form.why_not}"
    elif form.has_norm:
        steps = f"grouped_mm and activate ({gate['activation']}), as a norm follows each expert"
    else:
        is_clamped = gate["activation"] != "situ" and gate.keys() & {"limit", "up_limit"}
        steps = f"expert_ffn ({gate['activation']}{', clamped' if is_clamped else ''})"
    if is_packed(experts):
        steps = f"{steps} on {experts.down_proj.format} weights"
    if is_cached := cached.cached_of(experts):
        steps = f"{steps}, cached"
    if form.batch_invariant:
        return f"{steps}, batch-invariant"
    if not (form.needs_own_products or is_cached) and _leaves_large_batches(experts):
        return f"{steps}; PyTorch's products for large batches, where they are faster here"
    return steps


def _experts(layer: Layer) -> str:
    experts = layer.experts[-1]
    if is_llama4(experts):
        reason, settings = llama4.why_not(layer), overrides.override_of(experts).settings
        return f"stock: {reason}" if reason else _steps(experts, settings)
    if (chosen := experts.config._experts_implementation) != NAME:
        return f"stock: the model is set to {chosen!r}"
    return _steps(experts, settings_of(experts))  # type: ignore[arg-type]


def describe(model: Any) -> str:
    rows = [
        (layer.name.rpartition(".")[0] or type(model).__name__, _router(layer), _experts(layer))
        if is_patched(layer)
        else (layer.name.rpartition(".")[0] or type(model).__name__, "not patched", "not patched")
        for layer in layers_of(model)
    ]
    if not rows:
        return f"{type(model).__name__} has no experts that use transformers' experts interface"
    rows.insert(0, ("layer", "router", "experts"))
    first, second = (max(len(row[column]) for row in rows) for column in (0, 1))
    lines = [f"{name:{first}}  {router:{second}}  {experts}" for name, router, experts in rows]
    if cache := cached.cache_of(model):
        lines.append(f"{cached.summary(model, cache)}: {cached.hits(cache)}")
    return "\n".join(lines)
