"""The experts in other libraries' GPU kernels, each with the weights repacked as it likes them."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import moekit
from moekit import QuantizedWeights
from moekit._cli.bench import humming

# Without these vLLM reports its usage, and finds its own address by probing one outside.
VLLM_OFFLINE = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
}
_FUSED_MOE, _MARLIN = "model_executor.layers.fused_moe", "model_executor.layers.quantization.utils"


class Peer(NamedTuple):
    layer: Callable[..., Tensor]
    """Of x, ids, weights and the two matrices."""
    matrices: tuple[Any, Any]
    version: str
    rounds: bool = False
    """Whether it rounds tokens to 8 bits."""


def _vllm(module: str) -> Any:
    os.environ.update(VLLM_OFFLINE)
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")  # away from the table
    return import_module(f"vllm.{module}")


def _triton(gate_up: Any, down: Any) -> Peer:
    """With the settings that vLLM finds for the card and the sizes, or else its defaults."""
    fused_experts, config = _vllm(f"{_FUSED_MOE}.fused_moe").fused_experts, None
    if isinstance(gate_up, QuantizedWeights):
        config = _vllm(f"{_FUSED_MOE}.config").fp8_w8a8_moe_quant_config(
            gate_up.scales, down.scales, block_shape=[128, 128]
        )
        gate_up, down = gate_up.codes, down.codes

    def layer(x: Tensor, ids: Tensor, weights: Tensor, *matrices: Tensor) -> Any:
        return fused_experts(x, *matrices, weights, ids, quant_config=config)

    return Peer(layer, (gate_up, down), _vllm("version").__version__, config is not None)


def _padded(matrices: QuantizedWeights, parts: int, outputs: int, inputs: int) -> list[Tensor]:
    """The codes and scales, with zeros added so that each part of a matrix has these sizes."""

    def pad(array: Tensor) -> Tensor:
        array = array.unflatten(1, (parts, -1))
        length = array.shape[3] * inputs // matrices.shape[2]
        sizes = 0, length - array.shape[3], 0, outputs - array.shape[2]
        return functional.pad(array, sizes).flatten(1, 2)

    return [pad(matrices.codes), pad(matrices.scales)]


def _marlin(gate_up: QuantizedWeights, down: QuantizedWeights) -> Peer:
    fused, ops = _vllm(f"{_FUSED_MOE}.experts.marlin_moe"), _vllm("_custom_ops")
    utils, fp4 = _vllm(f"{_MARLIN}.marlin_utils"), _vllm(f"{_MARLIN}.marlin_utils_fp4")
    types = _vllm("scalar_type").scalar_types
    # vLLM pads to Marlin's tiles too, as gpt-oss needs.
    hidden, width = (size + -size % 128 for size in down.shape[1:])
    first, first_scales = _padded(gate_up, 2, width, hidden)
    second, second_scales = _padded(down, 1, hidden, width)
    described = SimpleNamespace(
        params_dtype=torch.bfloat16,
        num_experts=len(first),
        hidden_size=hidden,
        intermediate_size_per_partition=width,
    )
    options = {"workspace": utils.marlin_make_workspace_new(first.device, 4)}
    repack = partial(fp4.prepare_moe_mxfp4_layer_for_marlin, described, first, second)
    scales = [first_scales, second_scales]
    if down.format == "mxfp4":
        first, second, *scales = repack(*scales, None, None)[:4]
    elif down.format == "int4":
        # Marlin orders all 4-bit codes alike, and this is the helper that has kept its signature.
        unused = [torch.ones_like(s, dtype=torch.uint8) for s in scales]
        first, second = repack(*unused, None, None)[:2]
        scales = [
            utils.marlin_moe_permute_scales(s.mT.contiguous(), 32 * s.shape[2], s.shape[1], 32)
            for s in scales
        ]
    else:
        stored = first, scales[0], gate_up.global_scales, second, scales[1], down.global_scales
        packed = fp4.prepare_nvfp4_moe_layer_for_marlin(described, *stored, True)
        (first, second), scales = packed[0::3], packed[1::3]
        options["global_scale1"], options["global_scale2"] = packed[2::3]
    kind = types.uint4b8 if down.format == "int4" else types.float4_e2m1f

    def add_slots(rows: Tensor, y: Tensor, *_: Any) -> Tensor:
        """As the engine does. The default is PyTorch's slower sum."""
        ops.moe_sum(rows, y)
        return y

    def layer(x: Tensor, ids: Tensor, weights: Tensor, *matrices: Tensor) -> Any:
        wide = x if x.shape[1] == hidden else functional.pad(x, (0, hidden - x.shape[1]))
        arguments = wide, *matrices, None, None, *scales, weights, ids, kind.id
        return fused.fused_marlin_moe(*arguments, moe_sum=add_slots, **options)[:, : x.shape[1]]

    return Peer(layer, (first, second), _vllm("version").__version__)


def _deep_gemm(gate_up: Any, down: Any) -> Peer:
    """Its contiguous grouped products, between moekit's own steps."""
    library = (
        import_module("deep_gemm") if find_spec("deep_gemm") else _vllm("third_party.deep_gemm")
    )
    library.set_pdl(True)  # early launches, as vLLM sets it
    align = library.get_mk_alignment_for_contiguous_layout()
    count, hidden, width = down.shape
    product, rounding = library.m_grouped_bf16_gemm_nt_contiguous, dict[str, Any]()
    if isinstance(gate_up, QuantizedWeights):
        product = library.m_grouped_fp8_gemm_nt_contiguous
        rounding = {"scale_format": "float32", "column_major": True}
        gate_up, down = (gate_up.codes, gate_up.scales), (down.codes, down.scales)

    def layer(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Any, down: Any) -> Any:
        plan = moekit.plan(ids, count, align)
        row_experts = plan.row_experts()
        first, second = (x.new_empty(len(row_experts), length) for length in (2 * width, hidden))
        product(moekit.permute(x, plan, **rounding), gate_up, first, row_experts)
        product(moekit.activate(first, **rounding), down, second, row_experts)
        return moekit.combine(second, plan, weights)

    return Peer(layer, (gate_up, down), library.__version__, bool(rounding))


def _sonic(gate_up: Tensor, down: Tensor) -> Peer:
    """Its top-k layer after the router. The public call for given routes allows for any k."""
    library, steps = import_module("sonicmoe"), import_module("sonicmoe.functional")
    count, swiglu = len(down), steps.ActivationType.SWIGLU

    def layer(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Any:
        (tokens, top_k), slots = ids.shape, ids.numel()
        counts, offsets, *orders = map(ids.new_empty, (count, count + 1, slots, slots, slots))
        steps.TC_topk_router_metadata_triton(ids, count, counts, offsets, *orders)
        routes, infers = (top_k, *orders, None, False, swiglu), not torch.is_grad_enabled()
        rows = steps._UpProjection.apply(x, gate_up, None, offsets, slots, *routes, infers, False)
        return steps._DownProjection.apply(*rows, down, None, weights, offsets, tokens, *routes)

    interleaved = gate_up.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
    return Peer(layer, (interleaved.permute(1, 2, 0), down.permute(1, 2, 0)), library.__version__)


def _humming(layer: Callable[..., Tensor], rounds: bool, gate_up: Any, down: Any) -> Peer:
    matrices = humming.repack(gate_up, rounds), humming.repack(down, rounds)
    version = import_module("humming").__version__
    return Peer(partial(layer, rounds=rounds), matrices, version, rounds)


class _Entry(NamedTuple):
    make: Callable[[Any, Any], Peer]
    packages: tuple[str, ...]
    """Any of them will do."""
    forms: tuple[str, ...]
    trains: bool = False


PEERS = {
    "vLLM Triton": _Entry(_triton, ("vllm",), ("bfloat16", "fp8")),
    "vLLM Marlin": _Entry(_marlin, ("vllm",), ("mxfp4", "nvfp4", "int4")),
    "DeepGEMM": _Entry(_deep_gemm, ("deep_gemm", "vllm"), ("bfloat16", "fp8")),
    "SonicMoE": _Entry(_sonic, ("sonicmoe",), ("bfloat16",), trains=True),
} | {
    f"Humming {layer.__name__}{' 8-bit' * rounds}": _Entry(
        partial(_humming, layer, rounds),
        ("humming",),
        ("fp8", "mxfp4", "int4") if rounds else ("fp8", "mxfp4", "nvfp4", "int4"),
    )
    for rounds in (False, True)
    for layer in (humming.indexed, humming.grouped)
}


def leave_out(name: str, error: Exception) -> None:
    """Each runs on some cards and sizes only, and says so in its own way."""
    reason = f"{type(error).__name__}: {error}".partition("\n")[0]
    print(f"moekit bench: {name} is left out: {reason}", file=sys.stderr)


def installed(form: str, matrices: list[Any], trains: bool) -> dict[str, Peer]:
    peers = {}
    for name, entry in PEERS.items():
        if form in entry.forms and entry.trains >= trains and any(map(find_spec, entry.packages)):
            try:
                peers[name] = entry.make(*matrices)
            except Exception as error:
                leave_out(name, error)
    return peers
