"""Each operation's arguments, in the extension's order, and the shapes of its outputs.

The annotations become PyTorch's schemas, and the same functions size fake tensors. Nothing is
checked here: a size out of range becomes 0, and C then refuses the argument by name.
"""

from __future__ import annotations

from moekit._dispatch import Operation
from moekit._kinds import Array, Kind, Shape, count_rows
from moekit._native import MOEKIT_MAX_EXPERTS, MOEKIT_MAX_ROWS, MOEKIT_MAX_TOP_K

BLOCK = 128


def within(size: int, limit: int) -> int:
    return size if 0 <= size <= limit else 0


def ceil_div(size: int, step: int) -> int:
    return (size + step - 1) // step if step > 0 else 0


def _like(kind: Kind, array: Array) -> list[Array]:
    return [kind.empty(array, array.shape, array.dtype)]


def _choices(kind: Kind, logits: Array, shape: Shape) -> list[Array]:
    # Weights before ids: torch.library.opcheck cannot handle an integer first output.
    return [kind.empty(logits, shape, kind.float32), kind.empty(logits, shape, kind.int32)]


def _plan(
    kind: Kind,
    ids: Array,
    shape: Shape,
    experts: int,
    align: int,
    capacity: int | None,
    fixed: bool,
) -> list[Array]:
    experts = within(experts, MOEKIT_MAX_EXPERTS)
    rows = count_rows(shape) * shape[-1]
    if align > 1:
        rows = (rows + kind.minimum(rows, experts) * (align - 1)) // align * align
    if capacity is not None:
        full = experts * ceil_div(capacity, align) * align
        rows = full if fixed else kind.minimum(rows, full)
    empty, int32 = kind.empty, kind.int32
    counts, offsets = empty(ids, (experts,), int32), empty(ids, (experts + 1,), int32)
    slots = empty(ids, (within(rows, MOEKIT_MAX_ROWS),), int32)
    return [counts, offsets, empty(ids, shape, int32), slots, empty(ids, (), int32)]


def _scales(kind: Kind, like: Array, shape: Shape, dtype: object, column_major: bool) -> Array:
    if not column_major:
        return kind.empty(like, shape, dtype)
    per_16_bytes = 16 if dtype == kind.uint8 or getattr(dtype, "itemsize", 4) == 1 else 4
    return kind.column_major(
        like, shape, dtype, ceil_div(count_rows(shape), per_16_bytes) * per_16_bytes
    )


def _fp8(
    kind: Kind,
    like: Array,
    shape: Shape,
    scale_format: str,
    column_major: bool,
    block_rows: int = 1,
) -> list[Array]:
    leading = shape[:-1]
    if block_rows != 1 and leading:
        leading = (*leading[:-1], ceil_div(leading[-1], block_rows))
    blocks, dtype = ceil_div(shape[-1], BLOCK), kind.float32
    if scale_format == "ue8m0":
        dtype = kind.uint8
    elif scale_format == "ue8m0_packed":
        blocks, dtype = ceil_div(blocks, 4), kind.int32
    return [
        kind.empty(like, shape, kind.codes),
        _scales(kind, like, (*leading, blocks), dtype, column_major),
    ]


def allocate_rows(
    kind: Kind,
    x: Array,
    scales: Array | None,
    scale_format: str | None,
    column_major: bool,
    count: int,
) -> list[Array]:
    shape = (count, x.shape[-1])
    if scale_format is not None:
        return _fp8(kind, x, shape, scale_format, column_major)
    rows = kind.empty(x, shape, x.dtype)
    if scales is None:
        return [rows]
    return [rows, _scales(kind, x, (count, scales.shape[-1]), scales.dtype, column_major)]


def _decoded(kind: Kind, dtype: str | None) -> object:
    if dtype is None:
        return kind.decoded
    if dtype not in ("float32", "float16", "bfloat16") or not hasattr(kind.namespace, dtype):
        raise TypeError(f"dtype: expected float32, float16 or (not in NumPy) bfloat16, got {dtype}")
    return getattr(kind.namespace, dtype)


@Operation
def route(
    kind: Kind,
    logits: Array,
    top_k: int,
    score: str,
    normalize: bool,
    scale: float,
    epsilon: float,
    mask: Array | None,
    bias: Array | None,
    groups: int,
    top_groups: int,
    group_score: str,
    ids: Array | None,
) -> list[Array]:
    return _choices(kind, logits, (*logits.shape[:-1], within(top_k, MOEKIT_MAX_TOP_K)))


@Operation
def route_backward(
    kind: Kind,
    grad_weights: Array,
    logits: Array,
    ids: Array,
    score: str,
    normalize: bool,
    scale: float,
    epsilon: float,
    mask: Array | None,
) -> list[Array]:
    return _like(kind, logits)


@Operation
def plan(
    kind: Kind, ids: Array, num_experts: int, align: int, capacity: int | None, fixed: bool
) -> list[Array]:
    return _plan(kind, ids, ids.shape, num_experts, align, capacity, fixed)


@Operation
def block_experts(
    kind: Kind, plan_rows: Array, slots: Array, counts: Array, offsets: Array, block: int
) -> list[Array]:
    return [kind.empty(slots, (ceil_div(slots.shape[-1], block),), kind.int32)]


@Operation
def permute(
    kind: Kind,
    x: Array,
    scales: Array | None,
    scale_format: str | None,
    column_major: bool,
    plan_rows: Array,
    slots: Array,
) -> list[Array]:
    return allocate_rows(kind, x, scales, scale_format, column_major, slots.shape[-1])


@Operation
def route_permute(
    kind: Kind,
    x: Array,
    scales: Array | None,
    scale_format: str | None,
    column_major: bool,
    logits: Array,
    top_k: int,
    score: str,
    normalize: bool,
    scale: float,
    epsilon: float,
    mask: Array | None,
    bias: Array | None,
    groups: int,
    top_groups: int,
    group_score: str,
    ids: Array | None,
    align: int,
    capacity: int | None,
    fixed: bool,
) -> list[Array]:
    sizes = tuple(logits.shape)
    shape = (*sizes[:-1], within(top_k, MOEKIT_MAX_TOP_K))
    places = _plan(kind, logits, shape, sizes[-1], align, capacity, fixed)
    rows = allocate_rows(kind, x, scales, scale_format, column_major, places[3].shape[0])
    return _choices(kind, logits, shape) + places + rows


@Operation
def combine(
    kind: Kind,
    rows: Array,
    scales: Array | None,
    plan_rows: Array,
    slots: Array,
    weights: Array | None,
    dtype: str | None,
) -> list[Array]:
    shape = (*plan_rows.shape[:-1], rows.shape[-1])
    return [kind.empty(rows, shape, rows.dtype if scales is None else _decoded(kind, dtype))]


@Operation
def combine_backward(
    kind: Kind, grad_y: Array, rows: Array, plan_rows: Array, slots: Array, weights: Array | None
) -> list[Array]:
    return [*_like(kind, rows), kind.empty(rows, plan_rows.shape, kind.float32)]


@Operation
def quantize(
    kind: Kind, x: Array, scale_format: str, column_major: bool, block_rows: int, transpose: bool
) -> list[Array]:
    shape = tuple(x.shape)
    if transpose:
        shape = (*shape[:-2], shape[-1], shape[-2] if len(shape) > 1 else 1)
    return _fp8(kind, x, shape, scale_format, column_major, block_rows)


@Operation
def dequantize(
    kind: Kind, codes: Array, scales: Array, block_rows: int, dtype: str | None
) -> list[Array]:
    return [kind.empty(codes, codes.shape, _decoded(kind, dtype))]


@Operation
def activate(
    kind: Kind,
    x: Array,
    activation: str,
    interleaved: bool,
    limit: float | None,
    alpha: float,
    up_offset: float,
    weights: Array | None,
    scale_format: str | None,
    column_major: bool,
) -> list[Array]:
    shape = (*x.shape[:-1], x.shape[-1] // (1 if activation == "relu2" else 2))
    if scale_format is None:
        return [kind.empty(x, shape, x.dtype)]
    return _fp8(kind, x, shape, scale_format, column_major)


@Operation
def activate_backward(
    kind: Kind,
    grad_y: Array,
    x: Array,
    activation: str,
    interleaved: bool,
    limit: float | None,
    alpha: float,
    up_offset: float,
    weights: Array | None,
) -> list[Array]:
    grad_weights = [] if weights is None else [kind.empty(x, weights.shape, kind.float32)]
    return _like(kind, x) + grad_weights


@Operation
def expert_ffn(
    kind: Kind,
    x: Array,
    ids: Array,
    weights: Array | None,
    gate_up: Array,
    down: Array,
    gate_up_scales: Array | None,
    down_scales: Array | None,
    gate_up_bias: Array | None,
    down_bias: Array | None,
    shared: Array | None,
    transposed: bool,
    activation: str,
    interleaved: bool,
    limit: float | None,
    alpha: float,
    up_offset: float,
    keeps_preactivation: bool,
) -> list[Array]:
    if not keeps_preactivation:
        return _like(kind, x)
    shape = count_rows(ids.shape) * ids.shape[-1], gate_up.shape[-1 if transposed else -2]
    return [*_like(kind, x), kind.empty(x, shape, x.dtype)]


@Operation
def count(
    kind: Kind, ids: Array, num_experts: int, mask: Array | None, per_sequence: bool
) -> list[Array]:
    if not 1 <= num_experts <= MOEKIT_MAX_EXPERTS:  # C sees it only as the output's size
        raise ValueError(f"num_experts: expected 1 to {MOEKIT_MAX_EXPERTS}, got {num_experts}")
    sequences = ids.shape[:-2] if per_sequence else ()
    return [kind.empty(ids, (*sequences, num_experts), kind.int32)]


@Operation
def loss(
    kind: Kind, logits: Array, counts: Array | None, score: str, mask: Array | None
) -> list[Array]:
    return [kind.empty(logits, (), kind.float32)]


@Operation
def loss_backward(
    kind: Kind,
    logits: Array,
    counts: Array | None,
    score: str,
    mask: Array | None,
    grad_loss: Array,
) -> list[Array]:
    return _like(kind, logits)


@Operation
def balance_bias(kind: Kind, bias: Array, counts: Array, rate: float) -> list[Array]:
    return _like(kind, bias)


@Operation
def random_routing(kind: Kind, ids: Array, weights: Array, draws: Array) -> list[Array]:
    return _like(kind, ids)


@Operation
def drop(
    kind: Kind,
    ids: Array,
    num_experts: int,
    capacity: int,
    capacities: Array | None,
    weights: Array | None,
) -> list[Array]:
    return _like(kind, ids)


@Operation
def share_capacity(kind: Kind, counts: Array, capacities: Array) -> list[Array]:
    return _like(kind, counts)
