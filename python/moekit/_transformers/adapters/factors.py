"""Reading the factors out of PEFT's `ParamWrapper`, of which one surrounds the experts for each of
their matrices that is adapted. PEFT itself is not imported."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from moekit._ops.weights import Lora
from moekit._transformers import overrides
from moekit._transformers.cached import cached_of
from moekit._transformers.layers import asks_its_config, is_llama4, uses_interface
from moekit._transformers.packed import Packed
from moekit._transformers.settings import NAME

OPTIONS = {"gate_up_proj": "gate_up_lora", "up_proj": "gate_up_lora", "down_proj": "down_lora"}
"""For each matrix of the experts, the option of `expert_ffn` that adapts it."""


OFFLOADED = (
    "PEFT cannot adapt a layer that accelerate has offloaded. Keep the adapted layers in memory, "
    "as `moekit.load` does with `expert_memory`, or merge the adapter first"
)


def lends(module: Any) -> bool:
    """Whether it is a wrapper that hands its factors to the experts, if they take them."""
    return hasattr(type(module).forward, "lends_factors") and "forward" not in vars(module)


def is_over_packed(wrapper: Any) -> bool:
    experts = wrapper.get_base_layer()
    return isinstance(experts._modules.get(wrapper.parameter_name), Packed)


def move_to_tokens(wrapper: Any) -> None:
    """PEFT puts factors beside their matrices, which for cached experts are in host memory."""
    if cached := cached_of(wrapper.get_base_layer()):
        for factor in *wrapper.lora_A.values(), *wrapper.lora_B.values():
            if not factor.weight.is_meta:
                factor.to(cached.cache.device)


def take_factors(experts: Any) -> bool:
    """Whether a call of this module reaches moekit with its keywords."""
    if "forward" in vars(experts) and "_old_forward" not in vars(experts):  # which is accelerate's
        return False
    if uses_interface(experts):
        return experts.config._experts_implementation == NAME and asks_its_config(experts)
    return overrides.override_of(experts) is not None and is_llama4(experts)


def factors_of(wrapper: Any, name: str) -> Lora:
    """Views of one adapter's parameters. PEFT's A goes expert by expert, and its B rank by rank.
    This runs for each decoded token, so it goes round `Module.__getattr__`, which is slow."""
    count, parts, experts = wrapper.num_experts, wrapper._modules, wrapper
    of_a, of_b = parts["lora_A"]._modules[name].weight, parts["lora_B"]._modules[name].weight
    a: Tensor = of_a.view(count, -1, of_a.shape[1])
    b: Tensor = of_b.view(of_b.shape[0], -1, count).permute(2, 0, 1)
    while "base_layer" in experts._modules:
        experts = experts._modules["base_layer"]
    # B A has the stored shape if PEFT swapped its sides. It takes Llama 4's for not transposed.
    is_transposed = getattr(experts, "is_transposed", True)
    if getattr(wrapper, "_did_swap_in_out_features", False) == is_transposed:
        a, b = b.mT, a.mT
    return a, b, wrapper.scaling[name]


def active_factors(wrapper: Any) -> dict[str, Lora]:
    """As an option of `expert_ffn`. Several adapters are one of their ranks together."""
    own = wrapper._modules["lora_A"]._modules
    parts = [factors_of(wrapper, name) for name in wrapper.active_adapters if name in own]
    if not parts:
        return {}
    if len(parts) > 1:
        joined = torch.cat([a.float() * scale for a, _, scale in parts], 1)
        parts = [(joined, torch.cat([b.mT for _, b, _ in parts], 1).mT, 1.0)]
    return {OPTIONS[wrapper.parameter_name]: parts[0]}
