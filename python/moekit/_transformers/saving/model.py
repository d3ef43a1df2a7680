"""`save_pretrained` for a packed model, and `load_state_dict` of the files that it wrote."""

from __future__ import annotations

import json
from collections.abc import Callable
from copy import deepcopy
from inspect import signature
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion
from transformers.integrations.accelerate import load_offloaded_parameter
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from moekit._transformers.layers import is_experts
from moekit._transformers.packed import MEANING, Packed, is_packed, packed_in
from moekit._transformers.saving.folders import replacing
from moekit._transformers.saving.layouts import Layout, layout_of
from moekit._transformers.saving.names import Names
from moekit._transformers.settings import NAME


def _whole(model: Any, name: str, tensor: Any) -> Any:
    if hasattr(tensor, "full_tensor"):  # a DTensor
        return tensor.full_tensor().cpu()
    return load_offloaded_parameter(model, name) if tensor.is_meta else tensor


def _take_packed(
    model: Any, state: dict[str, Tensor], names: Names
) -> tuple[dict[str, Tensor], Layout | None]:
    """Takes their entries out of `state`. Returns those, and them in a known layout if any fits."""
    entries, weights = {}, {}
    for path, packed in model.named_modules():
        if not isinstance(packed, Packed):
            continue
        parts = {}
        for part in packed.dtypes:
            if (name := f"{path}.{part}") not in state:
                raise ValueError(f"state_dict: expected {name}, which the model has")
            parts[part] = entries[name] = _whole(model, name, state.pop(name)).to(torch.uint8)
        state.pop(path, None), state.pop(f"{path}.{MEANING}", None)
        entries |= packed.notes(f"{path}.", torch.device("cpu"))
        weights[path] = packed.typed(parts)
    return entries, layout_of(model, weights, names)


def _float_layers(model: Any, *states: dict[str, Tensor]) -> list[str]:
    """By both the model's names and the checkpoint's, as tools differ in which they match."""
    layers = {path for path, m in model.named_modules() if is_experts(m) and not is_packed(m)}
    matrices = [name for state in states for name, tensor in state.items() if tensor.ndim == 2]
    return sorted(layers | {n.removesuffix(".weight") for n in matrices if n.endswith(".weight")})


def _stand_in(model: Any, names: Names) -> Any:
    """The same modules under a config of their own, which transformers takes for a float model."""
    twin = object.__new__(type(model))
    vars(twin).update(vars(model), config=deepcopy(model.config), hf_quantizer=None)
    vars(twin).pop("hf_device_map", None)
    twin._weight_conversions = names.transforms
    return twin


def save_pretrained(stock: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if getattr(model, "quantization_method", None) == NAME and not packed_in(model):
        model.hf_quantizer.remove_quantization_config(model)  # a merge has left only floats
    if not packed_in(model) or getattr(model, "_hf_peft_config_loaded", False):  # only an adapter
        return stock(model, *args, **kwargs)
    _, *pairs = signature(stock).bind(model, *args, **kwargs).arguments.items()
    options = dict(pairs)
    options |= options.pop("kwargs", {})
    if options.get("distributed_checkpoint"):
        raise ValueError("distributed_checkpoint: cannot be used with packed experts")
    folder, given = Path(options.pop("save_directory")), options.get("state_dict")
    state, names = dict(model.state_dict() if given is None else given), Names(model)
    entries, layout = _take_packed(model, state, names)
    twin, ignored = _stand_in(model, names), model._keys_to_ignore_on_save or ()

    floats = {name: tensor for name, tensor in state.items() if name not in ignored}
    floats = remove_tied_weights_from_state_dict(floats, model)
    floats = {name: _whole(model, name, tensor) for name, tensor in floats.items()}
    if options.get("save_original_format", True):
        floats = revert_weight_conversion(twin, floats)
    twin.config.quantization_config = {"quant_method": NAME}
    if layout is not None:
        entries, kept = layout.tensors, _float_layers(model, state, floats)
        twin.config.quantization_config = layout.config | {layout.floats_key: kept}

    options |= {"state_dict": floats | entries, "save_original_format": False}
    settings = layout.settings if layout else {}
    if options.get("push_to_hub"):
        if settings:
            raise ValueError("push_to_hub: call `model.push_to_hub` for this family's experts")
        options.setdefault("repo_id", folder.name)
    with replacing(folder, options.get("variant")) as new:
        stock(twin, new, **options)
        if settings and (config := new / "config.json").exists():  # transformers would drop one
            config.write_text(json.dumps(json.loads(config.read_bytes()) | settings, indent=2))


def _same(ours: Tensor, theirs: Tensor) -> bool:
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    pair = (each.cpu().flatten().view(torch.uint8) for each in (ours, theirs))
    return not ours.numel() or torch.equal(*pair)


def as_own_state(model: Any, given: Any) -> Any:
    """Trainer resumes by handing a checkpoint's files to `load_state_dict`, which would pass over
    all that they name otherwise. The packed weights are frozen, so they are only compared."""
    if not packed_in(model) or given.keys() <= (names := Names(model)).own.keys():
        return given
    state, own = dict(given), {}
    if not any(name.endswith(".codes") for name in state):
        entries, layout = _take_packed(model, model.state_dict(), names)
        saved = layout.tensors if layout else {}
        if saved and saved.keys() <= state.keys():
            own = {name: part for name, part in model.state_dict().items() if name in entries}
        for name in sorted(saved.keys() & state.keys()):
            if not _same(saved[name], state.pop(name)):
                raise ValueError(
                    f"{name}: expected this model's packed weights, got others; "
                    "open their checkpoint with moekit.load"
                )
    return names.to_model(state) | own
