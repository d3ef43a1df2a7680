"""The experts themselves."""

from __future__ import annotations

from moekit import _operations
from moekit._activation import Activation
from moekit._dispatch import expect_arrays, needs_gradient, run
from moekit._fp8 import Rows, split_rows
from moekit._kinds import Array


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
) -> Array:
    """Runs each token of `x` [..., H] through its experts `ids` [..., k], and sums with `weights`.

    `gate_up` is [E, 2I, H] and `down` is [E, H, I]; if `transposed`, [E, H, 2I] and [E, I, H]. They
    have the dtype of `x`, or are FP8 as (codes, scales) with a scale for each 128 x 128 tile. The
    activation and its options are `activate`'s. Each token's sum starts from `shared` [..., H].
    """
    gate_up, gate_up_scales = split_rows("gate_up", gate_up)
    down, down_scales = split_rows("down", down)
    keeps = needs_gradient(x, weights, gate_up, down, gate_up_bias, down_bias, shared)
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
        keeps,
    )
    return run(_operations.expert_ffn, arguments, expect_arrays(out, 1))[0]
