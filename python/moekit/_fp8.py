"""Block-scaled FP8."""

from __future__ import annotations

from typing import Any, Literal, TypeAlias

from moekit import _operations
from moekit._dispatch import expect_arrays, run
from moekit._kinds import Array

ScaleFormat: TypeAlias = Literal["float32", "float32_pow2", "ue8m0", "ue8m0_packed"]
Rows: TypeAlias = Any
"""An array, or FP8 rows as the pair (codes, scales)."""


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


def quantize(
    x: Array,
    scale_format: ScaleFormat = "float32",
    *,
    column_major: bool = False,
    block_rows: int = 1,
    transpose: bool = False,
    out: tuple[Array, Array] | None = None,
) -> tuple[Array, Array]:
    """Returns e4m3 codes (uint8 in NumPy) and one scale for each 128 of them along a row.

    `column_major` lays the scales out as DeepGEMM and `torch._scaled_mm` read them.
    `block_rows=128` gives one scale for each 128 x 128 tile. `transpose` quantises `x` with its
    last two dimensions swapped. A block that holds NaN or infinity becomes NaN throughout.
    """
    arguments = (x, scale_format, column_major, block_rows, transpose)
    codes, scales = run(_operations.quantize, arguments, expect_arrays(out, 2))
    return codes, scales


def dequantize(
    codes: Array, scales: Array, dtype: Any = None, *, block_rows: int = 1, out: Array | None = None
) -> Array:
    """Codes times scales, as `dtype`: by default bfloat16, or float32 in NumPy.

    The scales' own dtype tells their format.
    """
    arguments = (codes, scales, block_rows, dtype_name(dtype))
    return run(_operations.dequantize, arguments, expect_arrays(out, 1))[0]
