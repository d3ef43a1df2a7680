"""Moving data by a plan's `rows` and `slots` alone, without a whole `Plan`. Gradients flow."""

from __future__ import annotations

from moekit._core.types import Array
from moekit._ops.dispatch import run

LOST_ROW = 1 - 2**31  # MOEKIT_LOST_ROW


def permute_by(x: Array, rows: Array, slots: Array) -> Array:
    return run("permute", {"x": x, "plan_rows": rows, "slots": slots})[0]


def combine_by(values: Array, rows: Array, slots: Array, weights: Array | None = None) -> Array:
    arguments = {"rows": values, "plan_rows": rows, "slots": slots, "weights": weights}
    return run("combine", arguments)[0]


def _column(array: Array) -> Array:
    return array.reshape((-1, 1) if 0 not in array.shape else (0, 1))


def slots_to_rows(values: Array, rows: Array, slots: Array) -> Array:
    """From a number for each slot to one for each row, with 0 for padding."""
    return permute_by(_column(values), _column(rows), slots).reshape(tuple(slots.shape))


def rows_to_slots(values: Array, rows: Array, slots: Array) -> Array:
    """The way back, with 0 for a slot without a row."""
    return combine_by(_column(values), _column(rows), slots).reshape(tuple(rows.shape))
