"""A layer's parameters, in the library's layout from the start.

Each tensor is rearranged as it is loaded, and nothing afterwards. So whatever reloads, offloads or
saves parameters finds them as the kernels read them.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor

import moekit
from moekit._checkpoints.matrices import common_group
from moekit._ops.weights import Matrices
from moekit.compat._vllm.storage import Reader, Rounding, Storage

PREFIXES = "w13_", "w2_"


def names_of(storage: Storage) -> set[str]:
    return {prefix + name for prefix in PREFIXES for name in storage.names.values()}


def _load_by(change: Callable[[Tensor, str, int], Tensor], parameter: Any, layer: Any) -> None:
    """vLLM's loader still finds the expert's place and this rank's share."""

    @wraps(layer.weight_loader)
    def load(
        param: Any,
        loaded_weight: Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> Any:
        if layer._map_global_expert_id_to_local_expert_id(expert_id) != -1:
            loaded_weight = change(loaded_weight.to(layer.moe_config.device), shard_id, expert_id)
        place = weight_name, shard_id, expert_id
        return layer.weight_loader(param, loaded_weight, *place, return_success)

    parameter.weight_loader = load


def _load_through(read: Reader, parameter: Any, layer: Any) -> None:
    _load_by(lambda tensor, *_: read(tensor), parameter, layer)


def _shape(layer: Any, prefix: str) -> tuple[int, int]:
    """Of this rank's share of an expert."""
    moe = layer.moe_config
    hidden, width = moe.hidden_dim, moe.intermediate_size_per_partition
    return (width * (1 + moe.is_act_and_mul), hidden) if prefix == "w13_" else (hidden, width)


def _repeating(read: Reader, times: int, count: int) -> Reader:
    return lambda tensor: read(tensor).repeat_interleave(times, -1)[..., :count]


def _lay_out_integers(layer: Any, storage: Storage, prefix: str) -> None:
    """Where a rank's share of a row would cut a group, the groups get smaller."""
    rows, length = _shape(layer, prefix)
    whole = length if prefix == "w13_" else layer.moe_config.intermediate_size
    group = common_group((1, storage.group), length) if storage.group else length
    for part, name in storage.names.items():
        parameter, read = getattr(layer, prefix + name), storage.readers[part]
        dtype = layer.params_dtype if part == "scales" else torch.uint8
        across = length // (2 if part == "codes" else group)
        parameter.data = parameter.new_zeros(len(parameter), rows, across, dtype=dtype)
        parameter.is_transposed = False
        parameter.quant_method = "group" if storage.group else "channel"
        if part != "codes" and storage.group:
            read = _repeating(read, storage.group // group, whole // group)
        _load_through(read, parameter, layer)


def _round(layer: Any, rounding: Rounding, prefix: str, matrices: Tensor, *place: Any) -> Any:
    """Loads the scales, and gives the codes."""
    weights = rounding(matrices.reshape(-1, *matrices.shape[-2:]))
    codes, scales = (t if matrices.ndim == 3 else t[0] for t in (weights.codes, weights.scales))
    layer.weight_loader(getattr(layer, f"{prefix}weight_scale"), scales, "weight_scale", *place)
    return codes


def make_rounded(layer: Any, rounding: Rounding, is_by_row: bool) -> None:
    """In place of vLLM's method, which would hold a layer's floats until all had come."""
    count = layer.moe_config.num_local_experts
    for prefix in PREFIXES:
        shape = count, *_shape(layer, prefix)
        like = rounding(torch.empty(shape, dtype=layer.params_dtype, device="meta"))
        parts = {"weight": like.codes, "weight_scale": like.scales}
        if layer.moe_config.has_bias:
            parts["bias"] = torch.empty(shape[:2], dtype=layer.params_dtype, device="meta")
        for name, part in parts.items():
            parameter: Any = torch.nn.Parameter(torch.zeros(part.shape, dtype=part.dtype), False)
            parameter.quant_method = "channel" if is_by_row else "block"
            parameter.weight_loader = layer.weight_loader
            layer.register_parameter(prefix + name, parameter)
        _load_by(partial(_round, layer, rounding, prefix), getattr(layer, f"{prefix}weight"), layer)


def lay_out(layer: Any, storage: Storage) -> None:
    """Changes those that vLLM's method has made."""
    for prefix in PREFIXES:
        if storage.format == "int4":
            _lay_out_integers(layer, storage, prefix)
        else:
            for part, read in storage.readers.items():
                _load_through(read, getattr(layer, prefix + storage.names[part]), layer)


def matrices_of(layer: Any, storage: Storage, prefix: str, halves: bool) -> Matrices:
    parts = {part: getattr(layer, prefix + name).data for part, name in storage.names.items()}
    if storage.format is None:
        return parts["codes"]
    if parts["scales"].ndim < 3:  # for each matrix or row
        parts["scales"] = parts["scales"].view(len(parts["codes"]), -1, 1)
    if "global_scales" in parts:
        parts["global_scales"] = parts["global_scales"].view(len(parts["codes"]), -1).squeeze(1)
    return moekit.QuantizedWeights(storage.format, **parts, halves=halves)


def bias_of(layer: Any, prefix: str) -> Tensor | None:
    """GPTQ's method makes biases in case the checkpoint has some."""
    name = prefix + "bias"
    is_used = layer.moe_config.has_bias or name in getattr(layer, "_loaded_expert_biases", ())
    return getattr(layer, name, None) if is_used else None
