"""Keeping the experts' load even. A `mask` has one entry a token, and zero marks padding."""

from __future__ import annotations

from moekit._core.types import Array, count_rows
from moekit._ops.dispatch import expect_arrays, run, with_local_shape
from moekit._ops.routing import Score


def count(
    ids: Array, num_experts: int, *, mask: Array | None = None, per_sequence: bool = False
) -> Array:
    """How many slots each expert has: int32 [E], or [..., E] for ids [..., S, k] `per_sequence`."""
    arguments = {"ids": ids, "num_experts": num_experts, "mask": mask, "per_sequence": per_sequence}
    return run("count", arguments)[0]


def balance_loss(
    logits: Array,
    ids: Array | None = None,
    *,
    score: Score = "softmax",
    mask: Array | None = None,
    per_sequence: bool = False,
    counts: Array | None = None,
) -> Array:
    """E times the sum over experts of (share of slots) * (mean score): 1 for an even load.

    Scores are normalised over all experts. `per_sequence` takes logits [..., S, E] and averages the
    sequences' losses. In place of `ids`, give `counts` from `count`, summed over all ranks.
    """
    if (ids is None) == (counts is None):
        raise ValueError("ids and counts: expected exactly one of them")
    logits, ids, counts = map(with_local_shape, ("logits", "ids", "counts"), (logits, ids, counts))
    for name, array in ("logits", logits), ("counts", counts) if ids is None else ("ids", ids):
        if not getattr(array, "shape", ()):
            raise TypeError(f"{name}: expected an array with dimensions, got {array!r}")
    if ids is not None:
        if count_rows(ids.shape) != count_rows(logits.shape):
            raise ValueError(
                f"ids: expected shape {[*logits.shape[:-1], ids.shape[-1]]}, got {[*ids.shape]}"
            )
        by_sequence = ids.reshape((*logits.shape[:-1], ids.shape[-1])) if per_sequence else ids
        counts = count(by_sequence, logits.shape[-1], mask=mask, per_sequence=per_sequence)
    elif counts is not None:
        expected = (*logits.shape[:-2], logits.shape[-1]) if per_sequence else logits.shape[-1:]
        if count_rows(counts.shape) != count_rows(expected):
            raise ValueError(f"counts: expected shape {[*expected]}, got {[*counts.shape]}")
    return run("loss", {"logits": logits, "counts": counts, "score": score, "mask": mask})[0]


def z_loss(logits: Array, *, mask: Array | None = None) -> Array:
    """The mean over tokens of logsumexp(logits) squared."""
    return run("loss", {"logits": logits, "score": "softmax", "mask": mask})[0]


def balance_bias(
    bias: Array, counts: Array, rate: float = 1e-3, *, out: Array | None = None
) -> Array:
    """Loss-free balancing: the float32 `bias` plus `rate` * sign(mean count - count).

    `out=bias` updates it in place.
    """
    arguments = {"bias": bias, "counts": counts, "rate": rate}
    return run("balance_bias", arguments, expect_arrays(out, 1))[0]


def random_routing(ids: Array, weights: Array, draws: Array) -> Array:
    """GShard's gate: `ids` [..., 2], with -1 in the second slot where 2 * its weight < the draw."""
    return run("random_routing", {"ids": ids, "weights": weights, "draws": draws})[0]


def drop(
    ids: Array, num_experts: int, capacity: int | Array, weights: Array | None = None
) -> Array:
    """`ids`, with -1 for the slots past each expert's `capacity`: one number, or an array [E].

    An expert keeps its earliest slots or, given `weights`, its heaviest.
    """
    capacity = with_local_shape("capacity", capacity)
    limits = {"capacities" if getattr(capacity, "shape", ()) else "capacity": capacity}
    arguments = {"ids": ids, "num_experts": num_experts, "capacity": 0, "weights": weights}
    return run("drop", arguments | limits)[0]


def share_capacity(counts: Array, capacities: Array) -> Array:
    """What each worker gets of the `counts` [W, E] it asks for, served in order from [E]."""
    return run("share_capacity", {"counts": counts, "capacities": capacities})[0]
