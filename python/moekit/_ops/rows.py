"""Moving rows to their experts and back."""

from __future__ import annotations

from typing import Any

from moekit._core.types import Array, Rows, ScaleFormat, dtype_name, split_rows
from moekit._ops.dispatch import expect_arrays, expect_tuple, run
from moekit._ops.routing import GroupScore, Plan, Score, places_of, plan_arrays


def split_source(x: Rows, scale_format: ScaleFormat | None) -> tuple[Array, Array | None, int]:
    """The values and scales of `x`, and how many arrays its permuted rows take."""
    if not isinstance(x, tuple):
        return x, None, 1 if scale_format is None else 2
    if scale_format is not None:
        raise ValueError("scale_format: expected None, as x is FP8 and keeps its own scales")
    return *split_rows("x", x), 2


def permute(
    x: Rows,
    plan: Plan,
    *,
    scale_format: ScaleFormat | None = None,
    column_major: bool = False,
    out: Rows | None = None,
) -> Rows:
    """Copies each token of `x` [..., H] to its slots' rows [R, H]. Padding rows are zeros.

    FP8 rows keep their scales. With `scale_format`, other rows are quantised on the way.
    """
    x, scales, count = split_source(x, scale_format)
    arguments = dict(x=x, scales=scales, scale_format=scale_format, column_major=column_major)
    rows = run("permute", arguments | places_of(plan), expect_arrays(out, count))
    return rows[0] if count == 1 else tuple(rows)


def route_permute(
    x: Rows,
    logits: Array,
    top_k: int,
    align: int = 1,
    *,
    score: Score = "softmax",
    normalize: bool = True,
    bias: Array | None = None,
    scale: float = 1.0,
    groups: int = 1,
    top_groups: int = 1,
    group_score: GroupScore = "top2",
    ids: Array | None = None,
    epsilon: float = 0.0,
    mask: Array | None = None,
    capacity: int | None = None,
    fixed: bool = False,
    scale_format: ScaleFormat | None = None,
    column_major: bool = False,
    out: tuple[Array, Array, Plan, Rows] | None = None,
) -> tuple[Array, Array, Plan, Rows]:
    """`route`, `plan` and `permute` in one call. Returns ids, weights, the plan and the rows."""
    arguments = {
        "x": x, "logits": logits, "top_k": top_k, "ids": ids, "mask": mask, "align": align,
        "score": score, "normalize": normalize, "scale": scale, "epsilon": epsilon,
        "bias": bias, "groups": groups, "top_groups": top_groups, "group_score": group_score,
    }  # fmt: skip
    count = 1
    # The usual case avoids the helpers and the rarer options, each 1 or 2% of one token's time.
    if capacity is not None or fixed:
        arguments.update(capacity=capacity, fixed=fixed)
    if scale_format is not None or isinstance(x, tuple):
        x, scales, count = split_source(x, scale_format)
        arguments.update(x=x, scales=scales, scale_format=scale_format, column_major=column_major)
    if out is None:
        weights, ids, counts, offsets, places, slots, invalid, *made = run(
            "route_permute", arguments
        )
        plan = Plan(counts, offsets, places, slots, invalid)
        return ids, weights, plan, made[0] if count == 1 else tuple(made)
    ids, weights, plan, rows = out if type(out) is tuple and len(out) == 4 else expect_tuple(out, 4)
    if count == 1 and type(plan) is Plan:
        arrays = weights, ids, plan.counts, plan.offsets, plan.rows, plan.slots, plan.invalid, rows
        run("route_permute", arguments, arrays)
    else:
        rows = expect_arrays(rows, count) or ()
        run("route_permute", arguments, (weights, ids, *plan_arrays("out", plan), *rows))
    return out


def combine(
    rows: Rows,
    plan: Plan,
    weights: Array | None = None,
    *,
    dtype: Any = None,
    out: Array | None = None,
) -> Array:
    """Sums each token's rows, times `weights` [..., k] if given, in float32 and in slot order.

    The result has the rows' dtype. FP8 rows give `dtype`, as in `dequantize`.
    """
    rows, scales = split_rows("rows", rows)
    if scales is None and dtype is not None:
        raise ValueError("dtype: expected None, as only FP8 rows change type")
    arguments = {"rows": rows, "scales": scales, "weights": weights, "dtype": dtype_name(dtype)}
    return run("combine", arguments | places_of(plan), expect_arrays(out, 1))[0]


def combine_backward(
    grad_y: Array,
    rows: Array,
    plan: Plan,
    weights: Array | None = None,
    *,
    out: tuple[Array, Array] | None = None,
) -> tuple[Array, Array]:
    """The gradients of `combine`'s rows and (in float32) weights."""
    arguments = {"grad_y": grad_y, "rows": rows, "weights": weights} | places_of(plan)
    grad_rows, grad_weights = run("combine_backward", arguments, expect_arrays(out, 2))
    return grad_rows, grad_weights
