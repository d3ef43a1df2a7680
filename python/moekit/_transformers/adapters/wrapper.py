"""PEFT's `ParamWrapper` would build W + B A for every expert at every step. Around moekit's experts
it passes the factors on instead, as a keyword of the call, so no module changes state."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from peft.tuners.lora.layer import ParamWrapper
from torch.compiler import is_compiling

from moekit._transformers import overrides
from moekit._transformers.adapters import merging
from moekit._transformers.adapters.factors import (
    OFFLOADED,
    OPTIONS,
    active_factors,
    is_over_packed,
    move_to_tokens,
    take_factors,
)
from moekit._transformers.adapters.strides import lay_out_for_training
from moekit._transformers.cached import cached_of
from moekit._transformers.layers import is_llama4
from moekit._transformers.packed import Packed

_UNLOAD = "unload_and_optionally_merge_module"
# All are looked up before any is replaced, so a PEFT that lacks one stays as it is.
_PLACE = "_move_adapter_to_device_of_base_layer"
_STOCK = {
    name: vars(ParamWrapper)[name]
    for name in ("forward", "get_param", "merge", "unmerge", _UNLOAD, _PLACE)
}


def _replaces(name: str) -> Callable[[Any], Any]:
    def install(method: Any) -> Any:
        setattr(ParamWrapper, name, method)
        return method

    return install


def _with_merged_router(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    """PEFT's sum, without the parametrisation that a graph cannot hold."""
    weight = wrapper.get_param()
    for name in wrapper.active_adapters:
        if name in wrapper.lora_A:
            weight = weight + wrapper.get_delta_weight(name)
    return torch.func.functional_call(
        wrapper.base_layer, {wrapper.parameter_name: weight}, args, kwargs
    )


@_replaces("forward")
def _forward(wrapper: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    base = wrapper.get_base_layer()
    if torch.is_grad_enabled():
        lay_out_for_training(wrapper)
    if wrapper.disable_adapters or wrapper.merged or kwargs.get("adapter_names"):
        return _STOCK["forward"](wrapper, x, *args, **kwargs)
    kwargs.pop("adapter_names", None)
    if wrapper.parameter_name not in OPTIONS:
        if is_compiling() and base is wrapper.base_layer and overrides.override_of(base):
            return _with_merged_router(wrapper, x, *args, **kwargs)
    elif take_factors(base) and (args or not is_llama4(base)):  # its stock block gives no routes
        factors = active_factors(wrapper)
        if not x.is_meta and any(a.is_meta for a, _, _ in factors.values()):
            raise ValueError(f"{wrapper.parameter_name}: its adapter has no data. {OFFLOADED}")
        kwargs["lora"] = kwargs.get("lora", {}) | factors
        return wrapper.base_layer(x, *args, **kwargs)
    elif is_over_packed(wrapper):
        raise ValueError(
            f"{wrapper.parameter_name}: these experts are packed, so an adapter needs moekit's "
            "forward method, which has been replaced"
        )
    return _STOCK["forward"](wrapper, x, *args, **kwargs)


_forward.lends_factors = True


@_replaces("get_param")
def _get_param(wrapper: Any) -> Any:
    """PEFT reads its shape, type and device."""
    found = _STOCK["get_param"](wrapper)
    if not isinstance(found, Packed):
        return found
    dtype = getattr(wrapper, "like_floats", torch.empty(0)).dtype
    return found.stand_in(dtype, getattr(wrapper.get_base_layer(), "is_transposed", True))


@_replaces(_PLACE)
def _place(wrapper: Any, adapter_name: str, *args: Any, **kwargs: Any) -> None:
    _STOCK[_PLACE](wrapper, adapter_name, *args, **kwargs)
    move_to_tokens(wrapper)


@_replaces("merge")
def _merge(wrapper: Any, safe_merge: bool = False, adapter_names: Any = None) -> None:
    names = wrapper.active_adapters if adapter_names is None else adapter_names
    if any(name in wrapper.lora_A for name in names):
        if cached_of(wrapper.get_base_layer()):
            raise ValueError("model: its experts are cached; to merge, load it on the CPU")
        merging.before_merge(wrapper)
    _STOCK["merge"](wrapper, safe_merge=safe_merge, adapter_names=adapter_names)


@_replaces("unmerge")
def _unmerge(wrapper: Any) -> None:
    _STOCK["unmerge"](wrapper)
    merging.after_unmerge(wrapper)


@_replaces(_UNLOAD)
def _unload(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    experts = _STOCK[_UNLOAD](wrapper, *args, **kwargs)
    merging.after_unload(wrapper.get_base_layer())
    return experts
