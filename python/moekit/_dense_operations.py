"""The operations that only `moekit.compat` uses, declared like those of `_operations.py`."""

from __future__ import annotations

from moekit._dispatch import Operation
from moekit._kinds import Array, Kind, count_rows
from moekit._native import MOEKIT_MAX_EXPERTS, MOEKIT_MAX_ROWS
from moekit._operations import BLOCK, ceil_div, within


@Operation
def plan_exactly(
    kind: Kind, ids: Array, num_experts: int, align: int, rows: int, from_mask: bool
) -> list[Array]:
    experts = within(num_experts, MOEKIT_MAX_EXPERTS)
    shapes = (experts,), (experts + 1,), tuple(ids.shape), (within(rows, MOEKIT_MAX_ROWS),), ()
    return [kind.empty(ids, shape, kind.int32) for shape in shapes]


@Operation
def to_dense(
    kind: Kind, ids: Array, values: Array | None, num_experts: int, dtype: str, mask: str | None
) -> list[Array]:
    """`mask` is the mask's dtype: "bool", or "uint8" for a bitmap."""
    experts = within(num_experts, MOEKIT_MAX_EXPERTS)
    columns = {} if values is None else {dtype: experts}
    if mask is not None:
        columns[mask] = experts if mask == "bool" else ceil_div(experts, 8)
    return [
        kind.empty(ids, (*ids.shape[:-1], count), getattr(kind.namespace, name))
        for name, count in columns.items()
    ]


@Operation
def from_dense(kind: Kind, dense: Array, ids: Array) -> list[Array]:
    dtype = kind.int32 if dense.dtype == kind.int32 else kind.float32
    return [kind.empty(dense, tuple(ids.shape), dtype)]


@Operation
def pack_row_map(kind: Kind, row_map: Array, row_weights: Array | None) -> list[Array]:
    shape = (*row_map.shape[:-1], max(row_map.shape[-1], 2))
    dtypes = [kind.int32] if row_weights is None else [kind.int32, kind.float32]
    return [kind.empty(row_map, shape, dtype) for dtype in dtypes]


@Operation
def plan_chunks(kind: Kind, sizes: Array, order: Array, rows: int) -> list[Array]:
    return [kind.empty(sizes, (rows, 1), kind.int32), kind.empty(sizes, (rows,), kind.int32)]


@Operation
def quantize_by_multiplier(
    kind: Kind,
    x: Array,
    epsilon: float,
    scale_format: str,
    block_rows: int,
    transpose: bool,
    transpose_scales: bool,
) -> list[Array]:
    rows, cols = tuple(x.shape)[::-1] if transpose else x.shape
    packed = scale_format == "ue8m0_packed"
    shape = ceil_div(rows, block_rows), ceil_div(cols, 4 * BLOCK if packed else BLOCK)
    return [
        kind.empty(x, (rows, cols), kind.codes),
        kind.empty(
            x, shape[::-1] if transpose_scales else shape, kind.int32 if packed else kind.float32
        ),
    ]


@Operation
def swiglu_by_multiplier(
    kind: Kind, x: Array, weights: Array | None, power_of_two: bool
) -> list[Array]:
    rows, cols = count_rows(x.shape), x.shape[-1] // 2
    return [
        kind.empty(x, (rows, cols), kind.codes),
        kind.empty(x, (rows, ceil_div(cols, BLOCK)), kind.float32),
    ]


@Operation
def dequantize_flat(kind: Kind, codes: Array, scales: Array) -> list[Array]:
    return [kind.empty(codes, tuple(codes.shape), kind.decoded)]
