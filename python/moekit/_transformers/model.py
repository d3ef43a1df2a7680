"""Switching a model's layers over to moekit, and back."""

from __future__ import annotations

from typing import Any

from transformers.modeling_utils import PreTrainedModel

from moekit._transformers import experts, linear, llama4, overrides, settings, whole_block
from moekit._transformers.cached import cache_of
from moekit._transformers.invariance import Block
from moekit._transformers.layers import Layer, is_llama4, layers_of
from moekit._transformers.packed import is_packed
from moekit._transformers.routers import fused
from moekit._transformers.settings import NAME


def is_patched(layer: Layer) -> bool:
    first = layer.experts[0]
    return bool(overrides.override_of(first) if is_llama4(first) else settings.settings_of(first))


def patch_layers(layers: list[Layer], batch_invariant: bool, quantize_tokens: bool = False) -> None:
    for layer in layers:
        for module in layer.experts:
            experts.check_weights(module)
    for layer in layers:
        for router in layer.routers:
            fused.patch(router)
        for block in layer.blocks:
            overrides.remove(block)
            linear.set_options(block, batch_invariant=batch_invariant)
            if batch_invariant:
                overrides.install(block, Block(block, batch_invariant))
        if is_llama4(layer.experts[0]):
            llama4.patch(layer, batch_invariant, quantize_tokens)
        else:
            for module in layer.experts:
                settings.switch_on(module, batch_invariant, quantize_tokens)
            if not batch_invariant:
                whole_block.patch(layer)


def patch(model: Any, batch_invariant: bool, quantize_tokens: bool) -> None:
    layers = layers_of(model)
    if not layers:
        raise ValueError(
            f"model: {type(model).__name__} has no experts that use transformers' experts interface"
        )
    patch_layers(layers, batch_invariant, quantize_tokens)
    linear.set_options(model, quantize_tokens=quantize_tokens)


def unpatch(model: Any) -> None:
    if any(is_packed(layer.experts[0]) for layer in layers_of(model)):
        raise ValueError("model: its experts are packed, which transformers cannot run")
    if cache_of(model):
        raise ValueError("model: its experts are cached, which transformers cannot run")
    switch_off(model)


def switch_off(model: Any) -> None:
    layers = layers_of(model)
    for part in model.modules():  # a model that asked for moekit by name gets its default
        if isinstance(part, PreTrainedModel) and part.config._experts_implementation == NAME:
            default = part.get_correct_experts_implementation(None)  # type: ignore[arg-type]
            part.config._experts_implementation_internal = default
    for layer in layers:
        for module in layer.experts:
            if not is_llama4(module):
                settings.switch_off(module)
    for module in model.modules():
        overrides.remove(module)
