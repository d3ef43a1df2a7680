"""Moving one number a slot, as rows of length 1. Gradients flow."""

from __future__ import annotations

from moekit import _operations
from moekit._dispatch import run
from moekit._kinds import Array


def _column(array: Array) -> Array:
    return array.reshape((-1, 1) if 0 not in array.shape else (0, 1))


def slots_to_rows(values: Array, rows: Array, slots: Array) -> Array:
    """From a value for each of a plan's slots to one for each row, with 0 for padding."""
    moved = run(_operations.permute, (_column(values), None, None, False, _column(rows), slots))[0]
    return moved.reshape(tuple(slots.shape))


def rows_to_slots(values: Array, rows: Array, slots: Array) -> Array:
    """The way back, with 0 for a slot without a row."""
    moved = run(_operations.combine, (_column(values), None, _column(rows), slots, None, None))[0]
    return moved.reshape(tuple(rows.shape))
