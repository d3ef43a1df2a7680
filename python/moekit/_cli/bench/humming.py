"""Humming's products between moekit's steps, with the settings that its own heuristics choose."""

from __future__ import annotations

import json
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

import moekit
from moekit import QuantizedWeights

_WEIGHTS: dict[str, dict[str, Any]] = {
    "fp8": {"dtype": "float8e4m3", "group_size": 128, "group_size_n": 128},
    "mxfp4": {"dtype": "float4e2m1", "scale_dtype": "float8e8m0", "group_size": 32},
    "nvfp4": {
        "dtype": "float4e2m1",
        "scale_dtype": "float8e4m3",
        "group_size": 16,
        "scale_2_type": "tensor",
    },
    "int4": {"dtype": "uint4", "group_size": 32},
}
_SWIGLU = {
    "activation_type": "binary_split",
    "activation_impl": "__fdividef(a, 1.f + __expf(-a)) * b",
}


def repack(matrices: QuantizedWeights, rounds: bool) -> Any:
    """A HummingLayer, padded as vLLM pads it. Only FP8's tiles ask for tokens in groups."""
    count, outputs, inputs = matrices.shape
    group = 128 if matrices.format == "fp8" else 0
    with matrices.codes.device:
        product = import_module("humming.layer").HummingLayer(
            outputs,
            inputs,
            weight_config=dict(_WEIGHTS[matrices.format]),
            input_config={"dtype": "float8e4m3", "group_size": group} if rounds else None,
            pad_n_to_multiple=256,
            pad_k_to_multiple=128,
            num_experts=count,
            torch_dtype=torch.bfloat16,
        )
    scales = matrices.scales
    parts = {
        "weight": matrices.codes.view(torch.int32),
        "weight_scale": scales.view(product.weight_scale.dtype) if scales.itemsize == 1 else scales,
    }
    if matrices.global_scales is not None:
        parts["weight_scale_2"] = matrices.global_scales
    product.load_from_tensors(parts)
    product.transform()
    return product


@cache
def _settings(config: Any, kind: str, rows: int) -> tuple[int, dict[str, Any]]:
    """The rows in a block, and the keywords of a product."""
    tuning = import_module("humming.tune").get_heuristics_config(config, rows, gemm_type=kind)
    return tuning["block_shape"][0], {
        "compute_config": json.dumps({"gemm_type": kind}),
        "tuning_config": json.dumps(tuning),
        "valid_shape_m": rows,
    }


def _rounded(product: Any, rows: Tensor, **options: Any) -> dict[str, Any]:
    """By its own kernel, which activates or permutes on the way."""
    process = import_module("humming.forward").may_process_input
    codes, by_group, by_token = process(product.humming_config, rows, **options)
    return {"inputs": codes, "input_scale": by_token if by_group is None else by_group}


def _activated(down: Any, rows: Tensor, rounds: bool) -> dict[str, Any]:
    return _rounded(down, rows, **_SWIGLU) if rounds else {"inputs": moekit.activate(rows)}


@cache
def _in_order(shape: torch.Size, device: torch.device) -> moekit.Plan:
    return moekit.plan(torch.zeros(shape, dtype=torch.int32, device=device), 1)


def indexed(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Any, down: Any, rounds: bool) -> Any:
    """Each product reads and writes its rows in the order of the slots. vLLM's default."""

    @cache
    def places(block: int) -> dict[str, Tensor]:
        plan = moekit.plan(ids, down.num_experts, block)
        return {
            "sorted_ids": plan.slots,
            "expert_ids": plan.block_experts(block),
            "num_tokens_padded": plan.offsets[-1:],
        }

    def settings(product: Any) -> dict[str, Any]:
        block, keywords = _settings(product.humming_config, "indexed", ids.numel())
        return keywords | places(block)

    rows = gate_up(x, top_k=ids.shape[1], **settings(gate_up))
    rows = down(**_activated(down, rows, rounds), **settings(down))
    return moekit.combine(rows, _in_order(ids.shape, ids.device), weights)


def grouped(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Any, down: Any, rounds: bool) -> Any:
    """On permuted rows, which is faster for long runs."""
    plan = moekit.plan(ids, down.num_experts)

    def multiply(product: Any, given: dict[str, Any]) -> Any:
        _, keywords = _settings(product.humming_config, "grouped_contiguous", ids.numel())
        return product(**given, **keywords, expert_layout=plan.offsets)

    if rounds:
        rows = multiply(gate_up, _rounded(gate_up, x, layout="scatter", scatter_idx=plan.rows))
    else:
        rows = multiply(gate_up, {"inputs": moekit.permute(x, plan)})
    return moekit.combine(multiply(down, _activated(down, rows, rounds)), plan, weights)
