"""The name "moekit" in transformers' own ways to choose an experts implementation.

Those only write the name into a config, and so would leave the routers out. Its ways to save and
resume learn of packed models here too.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from importlib.util import find_spec
from typing import Any

from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.modeling_utils import PreTrainedModel

from moekit._transformers import experts, overrides
from moekit._transformers.layers import Layer, is_llama4, layers_of, uses_interface
from moekit._transformers.model import is_patched, patch_layers
from moekit._transformers.packed import is_packed
from moekit._transformers.saving.model import as_own_state, save_pretrained
from moekit._transformers.settings import NAME, OwnConfig, shared_config


def _names_moekit(config: Any) -> bool:
    parts = (getattr(config, name, None) for name in getattr(config, "sub_configs", ()))
    return getattr(config, "_experts_implementation", None) == NAME or any(
        map(_names_moekit, parts)
    )


def _asks_for_moekit(model: Any, layer: Layer) -> bool:
    first = layer.experts[0]
    config = model.config.get_text_config() if is_llama4(first) else shared_config(first)
    return bool(config._experts_implementation == NAME)


def _patch_the_rest(layers: list[Layer]) -> None:
    patch_layers([layer for layer in layers if not is_patched(layer)], batch_invariant=False)


def _patch_as_configured(model: Any) -> None:
    if _names_moekit(getattr(model, "config", None)):
        _patch_the_rest([layer for layer in layers_of(model) if _asks_for_moekit(model, layer)])


def _own_configs(model: Any) -> list[OwnConfig]:
    """None unless all the experts are patched: a patch of some is no setting of the model's."""
    configs = [module.config for module in model.modules() if uses_interface(module)]
    return configs if all(isinstance(config, OwnConfig) for config in configs) else []


def _post_init(stock: Callable[..., Any], model: Any, /) -> None:
    stock(model)
    _patch_as_configured(model)


def _from_pretrained(stock: Callable[..., Any], cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    loaded = stock(cls, *args, **kwargs)
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    if _names_moekit(getattr(model, "config", None)):  # afresh, as a quantiser replaces experts
        for module in model.modules():
            overrides.remove(module)
            if uses_interface(module):
                module.config = shared_config(module)
        _patch_as_configured(model)
    return loaded


def _get_experts_implementation(stock: Callable[..., Any], model: Any, /) -> Any:
    names, configs = stock(model), _own_configs(model)
    is_chosen = configs and all(config.is_chosen for config in configs)
    return dict.fromkeys(names, NAME) if is_chosen else names


def _set_experts_implementation(
    stock: Callable[..., Any], model: Any, /, experts_implementation: Any
) -> None:
    names = experts_implementation
    names = list(names.values()) if isinstance(names, dict) else [names]
    if any(map(is_packed, model.modules())):
        if others := [name for name in names if name != NAME]:
            raise ValueError(
                f"experts_implementation: expected {NAME!r}, as nothing else runs this model's "
                f"packed experts, got {others[0]!r}"
            )
        experts_implementation = NAME
    stock(model, experts_implementation)
    if experts_implementation == NAME:  # which the config of a Llama 4 does not take
        _patch_the_rest(layers_of(model))
    _patch_as_configured(model)
    for config in _own_configs(model):
        config.is_chosen = config.shared._experts_implementation == NAME


def _load_state_dict(model: Any, /, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    stock = super(PreTrainedModel, model).load_state_dict
    return stock(as_own_state(model, state_dict), *args, **kwargs)


def _extended(stock: Callable[..., Any], extension: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(stock)
    def method(*args: Any, **kwargs: Any) -> Any:
        return extension(stock, *args, **kwargs)

    return method


def _extend(extension: Callable[..., Any]) -> None:
    name = extension.__name__.lstrip("_")
    stock = vars(PreTrainedModel)[name]
    if isinstance(stock, classmethod):
        setattr(PreTrainedModel, name, classmethod(_extended(stock.__func__, extension)))
    else:
        setattr(PreTrainedModel, name, _extended(stock, extension))


ALL_EXPERTS_FUNCTIONS.register(NAME, experts.forward)
ALL_FP8_EXPERTS_FUNCTIONS.register(NAME, experts.forward)
if find_spec("transformers.distributed.expert_parallel"):  # not in older versions
    from transformers.distributed.expert_parallel import EPImplementationInterface

    from moekit._transformers.expert_parallel import Exchange

    EPImplementationInterface.register(NAME, Exchange)
for _extension in (
    _post_init,
    _from_pretrained,
    _get_experts_implementation,
    _set_experts_implementation,
    save_pretrained,
):
    _extend(_extension)
PreTrainedModel.load_state_dict = _load_state_dict  # type: ignore[method-assign, assignment]
