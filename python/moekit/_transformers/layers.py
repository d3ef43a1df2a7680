"""Finding a model's MoE layers, through the wrappers that training stacks put around modules."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import Any, NamedTuple

from torch.nn import Module

# What PEFT, FSDP, checkpointing, torch.compile and DDP add to the names of the modules they wrap.
_WRAPPING = re.compile(
    r"\.(base_layer|original_module|modules_to_save\.[^.]+|base_model\.model"
    r"|_fsdp_wrapped_module|_checkpoint_wrapped_module|_orig_mod|module)(?=\.|$)"
)
_ROUTER_NAMES = "gate", "router"


class Layer(NamedTuple):
    """Each list has more than one module only where PEFT keeps a trainable copy."""

    name: str
    """The router's or, without one, the experts'."""
    blocks: list[Any]
    routers: list[Any]
    experts: list[Any]


def unwrapped_name(name: str) -> str:
    return _WRAPPING.sub("", f".{name}")[1:]


def _is_a(module: Any, name: str) -> bool:
    return name in [base.__name__ for base in type(module).__mro__]


def uses_interface(module: Any) -> bool:
    # Not `hasattr`, which wrappers pass on to what they wrap.
    return all(name in vars(module) for name in ("has_gate", "is_transposed", "config"))


def asks_its_config(experts: Any) -> bool:
    """A subclass, or another library, may have replaced the method that picks an implementation."""
    code = getattr(type(experts).forward, "__code__", None)
    return code is not None and "experts_interface" in code.co_freevars


def is_llama4(experts: Any) -> bool:
    return _is_a(experts, "Llama4TextExperts")


def is_experts(module: Any) -> bool:
    return uses_interface(module) or is_llama4(module)


def _innermost(namesakes: dict[str, Any]) -> dict[str, Any]:
    return {
        name: module
        for name, module in namesakes.items()
        if not any(
            other != name and other.startswith(f"{name}.".lstrip(".")) for other in namesakes
        )
    }


def layers_of(model: Any) -> list[Layer]:
    if not isinstance(model, Module):
        raise TypeError(f"model: expected a torch.nn.Module, got {type(model).__name__}")
    places: defaultdict[str, dict[str, Any]] = defaultdict(dict)
    for name, module in model.named_modules():
        places[unwrapped_name(name)][name] = module

    def modules_at(place: str) -> dict[str, Any]:
        return _innermost(places.get(place, {}))

    layers = []
    for place, namesakes in places.items():
        experts = [module for module in namesakes.values() if is_experts(module)]
        if not experts:
            continue
        block = place.rpartition(".")[0]
        beside = [f"{block}.{name}".lstrip(".") for name in _ROUTER_NAMES if place]
        router = next((name for name in beside if name in places), None)
        if is_llama4(experts[0]) and not (router and modules_at(block)):
            continue  # only its block knows the routes
        layers.append(
            Layer(
                next(iter(places[router or place])),
                list(modules_at(block).values()) if place else [],
                list(modules_at(router).values()) if router else [],
                experts,
            )
        )
    return layers
