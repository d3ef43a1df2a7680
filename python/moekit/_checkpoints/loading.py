"""Handing transformers a state dict that reads, packs and expands each tensor when it is wanted."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from functools import partial
from math import prod
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    GenerationConfig,
)
from transformers.quantizers.auto import register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from moekit._checkpoints.files import Lazy, list_tensors
from moekit._checkpoints.matrices import Matrix, find_matrices
from moekit._checkpoints.packing import Sources, pack_experts
from moekit._ops.weights import Format

_METHOD = "moekit"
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
_REFUSED = "quantization_config", "distributed_config", "tp_plan", "state_dict", "gguf_file"


class PackingConfig(QuantizationConfigMixin):
    def __init__(self, prepare: Callable[[Any, torch.dtype], None]) -> None:
        self.quant_method, self.prepare = _METHOD, prepare  # type: ignore[assignment]

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": _METHOD}


@register_quantizer(_METHOD)
class Packer(HfQuantizer):
    """transformers' way to reach a model while its parameters are still meta tensors."""

    def preprocess_model(self, model: Any, dtype: Any = None, **options: Any) -> None:
        vars(self.quantization_config).pop("prepare")(model, dtype)
        super().preprocess_model(model, dtype, **options)

    def is_serializable(self) -> bool:
        return False

    is_trainable = is_qat_trainable = is_compileable = True


def _take_quantization(config: Any) -> dict[str, Any]:
    parts = config, config.get_text_config(decoder=True)
    given = [vars(part).pop("quantization_config", None) for part in parts]
    return dict(given[0] or given[1] or {})


def _fill_state(
    state: dict[str, Lazy],
    sources: Sources,
    quantize: Format | None,
    key_mapping: Any,
    model: Any,
    dtype: torch.dtype,
) -> None:
    state |= pack_experts(model, sources, quantize, key_mapping)
    for name, source in sources.items():
        if isinstance(source, Matrix):
            source.check()
        state[name] = Lazy(
            partial(source.expand, dtype) if isinstance(source, Matrix) else source.read
        )


def _open_config(name: str, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The config, with the options that change it applied, and those that remain for the model."""
    kept = {key: options[key] for key in _OF_MODEL_ALONE if key in options}
    rest = {key: value for key, value in options.items() if key not in kept}
    config = rest.pop("config", name)
    if hasattr(config, "get_text_config"):
        return deepcopy(config), kept | rest
    config, rest = AutoConfig.from_pretrained(config, return_unused_kwargs=True, **rest)
    return config, kept | rest


def _for_hub(options: dict[str, Any]) -> dict[str, Any]:
    return {key: options[key] for key in _HUB_OPTIONS if key in options}


def _load_packed(
    name: str, config: Any, sources: Sources, quantize: Format | None, options: dict[str, Any]
) -> Any:
    if refused := next((key for key in _REFUSED if options.get(key) is not None), None):
        raise ValueError(f"{refused}: cannot be used with packed experts")
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(f"{name}: expected a causal language model, got a {config.model_type}")

    model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if model_class.config_class is config.sub_configs.get("text_config"):
        config = config.get_text_config()
    if "generation_config" not in options:
        with suppress(OSError):  # there is none
            options["generation_config"] = GenerationConfig.from_pretrained(
                name, **_for_hub(options)
            )
    state: dict[str, Lazy] = {}
    prepare = partial(_fill_state, state, sources, quantize, options.get("key_mapping"))
    loaded = model_class.from_pretrained(
        None,
        config=config,
        state_dict=state,
        quantization_config=PackingConfig(prepare),
        **options,
    )
    model = loaded[0] if options.get("output_loading_info") else loaded
    model.name_or_path = model.config.name_or_path = name
    return loaded


def load(name: str, quantize: Format | None, options: dict[str, Any]) -> Any:
    """What `from_pretrained` returns. The model is not patched yet."""
    hub = _for_hub(options)
    if tensors := list_tensors(name, options.get("variant"), hub):
        config, rest = _open_config(name, options)
        matrices, others = find_matrices(tensors, _take_quantization(config))
        if matrices or quantize:
            rest.setdefault("dtype", rest.pop("torch_dtype", None))
            if rest["dtype"] in (None, "auto"):
                largest = max(others.values(), key=lambda stored: prod(stored.shape))
                rest["dtype"] = config.dtype or largest.get(meta=True).dtype
            return _load_packed(name, config, matrices | others, quantize, rest | hub)
    elif quantize:
        raise ValueError(f"quantize: expected a checkpoint in safetensors, but {name!r} has none")
    return AutoModelForCausalLM.from_pretrained(name, **options)
