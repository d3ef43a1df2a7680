"""Writing quantised checkpoints in the layouts that models ship in."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import moekit

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def words(values, bits, order=None):
    """Along the last dimension, the first in the low bits."""
    fields = values.long().unflatten(-1, (-1, 32 // bits))[..., order or slice(None)]
    return (fields << torch.arange(0, 32, bits)).sum(-1).int()


def rewrite(folder, change, quantization=None):
    """`change(name, tensor)` gives the tensors that replace one, or None to keep it."""
    path, tensors = Path(folder) / "model.safetensors", {}
    for name, tensor in load_file(path).items():
        changed = change(name, tensor)
        tensors |= {name: tensor} if changed is None else changed
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, path)
    if quantization:
        config = path.with_name("config.json")
        given = json.loads(config.read_text())
        config.write_text(json.dumps(given | {"quantization_config": quantization}))
    return folder


def as_gpt_oss(name, tensor):
    if not name.endswith(("gate_up_proj", "down_proj")):
        return None
    weights = moekit.quantize_weights(tensor.mT, "mxfp4")
    return {
        f"{name}_blocks": weights.codes.unflatten(-1, (-1, 16)),
        f"{name}_scales": weights.scales,
    }


def as_deepseek_v3(name, tensor):
    if not name.endswith("proj.weight"):
        return None
    codes, scales = moekit.quantize(tensor, block_rows=128)
    return {name: codes, f"{name}_scale_inv": scales}


def as_deepseek_v4(name, tensor):
    if ".experts." in name:
        weights = moekit.quantize_weights(tensor[None], "mxfp4")
        codes, scales = weights.codes[0].view(torch.int8), weights.scales[0]
    elif "shared_experts" in name:
        codes, scales = moekit.quantize(tensor, "ue8m0", block_rows=128)
    else:
        return None
    return {name: codes, name.removesuffix("weight") + "scale": scales.view(torch.float8_e8m0fnu)}


def _linears(model):
    """Views of the experts' and the attention's matrices, by their names in a checkpoint."""
    views = {}
    for name, tensor in model.state_dict().items():
        module, _, last = name.rpartition(".")
        if "self_attn" in name and name.endswith("proj.weight"):
            views[module] = name, tensor
        elif last in ("gate_up_proj", "down_proj"):
            roles = ["gate_proj", "up_proj"] if last == "gate_up_proj" else [last]
            for expert, matrix in enumerate(tensor):
                for role, part in zip(roles, matrix.chunk(len(roles)), strict=True):
                    views[f"{module}.{expert}.{role}"] = name, part
    return views


def _calibrate(linear):
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme, weight = linear.quantization_scheme.weights, linear.weight
    if hasattr(linear, "weight_global_scale"):
        linear.weight_global_scale.copy_(generate_gparam(weight.min(), weight.max()))
    bands, groups = (*linear.weight_scale.shape, 1)[:2]
    blocks = weight.view(bands, len(weight) // bands, groups, -1)
    overall = getattr(linear, "weight_global_scale", None)
    scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme, overall)
    linear.weight_scale.data = scales.view(linear.weight_scale.shape).to(weight.dtype)
    linear.weight_zero_point.data = zeros.view(linear.weight_scale.shape)


@torch.no_grad()
def by_compressed_tensors(model, preset, folder):
    """Saves the model as that package packs it, and leaves it with what the package unpacks.

    `preset` is a name, or the settings of the experts' weights and of the attention's.
    """
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    views, linears = _linears(model), torch.nn.ModuleList()
    for _, view in views.values():
        linears.append(torch.nn.Linear(*view.shape[::-1], bias=False, device="meta"))
        linears[-1].weight = torch.nn.Parameter(view.clone())
    groups = {preset: ["Linear"]} if isinstance(preset, str) else {}
    for kind, weights in zip(("experts", "self_attn"), () if groups else preset, strict=False):
        targets = [str(place) for place, path in enumerate(views) if kind in path]
        groups[kind] = {"targets": targets, "weights": weights}
    apply_quantization_config(linears, QuantizationConfig(config_groups=groups))
    for linear in linears:
        _calibrate(linear)
    compressor = ModelCompressor.from_pretrained_model(linears)
    compressor.compress_model(linears)

    replaced = {name for name, _ in views.values()} | set(model.all_tied_weights_keys)
    tensors = {name: t for name, t in model.state_dict().items() if name not in replaced}
    for path, linear in zip(views, linears, strict=True):
        tensors |= {f"{path}.{name}": t.contiguous() for name, t in linear.state_dict().items()}
    model.config.save_pretrained(folder)
    save_file(tensors, Path(folder) / "model.safetensors")
    compressor.update_config(folder)
    if not isinstance(preset, str):
        stated = json.loads((Path(folder) / "config.json").read_text())["quantization_config"]
        for group in stated["config_groups"].values():
            group["targets"] = [
                path
                for place, path in enumerate(views)
                if any(re.fullmatch(t.removeprefix("re:"), str(place)) for t in group["targets"])
            ]
        rewrite(folder, lambda *_: None, stated)

    compressor.decompress_model(linears)
    for (_, view), linear in zip(views.values(), linears, strict=True):
        view.copy_(linear.weight)
    return folder
