"""The experts themselves."""

from __future__ import annotations

from typing import Any

from moekit._core.types import Array, Rows, dtype_name, split_rows
from moekit._ops.activation import Activation
from moekit._ops.cache import ExpertCache, number_of
from moekit._ops.dispatch import defaults_of, run
from moekit._ops.weights import Lora, Matrices, spell_out


def grouped_mm(
    rows: Rows,
    matrices: Matrices,
    offsets: Array | None,
    *,
    bias: Array | None = None,
    transposed: bool = False,
    batch_invariant: bool = False,
    out: Array | None = None,
    quantize_tokens: bool = False,
    dtype: Any = None,
) -> Array:
    """Each expert's `rows` [R, K] times its matrix in `matrices` [E, N, K], plus `bias` [E, N].

    `offsets` [E + 1] are a plan's or a handle's, or None if one expert has all rows. Rows of no
    expert are not read, and give zeros.
    The matrices, `transposed` ([E, K, N]), `batch_invariant` and `quantize_tokens` are as in
    `expert_ffn`, and FP8 rows and `dtype` as in `experts`.
    """
    rows, row_scales = split_rows("rows", rows)
    arguments = {
        "rows": rows, "row_scales": row_scales, "offsets": offsets, "dtype": dtype_name(dtype),
        "matrices": matrices, "bias": bias, "transposed": transposed,
        "batch_invariant": batch_invariant, "quantize_tokens": quantize_tokens,
    }  # fmt: skip
    return run("grouped_mm", spell_out(arguments), None if out is None else (out,))[0]


def experts(
    rows: Rows,
    offsets: Array | None,
    gate_up: Matrices,
    down: Matrices,
    activation: Activation = "swiglu",
    *,
    up: Matrices | None = None,
    gate_up_bias: Array | None = None,
    down_bias: Array | None = None,
    transposed: bool = False,
    interleaved: bool = False,
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    up_limit: float | None = None,
    batch_invariant: bool = False,
    out: Array | None = None,
    quantize_tokens: bool = False,
    dtype: Any = None,
    gate_up_lora: Lora | None = None,
    down_lora: Lora | None = None,
) -> Array:
    """Runs `rows` [R, H], as from `permute` or `dispatch`, through their experts.

    `offsets` [E + 1] are a plan's or a handle's, or None if one expert has all rows. Rows of no
    expert are not read, and give zeros.
    The other arguments are `expert_ffn`'s, and `out` may be `rows`.

    FP8 rows, the pair (codes, scales), count as decoded to `dtype`, which the result has too. By
    default that is gate_up's or, if it is quantised, bfloat16 (float32 in NumPy).
    """
    rows, row_scales = split_rows("rows", rows)
    arguments = {
        "rows": rows, "row_scales": row_scales, "offsets": offsets, "dtype": dtype_name(dtype),
        "gate_up": gate_up, "up": up, "down": down, "transposed": transposed,
        "gate_up_bias": gate_up_bias, "down_bias": down_bias,
        "activation": activation, "interleaved": interleaved,
        "limit": limit, "up_limit": up_limit, "alpha": alpha, "up_offset": up_offset,
        "batch_invariant": batch_invariant, "quantize_tokens": quantize_tokens,
        "gate_up_lora": gate_up_lora, "down_lora": down_lora,
    }  # fmt: skip
    return run("experts", spell_out(arguments), None if out is None else (out,))[0]


def expert_ffn(
    x: Array,
    ids: Array,
    weights: Array | None,
    gate_up: Matrices,
    down: Matrices,
    activation: Activation = "swiglu",
    *,
    gate_up_bias: Array | None = None,
    down_bias: Array | None = None,
    shared: Array | None = None,
    transposed: bool = False,
    interleaved: bool = False,
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    up_limit: float | None = None,
    out: Array | None = None,
    up: Matrices | None = None,
    expert_map: Array | None = None,
    weights_on_input: bool = False,
    batch_invariant: bool = False,
    quantize_tokens: bool = False,
    gate_up_lora: Lora | None = None,
    down_lora: Lora | None = None,
    cache: ExpertCache | None = None,
) -> Array:
    """Runs each token of `x` [..., H] through its experts `ids` [..., k], and sums with `weights`.

    `gate_up` is [E, 2I, H] and `down` is [E, H, I]; if `transposed`, [E, H, 2I] and [E, I, H]. They
    have the dtype of `x`, or any float type if that is float32, or are `QuantizedWeights`, for
    which FP8's may be written (codes, scales). Given `up`, `gate_up` holds the gates alone. The
    activation and its options are `activate`'s. Each token's sum starts from `shared` [..., H].
    `out` may be `x`.

    With `expert_map` [G], ids name G experts, of which id g is expert `expert_map[g]` here, or is
    left out if that is -1. With `weights_on_input`, a weight multiplies its token, not its result.
    With `batch_invariant`, a token's result has the same bits alone and among any others.
    `quantize_tokens` allows products with quantised weights to round their inputs to 8 bits.

    `gate_up_lora` and `down_lora` are adapters (a, b, scale), with a [E, r, K] and b [E, N, r] for
    a product of N outputs and K inputs, which then gains scale * b a x. They may have any float
    type and any strides. Given `up`, the first has the gates' outputs and then the ups'.

    With `cache`, the matrices are one of its layers, in host memory; all else is on its device.
    """
    arguments = {
        "x": x, "ids": ids, "weights": weights, "shared": shared, "cache": number_of(cache),
        "expert_map": expert_map, "weights_on_input": weights_on_input,
        "gate_up": gate_up, "up": up, "down": down, "transposed": transposed,
        "gate_up_bias": gate_up_bias, "down_bias": down_bias,
        "activation": activation, "interleaved": interleaved,
        "limit": limit, "up_limit": up_limit, "alpha": alpha, "up_offset": up_offset,
        "batch_invariant": batch_invariant, "quantize_tokens": quantize_tokens,
        "gate_up_lora": gate_up_lora, "down_lora": down_lora,
    }  # fmt: skip
    return run("expert_ffn", spell_out(arguments), None if out is None else (out,))[0]


FFN_DEFAULTS = defaults_of(expert_ffn)
