"""From logits to a plan."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias

from moekit._core.table import Arguments, Outputs
from moekit._core.types import Array
from moekit._ops.dispatch import expect_arrays, expect_tuple, run
from moekit._ops.lazy import STRUCTS

Score: TypeAlias = Literal["softmax", "sigmoid", "sqrt_softplus"]
GroupScore: TypeAlias = str
"""One of "max", or "top2", "top3" and so on: the sum of that many keys ("top2_logits": logits)."""


@dataclass(eq=False)
class Plan:
    """Where each slot's row lies. Rows are ordered by expert, token, slot. All int32."""

    counts: Array
    """[E]: each expert's rows, without padding."""
    offsets: Array
    """[E + 1]: each expert's first row, then the end of the last."""
    rows: Array
    """[..., k]: each slot's row, or -1. An id out of range gets -2**31 + 1, and `combine` NaN."""
    slots: Array
    """[R]: each row's token * k + slot, or -1 for padding."""
    invalid: Array
    """[]: how many ids were out of range. The CPU refuses those, so there it is 0."""

    @property
    def ends(self) -> Array:
        """[E]: the end of each expert's rows, padding included: `offs` for `torch._grouped_mm`."""
        return self.offsets[1:]

    def block_experts(self, block: int) -> Array:
        """The expert of each `block` rows, or -1 where a block starts with padding."""
        arguments = {"counts": self.counts, "offsets": self.offsets, "block": block}
        return run("block_experts", places_of(self) | arguments)[0]

    def row_experts(self) -> Array:
        """[R]: each row's expert, or -1 for padding."""
        return self.block_experts(1)


STRUCTS.append(Plan)


def plan_arrays(name: str, plan: Plan) -> Outputs:
    if not isinstance(plan, Plan):
        raise TypeError(f"{name}: expected a moekit.Plan, got {type(plan).__name__}")
    return plan.counts, plan.offsets, plan.rows, plan.slots, plan.invalid


def places_of(plan: Plan) -> Arguments:
    _, _, rows, slots, _ = plan_arrays("plan", plan)
    return {"plan_rows": rows, "slots": slots}


def route(
    logits: Array,
    top_k: int,
    score: Score = "softmax",
    normalize: bool = True,
    bias: Array | None = None,
    scale: float = 1.0,
    groups: int = 1,
    top_groups: int = 1,
    group_score: GroupScore = "top2",
    ids: Array | None = None,
    *,
    epsilon: float = 0.0,
    mask: Array | None = None,
    out: tuple[Array, Array] | None = None,
) -> tuple[Array, Array]:
    """Chooses `top_k` experts a token. Returns int32 ids and float32 weights, both [..., top_k].

    Experts rank by logit or, with `bias` [E] or `groups`, by score plus bias; ties go to the lowest
    id and NaN comes last. Only the best `top_groups` groups are eligible. The weights are the
    unbiased scores, divided by their sum plus `epsilon` if `normalize`, times `scale`.

    Given `ids` are weighed instead of chosen. Where `mask` [...] is zero, a token gets ids -1 and
    weights 0.
    """
    arguments = {
        "logits": logits, "top_k": top_k, "ids": ids, "mask": mask,
        "score": score, "normalize": normalize, "scale": scale, "epsilon": epsilon,
        "bias": bias, "groups": groups, "top_groups": top_groups, "group_score": group_score,
    }  # fmt: skip
    return run("route", arguments, None if out is None else expect_tuple(out, 2)[::-1])[::-1]


def route_backward(
    grad_weights: Array,
    logits: Array,
    ids: Array,
    score: Score = "softmax",
    normalize: bool = True,
    bias: Array | None = None,
    scale: float = 1.0,
    groups: int = 1,
    top_groups: int = 1,
    group_score: GroupScore = "top2",
    *,
    epsilon: float = 0.0,
    mask: Array | None = None,
    out: Array | None = None,
) -> Array:
    """The gradient of `logits`. Takes `route`'s options; the bias and groups change nothing."""
    arguments = {
        "grad_weights": grad_weights, "logits": logits, "ids": ids, "mask": mask,
        "score": score, "normalize": normalize, "scale": scale, "epsilon": epsilon,
    }  # fmt: skip
    return run("route_backward", arguments, expect_arrays(out, 1))[0]


def plan(
    ids: Array,
    num_experts: int,
    align: int = 1,
    capacity: int | None = None,
    *,
    fixed: bool = False,
    out: Plan | None = None,
) -> Plan:
    """Groups the slots of `ids` [..., k] by expert. Ids -1 and `num_experts` mean no expert.

    Each expert starts at a multiple of `align` and keeps its earliest `capacity` slots. With
    `fixed`, every expert spans exactly the aligned capacity.
    """
    arrays = None if out is None else plan_arrays("out", out)
    arguments = dict(ids=ids, num_experts=num_experts, align=align, capacity=capacity, fixed=fixed)
    arrays = run("plan", arguments, arrays)
    return Plan(*arrays) if out is None else out
