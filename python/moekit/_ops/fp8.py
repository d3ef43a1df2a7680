"""Block-scaled FP8."""

from __future__ import annotations

from typing import Any

from moekit._core.types import Array, ScaleFormat, dtype_name
from moekit._ops.dispatch import expect_arrays, run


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
    arguments = {
        "x": x, "scale_format": scale_format, "column_major": column_major,
        "block_rows": block_rows, "transpose": transpose,
    }  # fmt: skip
    codes, scales = run("quantize", arguments, expect_arrays(out, 2))
    return codes, scales


def dequantize(
    codes: Array, scales: Array, dtype: Any = None, *, block_rows: int = 1, out: Array | None = None
) -> Array:
    """Codes times scales, as `dtype`: by default bfloat16, or float32 in NumPy.

    The scales' own dtype tells their format.
    """
    arguments = dict(codes=codes, scales=scales, block_rows=block_rows, dtype=dtype_name(dtype))
    return run("dequantize", arguments, expect_arrays(out, 1))[0]
