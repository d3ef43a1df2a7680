"""What each of vLLM's methods stores, in moekit's terms."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moekit._checkpoints import integers
from moekit._checkpoints.matrices import SMALLEST_GROUP
from moekit._checkpoints.schemes import TILE, Scheme
from moekit._ops.weights import Format, QuantizedWeights, quantize_weights
from moekit.compat._vllm.support import Unsupported

Reader = Callable[[Tensor], Tensor]
Rounding = Callable[[Tensor], QuantizedWeights]


class Storage(NamedTuple):
    format: Format | None = None
    names: Mapping[str, str] = MappingProxyType({"codes": "weight"})
    """Of the parameter for each part of `QuantizedWeights`, after "w13_" or "w2_"."""
    multiple: int = 1
    """That the sizes on a rank must be."""
    readers: Mapping[str, Reader] = MappingProxyType({})
    """From a checkpoint's tensor to the library's layout, by part."""
    group: int | None = None
    """How many integers share a scale in the checkpoint, unless a whole row does."""
    rounding: Rounding | None = None
    """Where vLLM is to quantise a checkpoint of floats."""


def _floats(format: Format, multiple: int, **names: str) -> Storage:
    return Storage(format, {"codes": "weight", "scales": "weight_scale"} | names, multiple)


def _fp8(stock: Any) -> Storage:
    block = tuple(getattr(stock, "weight_block_size", None) or ())
    if block not in ((), TILE):
        raise Unsupported(f"its FP8 scales are for blocks of {block[0]} x {block[1]}")
    scales = getattr(stock, "weight_scale_name", "weight_scale")
    return _floats("fp8", TILE[0] if block else 1, scales=scales)


def _rounded_to_fp8(stock: Any, multiple: int, group: Any) -> Storage:
    if getattr(stock, "requantization_source", None) is not None:
        raise Unsupported("its quantised weights are to be quantised again")
    rounding = partial(quantize_weights, format="fp8", group=group)
    return _floats("fp8", multiple)._replace(rounding=rounding)


def _nvfp4(stock: Any) -> Storage:
    if getattr(stock, "csf_scales", False):
        raise Unsupported("its scales stay compressed")
    return _floats("nvfp4", 16, global_scales="weight_scale_2")


def _integers(bits: int, group: int | None, is_reordered: bool, **parts: Any) -> Storage:
    """`parts` are pairs of a name and a reader."""
    group = None if group == -1 else group
    if bits != 4:
        raise Unsupported(f"its integer weights have {bits} bits")
    if group and is_reordered:
        raise Unsupported("its groups are in the activations' order")
    if group and group % SMALLEST_GROUP:
        raise Unsupported(f"its integer weights have groups of {group}")
    names, readers = ({part: pair[i] for part, pair in parts.items() if pair} for i in (0, 1))
    return Storage("int4", names, SMALLEST_GROUP, readers, group)


def _in_bytes(words: Tensor) -> Tensor:
    return words.contiguous().view(torch.uint8)


def _transposed(tensor: Tensor) -> Tensor:
    return tensor.mT


def _compressed(scheme: Any) -> Storage:
    zero_points = "weight_zero_point", partial(integers.down_the_rows, 4)
    return _integers(
        scheme.num_bits,
        scheme.group_size,
        scheme.actorder in ("group", "dynamic"),
        codes=("weight_packed", _in_bytes),
        scales=("weight_scale", torch.detach),
        zero_points=None if scheme.symmetric else zero_points,
    )


def _gptq(config: Any, has_zero_points: bool) -> Storage:
    is_lowered = Scheme(config.full_config).lowers_zero_points
    zero_points = "qzeros", partial(integers.gptq_zero_points, 4, is_lowered)
    return _integers(
        config.weight_bits,
        config.group_size,
        getattr(config, "desc_act", config.full_config.get("desc_act", False)),
        codes=("qweight", lambda words: _in_bytes(words.mT)),
        scales=("scales", _transposed),
        zero_points=zero_points if has_zero_points else None,
    )


def _awq(config: Any, has_zero_points: bool) -> Storage:
    return _integers(
        config.weight_bits,
        config.group_size,
        False,
        codes=("qweight", integers.awq_codes),
        scales=("scales", _transposed),
        zero_points=("qzeros", integers.awq_values) if has_zero_points else None,
    )


def _quark_integers(stock: Any) -> Storage:
    """AWQ's layout, in which symmetric codes are signed."""
    if not stock.pack_reorder:
        raise Unsupported("its integers are not in Quark's usual order")
    signs = 0x88 if stock.is_symmetric else 0
    return _integers(
        4,
        stock.group_size,
        False,
        codes=("weight", lambda words: integers.awq_codes(words) ^ signs),
        scales=("weight_scale", _transposed),
        zero_points=None if signs else ("weight_zero_point", integers.awq_values),
    )


def _storage(stock: Any) -> Storage:
    # By exact name: a subclass may store something else, and versions differ in which exist.
    config: Any = getattr(stock, "quant_config", None)
    match type(stock).__name__.removesuffix("MoEMethod").removesuffix("FusedMoE"):
        case "UnquantizedFused":
            return Storage()
        case "Fp8" | "CompressedTensorsW8A8Fp8" | "ModelOptFp8" | "QuarkW8A8Fp8":
            return _fp8(stock)
        case "CompressedTensorsW8A8Mxfp8" | "ModelOptMxFp8" | "QuarkW8A8Mxfp8" | "INCMxfp8":
            return _floats("fp8", 32)
        case "Fp8PerTensorOnline" | "Fp8PtpcOnline":  # a scale for each row costs no more
            return _rounded_to_fp8(stock, 1, "row")
        case "Fp8PerBlockOnline":
            return _rounded_to_fp8(stock, TILE[0], None)
        case "Mxfp8Online":
            return _rounded_to_fp8(stock, 32, 32)
        case "Mxfp4" | "GptOssMxfp4":
            return _floats("mxfp4", 32)
        case "QuarkOCP_MX_" if stock.weight_dtype == "mxfp4":
            return _floats("mxfp4", 32)
        case (
            "CompressedTensorsW4A4Mxfp4" | "CompressedTensorsW4A8Mxfp4" | "PackedMxfp4" | "INCMxfp4"
        ):
            return _floats("mxfp4", 32, codes="weight_packed")
        case "ModelOptNvFp4" | "QuarkNvfp4":
            return _nvfp4(stock)
        case "CompressedTensorsW4A4Nvfp4":
            named = _floats("nvfp4", 16, codes="weight_packed", global_scales="weight_global_scale")
            return named._replace(readers={"global_scales": lambda inverse: 1 / inverse.float()})
        case "CompressedTensorsWNA16" | "CompressedTensorsWNA16Marlin" | "CompressedTensorsW4A8Fp8":
            return _compressed(stock.weight_quant)
        case "AutoGPTQ":
            return _gptq(config, not config.is_sym)
        case "AutoAWQ":
            return _awq(config, config.zero_point)
        case "MoeWNA16Method":
            return (_gptq if config.linear_quant_method == "gptq" else _awq)(config, config.has_zp)
        case "QuarkW4A16Int4":
            return _quark_integers(stock)
    raise Unsupported(f"its weights are stored by {type(stock).__name__}")


def storage_of(layer: Any, stock: Any) -> Storage:
    """`stock` is the method that vLLM chose."""
    storage, moe, name = _storage(stock), layer.moe_config, type(stock).__name__
    # Its loader knows the others by the name of the layer's method, which would be moekit's.
    is_gpt_oss = type(layer).__name__ == "GptOssRoutedExperts"
    if is_gpt_oss and storage.format and name not in ("Mxfp4MoEMethod", "GptOssMxfp4MoEMethod"):
        raise Unsupported(f"gpt-oss's weights are stored by {name}")
    sizes = moe.hidden_dim, moe.intermediate_size_per_partition
    if any(size % storage.multiple for size in sizes):
        raise Unsupported(
            f"its sizes on this rank, {sizes}, are no multiples of {storage.multiple}"
        )
    return storage
