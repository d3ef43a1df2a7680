"""The quantised layouts that vLLM loads: each one's config, and a matrix's tensors in it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from checkpoints import AWQ_ORDER, words

import moekit

LINEARS = ["self_attn." + name + "_proj" for name in "qkvo"] + ["mlp.gate"]
FLOAT_LAYERS = ["lm_head", *(f"model.layers.{n}.{m}" for n in (0, 1) for m in LINEARS)]


class Scheme(NamedTuple):
    config: dict
    pack: Callable
    """From a matrix to its tensors by name, and the values that they stand for."""


def _rounded(matrix, *format, **options):
    weights = moekit.quantize_weights(matrix[None], *format, **options)
    return weights, weights.dequantize(torch.float32)[0]


def floats(format, group=None, codes="weight", scales="weight_scale", shape=None, inputs=False):
    def pack(matrix):
        weights, values = _rounded(matrix, format, group)
        parts = {codes: weights.codes[0], scales: weights.scales[0]}
        if shape is not None:
            parts[scales] = parts[scales].view(shape)
        return parts | ({"input_scale": torch.tensor(0.05)} if inputs else {}), values

    return pack


def nvfp4(matrix, inputs="input_scale"):
    weights, values = _rounded(matrix, "nvfp4")
    parts = {"weight": weights.codes[0], "weight_scale": weights.scales[0]}
    parts["weight_scale_2"] = weights.global_scales[0]
    return parts | ({inputs: torch.tensor(0.01)} if inputs else {}), values


def compressed_nvfp4(matrix):
    parts, values = nvfp4(matrix, None)
    parts["weight_global_scale"] = 1 / parts.pop("weight_scale_2").view(1)
    parts["weight_packed"] = parts.pop("weight")
    return parts | {"input_global_scale": torch.tensor([100.0])}, values


def _integers(matrix, group, has_zero_points):
    """Codes a value each, zero points, scales, and the weights. All are [outputs, ...]."""
    weights, values = _rounded(matrix, "int4", group, zero_points=has_zero_points)
    codes = torch.stack([weights.codes[0] & 15, weights.codes[0] >> 4], -1).flatten(-2)
    scales = weights.scales[0]
    zeros = weights.zero_points[0] if has_zero_points else torch.full(scales.shape, 8)
    return codes, zeros.long(), scales, values


def compressed_int4(matrix, group=32, has_zero_points=False):
    codes, zeros, scales, values = _integers(matrix, group, has_zero_points)
    parts = {"weight_packed": words(codes, 4), "weight_scale": scales}
    parts["weight_shape"] = torch.tensor(matrix.shape)
    return parts | ({"weight_zero_point": words(zeros.T, 4).T} if has_zero_points else {}), values


def gptq(matrix, group=128, has_zero_points=False, lowered=1):
    codes, zeros, scales, values = _integers(matrix, group, has_zero_points)
    parts = {"qweight": words(codes, 4).T, "qzeros": words(zeros.T - lowered & 15, 4)}
    order = torch.arange(matrix.shape[1]) // (matrix.shape[1] // scales.shape[1])
    return parts | {"scales": scales.T.half(), "g_idx": order.int()}, values


def awq(matrix, group=128, names=("qweight", "qzeros", "scales"), signed=False):
    codes, zeros, scales, values = _integers(matrix, group, not signed)
    codes, zeros = (words(each.T ^ 8 * signed, 4, AWQ_ORDER) for each in (codes, zeros))
    return dict(zip(names, (codes, zeros, scales.T.half()), strict=True)), values


def compressed(layout, inputs=None, **weights):
    group = {"targets": ["Linear"], "weights": {"symmetric": True, **weights}}
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "config_groups": {"group_0": group | {"input_activations": inputs}},
        "ignore": ["lm_head", "re:.*self_attn.*", r"re:.*mlp\.gate$"],
    }


def integers(inputs=None, **changes):
    scheme = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
    return compressed("pack-quantized", inputs, **scheme | changes)


def modelopt(algorithm, **more):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": FLOAT_LAYERS, **more}


def quark(weight, inputs=None):
    return {
        "quant_method": "quark",
        "export": {"kv_cache_group": [], "pack_method": "reorder"},
        "global_quant_config": {"weight": weight, "input_tensors": inputs},
        "layer_quant_config": {},
        "layer_type_quant_config": {},
        "exclude": FLOAT_LAYERS,
    }


E4M3, E2M1 = ({"num_bits": bits, "type": "float"} for bits in (8, 4))
MX = {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
NV = E2M1 | {"strategy": "tensor_group", "group_size": 16}
BY_TOKEN = E4M3 | {"strategy": "token", "dynamic": True}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "ignored_layers": FLOAT_LAYERS}
BLOCK_FP8 = FP8 | {"weight_block_size": [128, 128]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
GPTQ["dynamic"] = {r"-:.*self_attn.*": {}, r"-:.*mlp\.gate$": {}}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
AWQ["modules_to_not_convert"] = ["self_attn", "mlp.gate"]
QUARK_FP8 = {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_dynamic": False}
QUARK_ROWS = QUARK_FP8 | {"qscheme": "per_channel"}
QUARK_MX = {"qscheme": "per_group", "group_size": 32, "scale_format": "e8m0", "is_dynamic": False}
QUARK_NV = {"dtype": "fp4", "qscheme": "per_group", "group_size": 16, "is_dynamic": False}
QUARK_INT = {"qscheme": "per_group", "group_size": 32, "is_dynamic": False}
DYNAMIC, OF_QUARK = {"is_dynamic": True}, ("weight", "weight_zero_point", "weight_scale")

SCHEMES = {
    "fp8": Scheme(BLOCK_FP8, floats("fp8", scales="weight_scale_inv")),
    "fp8-tensor": Scheme(
        FP8 | {"activation_scheme": "static"}, floats("fp8", "tensor", shape=(), inputs=True)
    ),
    "mxfp4": Scheme({"quant_method": "mxfp4"}, floats("mxfp4")),
    "compressed-fp8": Scheme(
        compressed(
            "float-quantized",
            E4M3 | {"strategy": "group", "group_size": 128, "dynamic": True},
            **E4M3 | {"strategy": "block", "block_structure": [128, 128]},
        ),
        floats("fp8"),
    ),
    "compressed-fp8-row": Scheme(
        compressed("float-quantized", BY_TOKEN, **E4M3, strategy="channel"), floats("fp8", "row")
    ),
    "compressed-fp8-tensor": Scheme(
        compressed("float-quantized", E4M3 | {"strategy": "tensor"}, **E4M3, strategy="tensor"),
        floats("fp8", "tensor", shape=(1,), inputs=True),
    ),
    "compressed-mxfp8": Scheme(
        compressed("mxfp8-quantized", E4M3 | MX | {"dynamic": True}, **E4M3, **MX),
        floats("fp8", 32),
    ),
    "compressed-mxfp4": Scheme(
        compressed("mxfp4-pack-quantized", **E2M1, **MX), floats("mxfp4", codes="weight_packed")
    ),
    "compressed-nvfp4": Scheme(
        compressed("nvfp4-pack-quantized", NV | {"dynamic": "local"}, **NV), compressed_nvfp4
    ),
    "compressed-int4": Scheme(integers(), compressed_int4),
    "compressed-int4-zeros": Scheme(
        integers(symmetric=False), partial(compressed_int4, has_zero_points=True)
    ),
    "compressed-int4-row": Scheme(
        integers(strategy="channel", group_size=None), partial(compressed_int4, group="row")
    ),
    "compressed-w4a8": Scheme(
        integers(BY_TOKEN, group_size=128), partial(compressed_int4, group=128)
    ),
    "modelopt-fp8": Scheme(modelopt("FP8"), floats("fp8", "tensor", shape=(), inputs=True)),
    "modelopt-mxfp8": Scheme(modelopt("MXFP8"), floats("fp8", 32)),
    "modelopt-nvfp4": Scheme(modelopt("NVFP4", group_size=16), nvfp4),
    "gptq": Scheme(GPTQ, gptq),
    "gptq-row": Scheme(GPTQ | {"group_size": -1}, partial(gptq, group="row")),
    "awq": Scheme(AWQ, awq),
    "quark-fp8-row": Scheme(
        quark(QUARK_ROWS, QUARK_ROWS | DYNAMIC), floats("fp8", "row", shape=(-1,))
    ),
    "quark-mxfp8": Scheme(
        quark(*(QUARK_MX | {"dtype": "fp8_e4m3"} | more for more in ({}, DYNAMIC))),
        floats("fp8", 32),
    ),
    "quark-mxfp4": Scheme(quark(QUARK_MX | {"dtype": "fp4"}), floats("mxfp4")),
    "quark-nvfp4": Scheme(
        quark([QUARK_NV, QUARK_FP8], [QUARK_NV | DYNAMIC, QUARK_FP8]),
        partial(nvfp4, inputs="input_scale_2"),
    ),
    "quark-int4": Scheme(
        quark(QUARK_INT | {"dtype": "int4", "symmetric": True}),
        partial(awq, group=32, names=OF_QUARK, signed=True),
    ),
    "quark-uint4": Scheme(
        quark(QUARK_INT | {"dtype": "uint4", "symmetric": False}),
        partial(awq, group=32, names=OF_QUARK),
    ),
}
