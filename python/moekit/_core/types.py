"""The types that operations take and give."""

from __future__ import annotations

from typing import Any, Literal, TypeAlias

Array: TypeAlias = Any
"""A NumPy, PyTorch, JAX or CuPy array, or any other with DLPack and the array API."""
Rows: TypeAlias = Any
"""An array, or FP8 rows as the pair (codes, scales)."""
Shape: TypeAlias = tuple[int, ...]
ScaleFormat: TypeAlias = Literal["float32", "float32_pow2", "ue8m0", "ue8m0_packed"]


def split_rows(name: str, rows: Rows) -> tuple[Array, Array | None]:
    if not isinstance(rows, tuple):
        return rows, None
    if len(rows) != 2 or rows[1] is None:
        raise TypeError(f"{name}: expected an array or the pair (codes, scales)")
    return rows[0], rows[1]


def dtype_name(dtype: Any) -> str | None:
    """One spelling for a string, a NumPy or JAX scalar type, and any library's dtype object."""
    if dtype is None:
        return None
    return dtype.__name__ if isinstance(dtype, type) else str(dtype).rpartition(".")[2]


def count_rows(shape: Shape) -> int:
    """The product of all sizes but the last. A plain loop keeps symbolic sizes symbolic."""
    rows = 1
    for size in shape[:-1]:
        rows *= size
    return rows
