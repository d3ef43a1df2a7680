"""The activation between an expert's two matrix products."""

from __future__ import annotations

from typing import Literal, TypeAlias, get_args

from moekit._core.types import Array, Rows, ScaleFormat
from moekit._ops.dispatch import expect_arrays, run

Gated: TypeAlias = Literal["swiglu", "geglu", "geglu_tanh", "swiglu_step", "situ"]
Activation: TypeAlias = Literal[Gated, "relu2", "relu", "silu", "gelu", "gelu_tanh"]
GATED: tuple[str, ...] = get_args(Gated)


def activate(
    x: Array,
    activation: Activation = "swiglu",
    *,
    interleaved: bool = False,
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    up_limit: float | None = None,
    weights: Array | None = None,
    scale_format: ScaleFormat | None = None,
    column_major: bool = False,
    out: Rows | None = None,
) -> Rows:
    """From gates and ups [..., 2I] to [..., I].

    With g = min(gate, limit) and u = clamp(up, -up_limit, up_limit) + up_offset, "swiglu" is
    g * sigmoid(alpha * g) * u and "geglu" is gelu(g) * u. `up_limit` is `limit` unless given.
    "swiglu_step" clamps after the curve instead: min(gate * sigmoid(alpha * gate), limit) * u.
    "situ" is cap(gate, limit) * sigmoid(alpha * gate) * (cap(up, up_limit) + up_offset), where
    cap(v, c) = c * tanh(v / c). These two need a `limit`.

    The gates are a row's first half, or if `interleaved` its even columns. "relu2", "relu", "silu",
    "gelu" and "gelu_tanh" are ungated, and keep the width. `weights` has one factor a row. With
    `scale_format`, the result is FP8.
    """
    count = 1 if scale_format is None else 2
    arguments = {
        "x": x, "weights": weights, "activation": activation, "interleaved": interleaved,
        "limit": limit, "up_limit": up_limit, "alpha": alpha, "up_offset": up_offset,
        "scale_format": scale_format, "column_major": column_major,
    }  # fmt: skip
    y = run("activate", arguments, expect_arrays(out, count))
    return y[0] if count == 1 else tuple(y)


def activate_backward(
    grad_y: Array,
    x: Array,
    activation: Activation = "swiglu",
    *,
    interleaved: bool = False,
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    up_limit: float | None = None,
    weights: Array | None = None,
) -> tuple[Array, Array | None]:
    """The gradients of `activate`'s input and, if it had them, weights."""
    arguments = {
        "grad_y": grad_y, "x": x, "weights": weights,
        "activation": activation, "interleaved": interleaved,
        "limit": limit, "up_limit": up_limit, "alpha": alpha, "up_offset": up_offset,
    }  # fmt: skip
    grads = run("activate_backward", arguments)
    return grads[0], None if weights is None else grads[1]
