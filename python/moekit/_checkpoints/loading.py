"""Handing transformers a state dict that reads, packs and expands each tensor when it is wanted."""

from __future__ import annotations

import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig
from transformers.quantizers.auto import register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.peft_utils import find_adapter_config_file
from transformers.utils.quantization_config import QuantizationConfigMixin

from moekit._checkpoints import own
from moekit._checkpoints.classes import for_hub, open_config
from moekit._checkpoints.files import Lazy, has_byte_order_mark, list_tensors
from moekit._checkpoints.layouts import find_matrices
from moekit._checkpoints.matrices import Matrix, Sources
from moekit._checkpoints.packing import Rounding, pack_experts, pack_linears
from moekit._checkpoints.places import check_experts, would_convert
from moekit._checkpoints.schemes import Scheme
from moekit._transformers.adapters.factors import OFFLOADED
from moekit._transformers.packed import packed_in

_METHOD = "moekit"
_REFUSED = "quantization_config", "distributed_config", "tp_plan", "state_dict"
_NAMES_SHOWN = 3

Loaded = tuple[Any, dict[str, Any]]
"""A model, and transformers' report of how it was loaded."""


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
        self.parts = [f"{path}.codes" for path in packed_in(model)]
        super().preprocess_model(model, dtype, **options)

    def update_weight_conversions(self, weight_conversions: Any, *_: Any, **__: Any) -> Any:
        """One for a stack of floats may match the names of the parts that replace it."""
        return [each for each in weight_conversions if not would_convert(each, self.parts)]

    def is_serializable(self) -> bool:
        return False

    is_trainable = is_qat_trainable = is_compileable = True


def _take_quantization(config: Any) -> dict[str, Any]:
    parts = config, config.get_text_config(decoder=True)
    given = [vars(part).pop("quantization_config", None) for part in parts]
    return dict(given[0] or given[1] or {})


def _lazily(sources: Sources, dtype: torch.dtype) -> dict[str, Lazy]:
    for source in sources.values():
        if isinstance(source, Matrix):
            source.check()
    return {
        name: Lazy(partial(source.expand, dtype) if isinstance(source, Matrix) else source.read)
        for name, source in sources.items()
    }


def _from_state(
    name: str, model_class: Any, config: Any, state: dict[str, Lazy], options: dict[str, Any]
) -> Loaded:
    if "generation_config" not in options:
        with suppress(OSError):  # there is none
            generation = GenerationConfig.from_pretrained(name, **for_hub(options))
            options = options | {"generation_config": generation}
    model, report = model_class.from_pretrained(None, config=config, state_dict=state, **options)
    model.name_or_path = model.config.name_or_path = name
    return model, report


def _load_packed(
    name: str,
    model_class: Any,
    config: Any,
    sources_for: Callable[[Any], Sources],
    rounding: Rounding | None,
    options: dict[str, Any],
) -> Loaded:
    """`sources_for` takes the model, while its parameters are meta tensors."""
    if refused := next((key for key in _REFUSED if options.get(key) is not None), None):
        raise ValueError(f"{refused}: cannot be used with packed experts")
    state: dict[str, Lazy] = {}
    expand_others = options.pop("expand_others", False)

    def fill_state(model: Any, dtype: torch.dtype) -> None:
        sources = sources_for(model)
        state.update(pack_experts(model, sources, rounding, options.get("key_mapping"), dtype))
        if state and not expand_others:
            state.update(pack_linears(model, sources, options.get("key_mapping"), dtype))
        state.update(_lazily(sources, dtype))

    packing = {"quantization_config": PackingConfig(fill_state)}
    return _from_state(name, model_class, config, state, options | packing)


def _given_dtype(options: dict[str, Any]) -> Any:
    older = options.pop("torch_dtype", None)
    dtype = options.get("dtype") or older
    return None if dtype == "auto" else dtype


def _load_gguf(name: str, rounding: Rounding | None, options: dict[str, Any]) -> Loaded:
    from moekit._checkpoints.gguf import configs, files, tensors

    file = files.GgufFile(files.find(name, options.pop("gguf_file", None), for_hub(options)))
    if options.get("config") is None:
        options["config"] = configs.config_of(file)
    model_class, config, rest = open_config(name, options, text_only=True)
    rest["dtype"] = _given_dtype(rest) or torch.bfloat16
    rest.setdefault("generation_config", configs.generation_config_of(file, config))
    _take_quantization(config)
    sources_for = partial(tensors.sources_for, file)
    return _load_packed(name, model_class, config, sources_for, rounding, rest)


def _load_folder(name: str, rounding: Rounding | None, options: dict[str, Any]) -> Loaded:
    where = name, options.get("variant"), for_hub(options)
    expand_others = {"expand_others": options.pop("expand_others", False)}
    model_class, config, rest = open_config(name, options)
    if tensors := list_tensors(*where):
        held = own.take_state(tensors)
        matrices, others = find_matrices(tensors, Scheme(_take_quantization(config)))
        matrices |= held
        sources = matrices | others
        check_experts(sources)
        own.join_again(sources, config)
        if matrices or rounding or has_byte_order_mark(*where):
            largest = max(others.values(), key=lambda stored: prod(stored.shape))
            rest["dtype"] = _given_dtype(rest) or config.dtype or largest.get(meta=True).dtype
            if not (matrices or rounding):
                return _from_state(name, model_class, config, _lazily(sources, rest["dtype"]), rest)
            return _load_packed(
                name, model_class, config, lambda _: sources, rounding, rest | expand_others
            )
    elif rounding:
        raise ValueError(f"quantize: expected a checkpoint in safetensors, but {name!r} has none")
    return model_class.from_pretrained(name, config=config, **rest)  # type: ignore[no-any-return]


def _require(name: str, keys: Any, problem: str) -> None:
    if keys:
        more = f" and {len(keys) - _NAMES_SHOWN} more" if len(keys) > _NAMES_SHOWN else ""
        raise ValueError(f"{', '.join(sorted(keys)[:_NAMES_SHOWN])}{more}: {problem} {name!r}")


def _load_with_adapter(
    name: str, settings: str, rounding: Rounding | None, options: dict[str, Any]
) -> Loaded:
    hub, adapter = for_hub(options), options.pop("adapter_name", "default")
    hub |= options.pop("adapter_kwargs", None) or {}
    base = name
    if not Path(settings).with_name("config.json").exists():
        base = json.loads(Path(settings).read_bytes())["base_model_name_or_path"]
        options = {k: v for k, v in options.items() if k not in ("revision", "subfolder")}
    model, report = _load_whole(base, rounding, options)
    found = model.load_adapter(name, adapter_name=adapter, adapter_kwargs=hub)
    _require(name, getattr(found, "missing_keys", ()), "missing from the adapter")
    _require(name, getattr(found, "unexpected_keys", ()), "the model has no place for these of")
    if hasattr(model, "hf_device_map"):  # PEFT drops such values, and `linear` then reads garbage
        for path, part in model.named_parameters():
            owner = model.get_submodule(path.rpartition(".")[0])
            if part.is_meta and adapter in path.split(".") and not hasattr(owner, "_hf_hook"):
                raise ValueError(f"{path}: {OFFLOADED}")
    return model, report


def _is_gguf(name: str, options: dict[str, Any]) -> bool:
    return bool(options.get("gguf_file")) or (name.endswith(".gguf") and not Path(name).is_dir())


def _load_whole(name: str, rounding: Rounding | None, options: dict[str, Any]) -> Loaded:
    read = _load_gguf if _is_gguf(name, options) else _load_folder
    model, report = read(name, rounding, options | {"output_loading_info": True})
    _require(name, report["missing_keys"], "missing from")  # transformers would make them up
    return model, report


def load(name: str, rounding: Rounding | None, options: dict[str, Any]) -> Loaded:
    """The model is not patched yet."""
    if not _is_gguf(name, options):
        hub = for_hub(options) | (options.get("adapter_kwargs") or {})
        if settings := find_adapter_config_file(name, **hub):
            return _load_with_adapter(name, settings, rounding, dict(options))
    return _load_whole(name, rounding, options)
