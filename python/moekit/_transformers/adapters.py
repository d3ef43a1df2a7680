"""Refusing adapters for packed experts, which PEFT would pass over without a word."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import wraps
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTuner

from moekit._transformers.layers import is_experts
from moekit._transformers.packed import Packed

_stock = BaseTuner.inject_adapter


@contextmanager
def _as_parameters(model: Any) -> Iterator[list[str]]:
    """Shows the experts' packed matrices as the parameters that they stand for, and names them."""
    places = {
        f"{path}.{name}": (experts, name, child)
        for path, experts in model.named_modules()
        if is_experts(experts)
        for name, child in experts.named_children()
        if isinstance(child, Packed)
    }
    for experts, name, child in places.values():
        experts._modules[name] = None  # which keeps its place in the order
        experts._parameters[name] = torch.nn.Parameter(torch.empty(child.shape, device="meta"))
    try:
        yield list(places)
    finally:
        for experts, name, child in places.values():
            del experts._parameters[name]
            experts._modules[name] = child


def _targeted(model: Any, config: Any) -> list[str]:
    with _as_parameters(model) as names:
        if not names:
            return []
        from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers

        # This turns "all-linear", and the names of single experts' matrices, into parameters.
        convert_peft_config_for_transformers(config := deepcopy(config), model, None)
    targets = tuple(f".{target}" for target in getattr(config, "target_parameters", None) or ())
    return [name for name in names if f".{name}".endswith(targets)]


@wraps(_stock)
def _inject_adapter(tuner: Any, model: Any, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
    if names := _targeted(model, tuner.peft_config[adapter_name]):
        del tuner.peft_config[adapter_name]
        if vars(model).get("peft_config") == {}:
            del model.peft_config
        raise ValueError(
            f"{names[0]}: the adapter {adapter_name!r} targets these experts, which are packed and "
            "take none. Target the other layers by name, or load the experts as floats"
        )
    return _stock(tuner, model, adapter_name, *args, **kwargs)


BaseTuner.inject_adapter = _inject_adapter  # type: ignore[method-assign, assignment]
