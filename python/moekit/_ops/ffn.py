"""The experts themselves."""

from __future__ import annotations

from moekit._core.types import Array, Rows, split_rows
from moekit._ops.activation import Activation
from moekit._ops.dispatch import run


def grouped_mm(
    rows: Array,
    matrices: Rows,
    offsets: Array,
    *,
    bias: Array | None = None,
    transposed: bool = False,
    batch_invariant: bool = False,
    out: Array | None = None,
) -> Array:
    """Each expert's `rows` [R, K] times its matrix in `matrices` [E, N, K], plus `bias` [E, N].

    `offsets` [E + 1] are a plan's or a handle's. Rows of no expert are not read, and give zeros.
    The matrices, `transposed` ([E, K, N]) and `batch_invariant` are as in `expert_ffn`.
    """
    matrices, scales = split_rows("matrices", matrices)
    arguments = (rows, matrices, offsets, scales, bias, transposed, batch_invariant)
    return run("grouped_mm", arguments, None if out is None else (out,))[0]


def experts(
    rows: Array,
    offsets: Array,
    gate_up: Rows,
    down: Rows,
    activation: Activation = "swiglu",
    *,
    up: Rows | None = None,
    gate_up_bias: Array | None = None,
    down_bias: Array | None = None,
    transposed: bool = False,
    interleaved: bool = False,
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    batch_invariant: bool = False,
    out: Array | None = None,
) -> Array:
    """Runs `rows` [R, H], as from `permute` or `dispatch`, through their experts.

    `offsets` [E + 1] are a plan's or a handle's. Rows of no expert are not read, and give zeros.
    The other arguments are `expert_ffn`'s, and `out` may be `rows`.
    """
    gate_up, gate_up_scales = split_rows("gate_up", gate_up)
    down, down_scales = split_rows("down", down)
    up, up_scales = split_rows("up", up)
    arguments = (
        rows,
        offsets,
        gate_up,
        down,
        gate_up_scales,
        down_scales,
        gate_up_bias,
        down_bias,
        transposed,
        activation,
        interleaved,
        limit,
        alpha,
        up_offset,
        False,  # keeps_preactivation, which differentiation sets
        up,
        up_scales,
        batch_invariant,
    )
    return run("experts", arguments, None if out is None else (out,))[0]


def expert_ffn(
    x: Array,
    ids: Array,
    weights: Array | None,
    gate_up: Rows,
    down: Rows,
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
    out: Array | None = None,
    up: Rows | None = None,
    expert_map: Array | None = None,
    weights_on_input: bool = False,
    batch_invariant: bool = False,
) -> Array:
    """Runs each token of `x` [..., H] through its experts `ids` [..., k], and sums with `weights`.

    `gate_up` is [E, 2I, H] and `down` is [E, H, I]; if `transposed`, [E, H, 2I] and [E, I, H]. They
    have the dtype of `x`, or any float type if that is float32, or are FP8 as (codes, scales) with
    a scale for each 128 x 128 tile. Given `up`, `gate_up` holds the gates alone. The activation and
    its options are `activate`'s. Each token's sum starts from `shared` [..., H]. `out` may be `x`.

    With `expert_map` [G], ids name G experts, of which id g is expert `expert_map[g]` here, or is
    left out if that is -1. With `weights_on_input`, a weight multiplies its token, not its result.
    With `batch_invariant`, a token's result has the same bits alone and among any others.
    """
    gate_up, gate_up_scales = split_rows("gate_up", gate_up)
    down, down_scales = split_rows("down", down)
    up, up_scales = split_rows("up", up)
    arguments = (
        x,
        ids,
        weights,
        gate_up,
        down,
        gate_up_scales,
        down_scales,
        gate_up_bias,
        down_bias,
        shared,
        transposed,
        activation,
        interleaved,
        limit,
        alpha,
        up_offset,
        False,  # keeps_preactivation, which differentiation sets
        up,
        up_scales,
        expert_map,
        weights_on_input,
        batch_invariant,
    )
    return run("expert_ffn", arguments, None if out is None else (out,))[0]
