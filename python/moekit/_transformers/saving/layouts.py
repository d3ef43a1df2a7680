"""The tensors and the `quantization_config` of each layout that other tools open."""

from __future__ import annotations

import json
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from moekit._ops.weights import QuantizedWeights
from moekit._transformers.layers import is_experts
from moekit._transformers.packed import is_packed, packed_in
from moekit._transformers.saving.matrices import (
    JOINED,
    TILE,
    NoLayoutError,
    Stack,
    has_tiles,
    stacks_of,
)
from moekit._transformers.saving.names import Names

_E4M3, _E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
# transformers would make up the experts that it cannot place. It stops at this, and prints it.
_STOP = {"transformers_weights": "transformers cannot read these experts; use moekit.load"}
_ALL_EXPERTS = r"re:.*experts\.\d+\.\w+$"


@dataclass
class Layout:
    tensors: dict[str, Tensor]
    config: dict[str, Any]
    floats_key: str
    """Where the config lists the layers that are not quantised."""
    settings: dict[str, Any] = field(default_factory=dict)
    """For the model's config itself."""


def _by_name(stack: Stack, parts: dict[str, Tensor]) -> dict[str, Tensor]:
    """Each with a storage of its own, as transformers would copy those that share one. Codes are
    most of the model, so theirs lies where they do."""

    def alone(part: Tensor) -> Tensor:
        if part.nbytes < stack.weights.codes[0].nbytes:
            return part.clone(memory_format=torch.contiguous_format)
        return from_dlpack(part.view(torch.uint8)).view(part.dtype)

    return {
        stack.name.format(expert).removesuffix("weight") + name: alone(part)
        for name, stacked in parts.items()
        for expert, part in enumerate(stacked)
    }


def _gpt_oss(weights: dict[str, QuantizedWeights]) -> Layout:
    tensors: dict[str, Tensor] = {}
    for name, stack in weights.items():
        tensors[f"{name}_blocks"] = stack.codes.unflatten(-1, (-1, 16))
        tensors[f"{name}_scales"] = stack.scales.view(torch.uint8)
    return Layout(tensors, {"quant_method": "mxfp4"}, "modules_to_not_convert")


def _block_fp8(stacks: list[Stack], scales_name: str) -> Layout:
    """DeepSeek's, in which V4's experts are MXFP4."""
    config = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
    tensors: dict[str, Tensor] = {}
    more = dict[str, Any](weight_block_size=[TILE, TILE])
    for stack in stacks:
        codes, scales = stack.weights.codes, stack.weights.scales
        codes = codes.view(_E4M3 if stack.weights.format == "fp8" else torch.int8)
        if scales.element_size() == 1:
            scales, more["scale_fmt"] = scales.view(_E8M0), "ue8m0"
        tensors |= _by_name(stack, {"weight": codes, scales_name: scales})
    # transformers takes a tile's size from the shapes, and so would misread short ones that divide.
    sizes = [size for each in stacks if has_tiles(each.weights) for size in each.weights.shape[1:]]
    is_misread = any(n > TILE and n % TILE and not n % -(-n // TILE) for n in sizes)
    return Layout(
        tensors, config | more, "modules_to_not_convert", _STOP.copy() if is_misread else {}
    )


def _require_one_global_scale(weights: dict[str, QuantizedWeights]) -> None:
    """For an expert's gate and up, since vLLM takes the gate's for both."""
    for name, gates in weights.items():
        pair = gates.global_scales, weights.get(f"{name}.up", gates).global_scales
        found = [each.reshape(len(each), -1) for each in pair if each is not None]
        if len(found) == 1 or (found and (torch.cat(found, 1) != found[0][:, :1]).any()):
            raise NoLayoutError


def _modelopt(stacks: list[Stack]) -> Layout:
    """compressed-tensors has the global scale's reciprocal, from which it cannot be had exactly."""
    tensors: dict[str, Tensor] = {}
    for stack in stacks:
        codes, overall = stack.weights.codes, stack.weights.global_scales
        overall = torch.ones(len(codes)) if overall is None else overall.reshape(len(codes))
        parts = {"weight": codes, "weight_scale": stack.weights.scales.view(_E4M3)}
        tensors |= _by_name(stack, parts | {"weight_scale_2": overall})
    config = {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4", "group_size": 16}
    return Layout(tensors, config, "ignore")


def _strategies(weights: QuantizedWeights) -> list[dict[str, Any]]:
    """Those that give its scales' shape. A small matrix fits several."""
    (_, rows, length), (_, down, across) = weights.shape, weights.scales.shape
    group, is_by_row = length // across, down == rows and weights.scales.dtype != torch.int32
    is_even = is_by_row and group * across == length and group.bit_count() == 1
    strategies: list[tuple[bool, dict[str, Any]]] = [
        (
            is_even and weights.scales.element_size() == 1,
            {"strategy": "group", "group_size": group},
        ),
        (is_by_row and across == 1, {"strategy": "channel"}),
        (is_even, {"strategy": "group", "group_size": group}),
        (down * across == 1, {"strategy": "tensor"}),
        (has_tiles(weights), {"strategy": "block", "block_structure": [TILE, TILE]}),
    ]
    return [strategy for fits, strategy in strategies if fits]


def _shared_strategy(stacks: list[Stack]) -> dict[str, Any]:
    first, *others = (_strategies(stack.weights) for stack in stacks)
    if shared := [each for each in first if all(each in other for other in others)]:
        return shared[0]
    raise NoLayoutError


def _in_words(zero_points: Tensor) -> Tensor:
    """Eight rows' nibbles in an int32."""
    padded = torch.nn.functional.pad(zero_points, (0, 0, 0, -zero_points.shape[1] % 8))
    shifts = torch.arange(0, 32, 4, device=padded.device)[:, None]
    return (
        torch.unflatten(padded, 1, (-1, 8)).long().bitwise_left_shift(shifts).sum(2).to(torch.int32)
    )


def _compressed(stack: Stack, strategy: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Its config group, without the targets, and its parts."""
    weights = stack.weights
    codes, scales, zero_points = weights.codes, weights.scales, weights.zero_points
    scheme = {"num_bits": 4, "type": "float", "symmetric": zero_points is None} | strategy
    inputs, is_mx = None, scales.dtype in (torch.uint8, _E8M0)
    if is_mx and scheme.get("group_size") == 32 and weights.format != "int4":
        scales, scheme["scale_dtype"] = scales.view(torch.uint8), "torch.uint8"
    elif is_mx:
        scales, is_mx = scales.view(_E8M0).float(), False
    if weights.format == "int4":
        layout, scheme["type"] = "pack-quantized", "int"
        shape = torch.tensor(weights.shape[1:]).expand(len(codes), 2)
        parts = {"weight_packed": codes.view(torch.int32), "weight_shape": shape}
        parts |= {} if zero_points is None else {"weight_zero_point": _in_words(zero_points)}
    elif weights.format == "mxfp4":
        layout, parts = "mxfp4-pack-quantized", {"weight_packed": codes}
    elif weights.format == "fp8":
        layout, scheme["num_bits"] = "mxfp8-quantized" if is_mx else "float-quantized", 8
        parts = {"weight": codes.view(_E4M3)}
        scales = scales[:, 0] if scheme["strategy"] == "tensor" else scales
        if stack.is_experts:  # vLLM runs FP8 experts only on tokens that it quantises
            inputs = scheme | {"dynamic": True}
            if inputs.pop("block_structure", None):
                inputs |= {"strategy": "group", "group_size": TILE}
            inputs |= {"strategy": "token"} if scheme["strategy"] == "channel" else {}
    else:
        raise NoLayoutError
    group = {"format": layout, "weights": scheme, "input_activations": inputs}
    return group, parts | {"weight_scale": scales}


def _compressed_tensors(stacks: list[Stack], own_names: dict[str, str]) -> Layout:
    tensors: dict[str, Tensor] = {}
    targets = defaultdict[tuple[bool, str], set[str]](set)
    experts = [stack for stack in stacks if stack.is_experts]
    of_experts = _shared_strategy(experts) if experts else {}
    for stack in stacks:
        strategy = of_experts if stack.is_experts else _shared_strategy([stack])
        group, parts = _compressed(stack, strategy)
        tensors |= _by_name(stack, parts)
        names = [_ALL_EXPERTS] if stack.is_experts else [stack.name, own_names[stack.name]]
        targets[stack.is_experts, json.dumps(group)] |= {n.removesuffix(".weight") for n in names}
    if sum(key[0] for key in targets) > 1:  # transformers would take the first for all
        raise NoLayoutError
    groups = [json.loads(text) | {"targets": sorted(names)} for (_, text), names in targets.items()]
    layout, *others = {group["format"] for group in groups}
    config = {
        "quant_method": "compressed-tensors",
        "format": "mixed-precision" if others else layout,
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
    }
    return Layout(tensors, config, "ignore")


def _choose(model: Any, weights: dict[str, QuantizedWeights], names: Names) -> Layout:
    config, packed = model.config.get_text_config(decoder=True), packed_in(model)
    formats = {each.format for each in weights.values()}
    if config.model_type == "gpt_oss" and formats == {"mxfp4"}:
        experts = list(filter(is_experts, model.modules()))
        is_usual = all(map(is_packed, experts)) and len(weights) == 2 * len(experts)
        if is_usual and not any(each.transposed for each in packed.values()):
            return _gpt_oss(weights)
    stacks, joined = stacks_of(model, weights, names)
    is_v4 = config.model_type == "deepseek_v4"
    in_fp4 = is_v4 and getattr(config, "expert_dtype", "fp4") == "fp4"
    if all(
        each.weights.format == "mxfp4" if in_fp4 and each.is_experts else has_tiles(each.weights)
        for each in stacks
    ):
        layout = _block_fp8(stacks, "scale" if is_v4 else "weight_scale_inv")
    elif formats == {"nvfp4"}:
        _require_one_global_scale(weights)
        layout = _modelopt(stacks)
    else:
        layout = _compressed_tensors(stacks, {names.saved(name): name for name in packed})
    layout.settings |= {JOINED: joined} if joined else {}
    layout.settings |= {} if all(each.is_known for each in stacks) else _STOP
    return layout


def layout_of(model: Any, weights: dict[str, QuantizedWeights], names: Names) -> Layout | None:
    """`weights` are those of each Packed, by its name. None if no layout holds them exactly."""
    try:
        return _choose(model, weights, names)
    except NoLayoutError:
        return None
