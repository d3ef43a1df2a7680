"""The activation between an expert's two matrix products."""

from __future__ import annotations

from typing import Literal, TypeAlias

from moekit import _operations
from moekit._dispatch import expect_arrays, run
from moekit._fp8 import Rows, ScaleFormat
from moekit._kinds import Array

Activation: TypeAlias = Literal["swiglu", "geglu", "geglu_tanh", "relu2"]


def activate(
    x: Array,
    activation: Activation = "swiglu",
    *,
    interleaved: bool = False,
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    weights: Array | None = None,
    scale_format: ScaleFormat | None = None,
    column_major: bool = False,
    out: Rows | None = None,
) -> Rows:
    """From gates and ups [..., 2I] to [..., I]; "relu2" is ungated and keeps the width.

    With g = min(gate, limit) and u = clamp(up, -limit, limit) + up_offset, "swiglu" is
    g * sigmoid(alpha * g) * u and "geglu" is gelu(g) * u. The gates are a row's first half, or if
    `interleaved` its even columns. `weights` has one factor a row. With `scale_format`, the result
    is FP8.
    """
    count = 1 if scale_format is None else 2
    arguments = (
        x,
        activation,
        interleaved,
        limit,
        alpha,
        up_offset,
        weights,
        scale_format,
        column_major,
    )
    y = run(_operations.activate, arguments, expect_arrays(out, count))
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
    weights: Array | None = None,
) -> tuple[Array, Array | None]:
    """The gradients of `activate`'s input and, if it had them, weights."""
    arguments = (grad_y, x, activation, interleaved, limit, alpha, up_offset, weights)
    grads = run(_operations.activate_backward, arguments)
    return grads[0], None if weights is None else grads[1]
