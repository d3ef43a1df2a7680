"""Paddle's MoE functions, for Paddle's tensors or any other that DLPack can share. No gradients.

Import them from here in place of `paddle.nn.functional`, `paddle.incubate.nn.functional` and
`paddle.distributed.models.moe.utils`.
"""

from __future__ import annotations

import importlib
import math
from collections.abc import Sequence
from typing import Any

import moekit
from moekit._core.kinds import is_known, kind_of
from moekit._core.types import Array, dtype_name
from moekit._ops.dispatch import run
from moekit._ops.places import LOST_ROW, combine_by, rows_to_slots, slots_to_rows

__all__ = [
    "_assign_pos",
    "_limit_by_capacity",
    "_number_count",
    "_prune_gate_by_capacity",
    "_random_routing",
    "fp8_quant_blockwise",
    "fused_act_dequant",
    "fused_weighted_swiglu_act_quant",
    "moe_permute",
    "moe_unpermute",
]


def _adopt(*tensors: Array) -> list[Array]:
    """A producer with nothing but DLPack cannot allocate results, so PyTorch stands in for it.
    Like Paddle's own operators, these take a tensor that needs a gradient, and give it none."""
    for tensor in tensors:
        if type(tensor).__module__.startswith("paddle.") and not is_known(tensor):
            raise TypeError(
                f"expected a tensor with data, got Paddle's {type(tensor).__name__}: "
                "moekit does not run in a static graph"
            )
    return [
        tensor
        if is_known(tensor) or not hasattr(tensor, "__dlpack__")
        else importlib.import_module("torch").from_dlpack(tensor)
        for tensor in (t if getattr(t, "stop_gradient", True) else t.detach() for t in tensors)
    ]


def _expect_dtype(name: str, tensor: Array, *allowed: str) -> None:
    if dtype_name(tensor.dtype) not in allowed:
        raise TypeError(f"{name}: expected {' or '.join(allowed)}, got {dtype_name(tensor.dtype)}")


def _expect_shape(name: str, tensor: Array, *shape: int) -> None:
    if tuple(tensor.shape) != shape:
        raise ValueError(f"{name}: expected shape {list(shape)}, got {list(tensor.shape)}")


def _cast(tensor: Array, dtype: Any) -> Array:
    return kind_of("tensor", tensor).cast(tensor, dtype)


def _on_cpu(tensor: Array) -> bool:
    return int(tensor.__dlpack_device__()[0]) in (1, 3)


def _skip_invalid(ids: Array, experts: int) -> Array:
    """To Paddle, any id out of range means no expert."""
    return ids.clip(-1, experts)


def _as_column(ids: Array, experts: int) -> Array:
    return _skip_invalid(ids.reshape((math.prod(ids.shape), 1)), experts)


def _check_counts(plan: moekit.Plan, row_map: Array, claimed: list[int] | None) -> None:
    counts, rows = plan.counts.tolist(), plan.slots.shape[0]
    if claimed is not None and counts != claimed:
        raise ValueError(f"tokens_per_expert: expected {counts}, got {claimed}")
    if int(plan.offsets[-1]) > rows:
        raise ValueError(
            f"override_buffer_size: expected at least {int(plan.offsets[-1])}, got {rows}"
        )
    if int(_cast(row_map >= 0, row_map.dtype).sum()) != sum(counts):
        raise ValueError("expert_routemap_topk: a token names one expert twice")


def _lose_repeats(plan: moekit.Plan, row_map: Array, ids: Array) -> Array:
    """The map has room for only one of a repeated id's rows, so such a token becomes NaN."""
    mapped = run("from_dense", {"dense": row_map, "ids": ids})[0]
    lost = _cast((mapped != plan.rows).any(1), row_map.dtype)[:, None]
    return row_map * (1 - lost) + lost * LOST_ROW


def moe_permute(
    hidden_states: Array,
    scale: Array | None,
    expert_routemap_topk: Array,
    expert_prob_topk: Array,
    num_experts: int,
    tokens_per_expert: Sequence[int],
    padding_alignment: int,
    do_gather: bool = True,
    using_ue8m0_scale: bool = False,
    return_expert_indices: bool = False,
    override_buffer_size: int = -1,
    name: str | None = None,
) -> tuple[Array, ...]:
    """Returns the rows, the expert-wise row map, the rows' probabilities and scales, and if asked
    their experts."""
    x, scale, ids, probs = _adopt(hidden_states, scale, expert_routemap_topk, expert_prob_topk)
    _expect_dtype("expert_prob_topk", probs, "float32")
    _expect_shape("expert_prob_topk", probs, *ids.shape)
    if scale is not None:
        _expect_dtype("scale", scale, "int32" if using_ue8m0_scale else "float32")
        _expect_shape(
            "scale", scale, x.shape[0], -(-x.shape[-1] // (512 if using_ue8m0_scale else 128))
        )
    if padding_alignment < 1:
        raise ValueError(f"padding_alignment: expected at least 1, got {padding_alignment}")
    claimed, count = None, override_buffer_size
    if count < 0:
        claimed = [int(n) for n in tokens_per_expert]
        count = sum(-(-max(n, 0) // padding_alignment) for n in claimed) * padding_alignment
    sizes = {"num_experts": num_experts, "align": padding_alignment, "rows": count}
    ids = _skip_invalid(ids, num_experts)
    plan = moekit.Plan(*run("plan_exactly", {"ids": ids} | sizes))
    dense = {"ids": ids, "values": plan.rows, "num_experts": num_experts, "dtype": "int32"}
    row_map = run("to_dense", dense)[0]
    if claimed is not None or _on_cpu(ids):  # a given buffer size is there to avoid this wait
        _check_counts(plan, row_map, claimed)
    else:
        row_map = _lose_repeats(plan, row_map, ids)
    kind = kind_of("hidden_states", x)
    rows, scales = (
        kind.empty(x, (0, x.shape[-1]), x.dtype),
        kind.empty(x, (0,), kind.dtype("float32")),
    )
    if do_gather and scale is None:
        rows = moekit.permute(x, plan)
    elif do_gather:  # moved as plain rows, padding gets scales of 0
        rows, scales = moekit.permute((x, scale), plan)[0], moekit.permute(scale, plan)
    results = rows, row_map, slots_to_rows(probs, plan.rows, plan.slots), scales
    return (*results, plan.row_experts()) if return_expert_indices else results


def moe_unpermute(
    hidden_states_unzipped: Array,
    zipped_expertwise_rowmap: Array,
    expert_routemap_topk: Array,
    token_prob_unzipped: Array,
    total_zipped_tokens: int,
    num_experts: int,
    using_mix_precision: bool = True,
    using_weighted_combine: bool = False,
    name: str | None = None,
    *,
    use_mix_precision: bool = True,
) -> tuple[Array, Array]:
    """Returns each token's rows, summed by ascending expert, and each slot's probability."""
    x, row_map, ids, probs = _adopt(
        hidden_states_unzipped, zipped_expertwise_rowmap, expert_routemap_topk, token_prob_unzipped
    )
    _expect_shape("zipped_expertwise_rowmap", row_map, total_zipped_tokens, num_experts)
    _expect_dtype("token_prob_unzipped", probs, "float32")
    if math.prod(probs.shape) != x.shape[0]:
        _expect_shape("token_prob_unzipped", probs, x.shape[0])
    kind = kind_of("hidden_states_unzipped", x)
    slots = kind.empty(x, (x.shape[0],), kind.dtype("int32"))  # a combine takes only its length
    ids = _skip_invalid(ids, num_experts)
    slot_probs = rows_to_slots(probs, run("from_dense", {"dense": row_map, "ids": ids})[0], slots)
    rows, weights = run("pack_row_map", {"row_map": row_map, "row_weights": probs})
    return combine_by(x, rows, slots, weights if using_weighted_combine else None), slot_probs


def fused_act_dequant(x: Array, x_scale: Array) -> Array:
    """Codes times scales, which are float32, or int32 holding four UE8M0 bytes each."""
    x, x_scale = _adopt(x, x_scale)
    _expect_dtype("x_scale", x_scale, "float32", "int32")
    return run("dequantize_flat", {"codes": x, "scales": x_scale})[0]


def _for_each_row(tile_scales: Array, rows: int, transposed: bool) -> Array:
    kind = kind_of("x", tile_scales)
    scales = kind.repeat(tile_scales, 128, int(transposed))
    if rows % 128 == 0:
        return scales
    return kind.contiguous(scales[:, :rows]) if transposed else scales[:rows]


def fp8_quant_blockwise(
    x: Array,
    epsilon: float = 0.0,
    input_transpose: bool = False,
    output_scale_transpose: bool = True,
    return_transpose_only: bool = False,
    using_pow2_scale: bool = True,
    using_ue8m0_scale: bool = False,
    quant_method: str = "1x128",
    output_type: str = "e4m3",
    name: str | None = None,
) -> tuple[Array, ...]:
    """Returns codes and scales; with `input_transpose`, then those of `x` transposed."""
    if quant_method not in ("1x128", "128x128"):
        raise ValueError(f"quant_method: expected '1x128' or '128x128', got {quant_method!r}")
    if output_type != "e4m3":
        raise ValueError(f"output_type: expected 'e4m3', got {output_type!r}")
    (x,) = _adopt(x)
    if len(x.shape) != 2:
        raise ValueError(f"x: expected two dimensions, got shape {list(x.shape)}")
    scale_format = (
        "ue8m0_packed" if using_ue8m0_scale else "float32_pow2" if using_pow2_scale else "float32"
    )
    block_rows = 1 if quant_method == "1x128" else 128
    options = {"x": x, "epsilon": epsilon, "scale_format": scale_format, "block_rows": block_rows}
    turns = (False,) if not input_transpose else (True,) if return_transpose_only else (False, True)
    results: list[Array] = []
    for turn in turns:
        layout = {"transpose": turn, "transpose_scales": output_scale_transpose}
        codes, scales = run("quantize_by_multiplier", options | layout)
        if using_ue8m0_scale and quant_method == "128x128":
            scales = _for_each_row(scales, codes.shape[0], output_scale_transpose)
        results += codes, scales
    return tuple(results)


def fused_weighted_swiglu_act_quant(
    x: Array, prob: Array | None = None, using_pow2_scaling: bool = False, name: str | None = None
) -> tuple[Array, Array]:
    """SwiGLU of each row's two halves, times its `prob`, as codes and float32 scales."""
    x, prob = _adopt(x, prob)
    arguments = {"x": x, "weights": prob, "power_of_two": using_pow2_scaling}
    codes, scales = run("swiglu_by_multiplier", arguments)
    return codes, scales


def _random_routing(topk_idx: Array, topk_value: Array, prob: Array, topk: int = 2) -> Array:
    if topk != 2:
        raise RuntimeError(f"topk: expected 2, got {topk}")
    return moekit.random_routing(*_adopt(topk_idx, topk_value, prob))


def _number_count(numbers: Array, upper_range: int) -> Array:
    (numbers,) = _adopt(numbers)
    return _cast(moekit.count(_as_column(numbers, upper_range), upper_range), numbers.dtype)


def _assign_pos(x: Array, cum_count: Array) -> Array:
    x, cum_count = _adopt(x, cum_count)
    ends = cum_count.tolist()
    plan = moekit.plan(_as_column(x, len(ends)), len(ends))
    if plan.ends.tolist() != ends:
        raise ValueError(f"cum_count: expected {plan.ends.tolist()}, got {ends}")
    return _cast(plan.slots[: ends[-1]], cum_count.dtype)


def _limit_by_capacity(expert_count: Array, capacity: Array, n_worker: int) -> Array:
    counts, capacity = _adopt(expert_count, capacity)
    experts = math.prod(capacity.shape)
    if math.prod(counts.shape) != n_worker * experts:
        _expect_shape("expert_count", counts, n_worker * experts)
    granted = moekit.share_capacity(counts.reshape((n_worker, experts)), capacity)
    return granted.reshape(tuple(counts.shape))


def _prune_gate_by_capacity(
    gate_idx: Array, expert_count: Array, n_expert: int, n_worker: int
) -> Array:
    ids, counts = _adopt(gate_idx, expert_count)
    experts = n_expert * n_worker
    return moekit.drop(_as_column(ids, experts), experts, counts).reshape(tuple(ids.shape))
