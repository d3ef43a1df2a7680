"""Finding a model's experts and routers, and switching them over and back."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from moekit._transformers import experts, router
from moekit._transformers.families import family_of

ALL_EXPERTS_FUNCTIONS.register(experts.NAME, experts.forward)
ALL_FP8_EXPERTS_FUNCTIONS.register(experts.NAME, experts.forward)

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def _modules(model: Any) -> list[Any]:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model: expected a torch.nn.Module, got {type(model).__name__}")
    return list(model.modules())


def is_experts(module: Any) -> bool:
    return all(hasattr(module, flag) for flag in ("has_gate", "is_transposed", "config"))


def _forward_slot(module: Any) -> str:
    """Where a module's real forward lives: accelerate's hooks move it aside."""
    return "_old_forward" if hasattr(module, "_hf_hook") else "forward"


def routers(model: Any) -> Iterator[tuple[str, Any, Any]]:
    """The patched routers, each with its name and its block."""
    _modules(model)
    for prefix, block in model.named_modules():
        for name, child in block.named_children():
            if hasattr(child, "_moekit_routing"):
                yield f"{prefix}.{name}".lstrip("."), block, child


def _patch_router(block: Any, its_experts: Any) -> None:
    for child in block.children():
        family = None if hasattr(child, "_moekit_routing") else family_of(child)
        if family is None:
            continue
        slot = _forward_slot(child)
        child._moekit_routing = router.Routing(family, its_experts.config, child.__dict__.get(slot))
        setattr(child, slot, partial(router.forward, child))


def _check_weights(module: Any) -> None:
    dtype = module.down_proj.dtype
    if dtype == torch.float8_e4m3fn and experts.is_fp8(module):
        if tuple(module.block_size or ()) != (128, 128):
            raise TypeError(f"model: expected FP8 in blocks of 128 x 128, got {module.block_size}")
    elif dtype not in _FLOATS:
        raise TypeError(
            f"model: expected float32, float16, bfloat16 or block-scaled FP8 experts, got {dtype}"
        )


def patch(model: Any) -> None:
    modules = _modules(model)
    found = [module for module in modules if is_experts(module)]
    if not found:
        raise ValueError(
            f"model: {type(model).__name__} has no experts that use transformers' experts interface"
        )
    for module in found:
        _check_weights(module)
    # Experts share configs, so all are read before any is changed.
    before = [module.config._experts_implementation for module in found]
    for module, implementation in zip(found, before, strict=True):
        if implementation != experts.NAME:
            module._moekit_replaced = implementation
        module._moekit_activation = activation = experts.fused_activation(module)
        is_whole = activation and not getattr(module, "has_post_expert_norm", False)
        module._moekit_whole = (
            {**activation, "transposed": module.is_transposed} if activation and is_whole else None
        )
        module.config._experts_implementation_internal = experts.NAME
    for block in modules:
        if its_experts := [child for child in block.children() if is_experts(child)]:
            _patch_router(block, its_experts[0])


def unpatch(model: Any) -> None:
    for module in _modules(model):
        state = module.__dict__
        for name in "_moekit_activation", "_moekit_whole":
            state.pop(name, None)
        if "_moekit_replaced" in state:
            module.config._experts_implementation_internal = state.pop("_moekit_replaced")
        if routing := state.pop("_moekit_routing", None):
            slot = _forward_slot(module)
            del state[slot]
            if routing.replaced is not None or slot != "forward":
                state[slot] = routing.replaced or partial(type(module).forward, module)
