"""A checkpoint's config, and the class of model that it names."""

from __future__ import annotations

import sys
from copy import deepcopy
from typing import Any

import transformers
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig
from transformers.dynamic_module_utils import get_class_from_dynamic_module

_HUB_OPTIONS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)
_OF_MODEL_ALONE = "dtype", "torch_dtype", "attn_implementation", "experts_implementation"
_SAME_AS = {"kimi_k2": "deepseek_v3"}
_MAPPINGS = "MODEL_FOR_CAUSAL_LM_MAPPING", "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING"


def for_hub(options: dict[str, Any]) -> dict[str, Any]:
    return {key: options[key] for key in _HUB_OPTIONS if key in options}


def _has_interface(model_class: Any) -> bool:
    modules = filter(None, (sys.modules.get(base.__module__) for base in model_class.__mro__))
    found = (each for module in modules for each in vars(module).values() if isinstance(each, type))
    return any(hasattr(each, "_apply_gate") for each in found)


def _own_class(name: str, stored: dict[str, Any], is_known: bool, options: dict[str, Any]) -> Any:
    """The checkpoint's own code, unless it predates transformers' class for the same model."""
    classes = stored.get("auto_map") or {}
    reference = classes.get("AutoModelForImageTextToText") or classes.get("AutoModelForCausalLM")
    if not (reference and options.get("trust_remote_code")):
        return None
    try:
        found = get_class_from_dynamic_module(
            reference, name, code_revision=options.get("code_revision"), **for_hub(options)
        )
    except (ImportError, OSError):  # it was written for an older transformers, or left behind
        if is_known:
            return None
        raise
    return found if not is_known or _has_interface(found) else None


def _named_class(config: Any, text_only: bool) -> Any:
    suited = type(config), type(config.get_text_config())
    for name in () if text_only else config.architectures or ():
        if getattr(getattr(transformers, name, None), "config_class", None) in suited:
            return getattr(transformers, name)
    for mapping in (getattr(transformers, name) for name in _MAPPINGS):
        if type(config) in mapping:
            return mapping[type(config)]
    raise ValueError(
        f"architectures: expected a class of transformers for a {config.model_type}, "
        f"got {config.architectures}"
    )


def open_config(
    name: str, options: dict[str, Any], text_only: bool = False
) -> tuple[Any, Any, dict[str, Any]]:
    """The model's class, its config as the options change it, and the options that remain."""
    hub = for_hub(options)
    kept = {key: options[key] for key in _OF_MODEL_ALONE if key in options}
    rest = {key: value for key, value in options.items() if key not in kept}
    config, model_class = rest.pop("config", None) or name, None
    if isinstance(config, PreTrainedConfig):
        config = deepcopy(config)
        model_class = _own_class(name, vars(config), config.model_type in CONFIG_MAPPING, options)
        for key in [key for key in rest if hasattr(config, key)]:
            setattr(config, key, rest.pop(key))
    else:
        stored = PreTrainedConfig.get_config_dict(config, **hub)[0]
        kind = _SAME_AS.get(stated := str(stored.get("model_type")), stated)
        model_class = _own_class(name, stored, kind in CONFIG_MAPPING, options)
        quantization = {key: rest.pop(key) for key in rest.keys() & {"quantization_config"}}
        if kind in CONFIG_MAPPING:
            config_class = model_class.config_class if model_class else CONFIG_MAPPING[kind]
            changes = {key: value for key, value in rest.items() if key not in hub}
            stored["model_type"] = kind
            config, rest = config_class.from_dict(stored, return_unused_kwargs=True, **changes)
        else:
            config, rest = AutoConfig.from_pretrained(config, return_unused_kwargs=True, **rest)
        rest |= quantization
    model_class = model_class or _named_class(config, text_only)
    text = config.get_text_config()
    if text is not config and model_class.config_class is type(text):
        if hasattr(config, "quantization_config"):
            text.quantization_config = config.quantization_config
        config = text
    rest.pop("code_revision", None)
    return model_class, config, kept | rest | hub
