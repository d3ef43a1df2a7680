"""PEFT finds its targets among a module's parameters, and would pass over packed experts without a
word. So while it injects an adapter, it is shown the parameters that they stand for."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist
from peft.tuners.tuners_utils import BaseTuner

from moekit._transformers.adapters.factors import (
    OFFLOADED,
    OPTIONS,
    is_over_packed,
    move_to_tokens,
    take_factors,
)
from moekit._transformers.adapters.strides import lay_out_for_decoding
from moekit._transformers.layers import is_experts
from moekit._transformers.packed import Packed, is_packed

_stock = BaseTuner.inject_adapter
_HIDDEN = "_moekit_hidden"


def _hide(experts: Any, dtype: torch.dtype) -> None:
    """The module itself keeps them, as PEFT copies one that is in `modules_to_save`."""
    hidden = {name: part for name, part in experts.named_children() if isinstance(part, Packed)}
    vars(experts)[_HIDDEN] = hidden
    for name, packed in hidden.items():
        experts._modules[name] = None  # which keeps its place in the order
        shown = packed.stand_in(dtype, getattr(experts, "is_transposed", True))
        experts._parameters[name] = torch.nn.Parameter(shown, requires_grad=False)
    # Wrappers nest in the parameters' order, and adapter files name them by their depth.
    for name in sorted(experts._parameters, key=lambda n: (n.startswith("down"), len(n))):
        experts._parameters[name] = experts._parameters.pop(name)


@contextmanager
def _as_parameters(model: Any, dtype: torch.dtype) -> Iterator[None]:
    for experts in [
        module for module in model.modules() if is_experts(module) and is_packed(module)
    ]:
        _hide(experts, dtype)
    try:
        yield
    finally:
        for experts in list(model.modules()):
            for name, packed in vars(experts).pop(_HIDDEN, {}).items():
                del experts._parameters[name]
                experts._modules[name] = packed


def _is_a_term(wrapper: Any, name: str) -> bool:
    is_ours = is_over_packed(wrapper) or take_factors(wrapper.get_base_layer())
    return is_ours and wrapper.parameter_name in OPTIONS and name in wrapper.lora_B


@wraps(_stock)
def _inject_adapter(tuner: Any, model: Any, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
    floats = (p.dtype for p in model.parameters() if p.is_floating_point() and p.element_size() > 1)
    dtype = next(floats, torch.float32)
    with _as_parameters(model, dtype):
        result = _stock(tuner, model, adapter_name, *args, **kwargs)
    is_served = tuner.peft_config[adapter_name].inference_mode and not (
        dist.is_available() and dist.is_initialized()
    )
    for path, wrapper in model.named_modules():
        if "parameter_name" not in vars(wrapper):
            continue
        move_to_tokens(wrapper)
        if is_served and _is_a_term(wrapper, adapter_name):
            lay_out_for_decoding(wrapper, adapter_name)
        if is_over_packed(wrapper):
            if not hasattr(type(wrapper).forward, "lends_factors"):
                raise ValueError(
                    f"{path}: these experts are packed, and this version of PEFT cannot hand them "
                    "an adapter. Target the other layers by name, or load the experts as floats"
                )
            device = wrapper.get_param().device
            if device.type == "meta" and hasattr(model, "hf_device_map"):
                raise ValueError(f"{path}: {OFFLOADED}")
            # It follows the model's casts, and so knows the type that a merge is to give.
            like = torch.empty(0, dtype=dtype, device=device)
            wrapper.register_buffer("like_floats", like, persistent=False)
    return result


BaseTuner.inject_adapter = _inject_adapter  # type: ignore[method-assign, assignment]
