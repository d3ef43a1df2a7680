"""TransformerEngine's permutations.

A `row_id_map` is opaque to callers. Ours is a stack of int32 planes [T, k], or for a mask
[T, max(E, 2)]: the plan's rows, packed for a mask; for a mask, the row map; then the plan's slots.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moekit._core import native
from moekit._core.types import Array
from moekit._ops.dispatch import run
from moekit._ops.places import LOST_ROW, combine_by, permute_by, rows_to_slots, slots_to_rows


def _check_rows(inp: Tensor) -> None:
    if any(kind.__name__.startswith("QuantizedTensor") for kind in type(inp).__mro__):
        raise NotImplementedError(
            f"inp: moekit takes no {type(inp).__name__}; dequantise it, or use "
            "moekit.permute with (codes, scales)"
        )
    if inp.ndim != 2:
        raise ValueError(f"inp: expected two dimensions, got shape {[*inp.shape]}")


def _is_mask(map_type: str) -> bool:
    if map_type not in ("mask", "index"):
        raise ValueError(f"map_type: expected 'mask' or 'index', got {map_type!r}")
    return map_type == "mask"


def _can_look(tensor: Tensor) -> bool:
    """Without waiting. Otherwise an error shows as NaN in the tokens that it concerns."""
    return tensor.is_cpu and not torch.compiler.is_compiling()


def _pack(row_map: Tensor) -> Array:
    return run("pack_row_map", {"row_map": row_map})[0]


def _stack(planes: Sequence[Tensor], slots: Tensor) -> Tensor:
    tokens, width = planes[0].shape
    size = max(tokens * width, 1)
    count = len(planes) + (len(slots) + size - 1) // size
    parts = [
        torch.nn.functional.pad(p, (0, width - p.shape[1])) if p.shape[1] < width else p
        for p in planes
    ]
    spare = slots.new_full(((count - len(planes)) * size - len(slots),), -1)
    flat = torch.cat([*(p.flatten() for p in parts), slots, spare])
    return flat[: count * tokens * width].view(count, tokens, width)


def _plan_mask(
    inp: Tensor, routing_map: Tensor, rows: int | Tensor | None, align: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The row map, the slots and each expert's count."""
    _check_rows(inp)
    if routing_map.ndim != 2 or len(routing_map) != len(inp):
        raise ValueError(
            f"routing_map: expected shape [{len(inp)}, experts], got {[*routing_map.shape]}"
        )
    if rows is None or rows == -1:
        rows = routing_map.count_nonzero()
    rows = int(rows) if isinstance(rows, Tensor) else rows
    if rows < 0:
        raise ValueError(f"num_out_tokens: expected the number of routed tokens, got {rows}")
    rows = rows if len(inp) else 0
    arguments = {
        "ids": routing_map,
        "num_experts": routing_map.shape[1],
        "align": align,
        "rows": rows,
    }
    counts, offsets, row_map, slots, _ = run("plan_exactly", arguments | {"from_mask": True})
    if _can_look(inp) and offsets[-1] > rows:
        raise ValueError(
            f"routing_map: needs {int(offsets[-1])} rows, but there is room for {rows}"
        )
    return row_map, slots, counts


class _PermuteWithoutZeros(torch.autograd.Function):
    """Upstream writes zeros for a probability of 0, and still passes that row's gradient."""

    @staticmethod
    def forward(
        ctx: Any, inp: Tensor, rows: Tensor, slots: Tensor, kept_rows: Tensor, kept_slots: Tensor
    ) -> Array:
        ctx.save_for_backward(rows, slots)
        return permute_by(inp, kept_rows, kept_slots)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, slots = ctx.saved_tensors
        return combine_by(grad, rows, slots), None, None, None, None


def _permute_with_probs(
    inp: Tensor, probs: Tensor, row_map: Tensor, slots: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    if probs.shape != row_map.shape:
        raise ValueError(f"probs: expected shape {[*row_map.shape]}, got {[*probs.shape]}")
    rows, row_probs = _pack(row_map), slots_to_rows(probs, row_map, slots)
    kept = _pack(torch.where(probs == 0, -1, row_map)), torch.where(row_probs == 0, -1, slots)
    return (
        _PermuteWithoutZeros.apply(inp, rows, slots, *kept),
        row_probs,
        _stack((rows, row_map), slots),
    )


def _plan_indices(routing_map: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    if routing_map.dtype != torch.int32:
        warnings.warn(
            f"routing_map is {routing_map.dtype}; int32 needs no conversion", stacklevel=3
        )
    if rows < 0:
        raise ValueError(f"num_out_tokens: expected at least 0, got {rows}")
    last = native.MOEKIT_MAX_EXPERTS - 1  # -1 sorts last, and has a row like any other id
    if _can_look(routing_map) and (routing_map >= last).any():
        raise ValueError(f"routing_map: expected ids below {last}, got {int(routing_map.max())}")
    too_large = routing_map >= last  # the plan loses a slot whose key is -2
    keys = routing_map.int().masked_fill(routing_map < 0, last).masked_fill(too_large, -2)
    sizes = {"num_experts": native.MOEKIT_MAX_EXPERTS, "align": 1, "rows": rows or keys.numel()}
    plan = run("plan_exactly", {"ids": keys} | sizes)
    # Here too few rows are how a caller drops slots, so those are not lost.
    drops = 0 < rows < keys.numel()
    return plan[2].where(too_large, plan[2].clamp_min(-1)) if drops else plan[2], plan[3]


def moe_permute(
    inp: Tensor,
    routing_map: Tensor,
    num_out_tokens: int | Tensor | None = None,
    max_token_num: int = -1,
    map_type: str = "mask",
) -> tuple[Tensor, Tensor]:
    """Returns the permuted rows, and the `row_id_map` for `moe_unpermute`."""
    if _is_mask(map_type):
        row_map, slots, _ = _plan_mask(inp, routing_map, num_out_tokens, 1)
        rows = _pack(row_map)
        return permute_by(inp, rows, slots), _stack((rows, row_map), slots)
    _check_rows(inp)
    rows, slots = _plan_indices(routing_map, int(num_out_tokens or 0) if len(inp) else 0)
    return permute_by(inp, rows, slots), _stack((rows,), slots)


def moe_permute_with_probs(
    inp: Tensor, probs: Tensor, routing_map: Tensor, num_out_tokens: int | Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the permuted rows, their probabilities and the `row_id_map`."""
    return _permute_with_probs(inp, probs, *_plan_mask(inp, routing_map, num_out_tokens, 1)[:2])


def moe_permute_and_pad_with_probs(
    inp: Tensor, probs: Tensor, routing_map: Tensor, tokens_per_expert: Tensor, align_size: int
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor]:
    """Also returns `pad_offsets` (None if nothing is padded) and each expert's padded count."""
    if align_size < 1:
        raise ValueError(f"align_size: expected at least 1, got {align_size}")
    claimed = tokens_per_expert.long()
    targets = (claimed + align_size - 1) // align_size * align_size
    row_map, slots, counts = _plan_mask(inp, routing_map, targets.sum(), align_size)
    if not torch.equal(counts.to(claimed), claimed):
        raise ValueError(f"tokens_per_expert: expected {counts.tolist()}, got {claimed.tolist()}")
    padding = (targets - claimed).to(inp.device)
    pad_offsets = padding.cumsum(0) - padding if padding.any() else None
    return *_permute_with_probs(inp, probs, row_map, slots), pad_offsets, targets


def moe_unpermute(
    inp: Tensor,
    row_id_map: Tensor,
    merging_probs: Tensor | None = None,
    restore_shape: Sequence[int] | None = None,
    map_type: str = "mask",
    probs: Tensor | None = None,
    pad_offsets: Tensor | None = None,
) -> Array:
    """Sums each token's rows. The map knows its tokens and its padding, so `restore_shape` is only
    checked, and `pad_offsets` is not needed."""
    if probs is not None:
        if merging_probs is not None:
            raise ValueError("probs: expected None, as merging_probs is given")
        warnings.warn("probs is deprecated; use merging_probs", DeprecationWarning, stacklevel=2)
        merging_probs = probs
    _check_rows(inp)
    from_mask = _is_mask(map_type)
    if row_id_map.ndim != 3 or row_id_map[1 + from_mask :].numel() < len(inp):
        raise ValueError(
            f"row_id_map: expected the {map_type} map that moekit made for these {len(inp)} rows"
        )
    rows, slots = row_id_map[0], row_id_map[1 + from_mask :].flatten()[: len(inp)]
    rows = rows.masked_fill(rows >= len(inp), LOST_ROW)  # a plan would take those for none
    if not from_mask:
        if merging_probs is None:
            return combine_by(inp, rows.T.reshape(-1, 1), slots)
        return combine_by(inp, rows, slots, merging_probs.float())
    if restore_shape is not None and tuple(restore_shape) != (len(rows), inp.shape[1]):
        raise ValueError(
            f"restore_shape: expected {[len(rows), inp.shape[1]]}, got {[*restore_shape]}"
        )
    if merging_probs is None:
        return combine_by(inp, rows, slots)
    if merging_probs.shape not in (rows.shape, (len(rows), 1 if rows.shape[1] == 2 else -1)):
        raise ValueError(
            f"merging_probs: expected shape {[*rows.shape]}, got {[*merging_probs.shape]}"
        )
    row_probs = slots_to_rows(merging_probs, row_id_map[1, :, : merging_probs.shape[1]], slots)
    return combine_by(inp, rows, slots, rows_to_slots(row_probs, rows, slots))


def _plan_chunks(inp: Tensor, split_sizes: Tensor, sorted_index: Tensor) -> Sequence[Tensor]:
    _check_rows(inp)
    sizes, order = split_sizes.to(inp.device), sorted_index.to(inp.device)
    return run("plan_chunks", {"sizes": sizes, "order": order, "rows": len(inp)})


def moe_sort_chunks_by_index(inp: Tensor, split_sizes: Tensor, sorted_index: Tensor) -> Array:
    """Chunk i of the result is chunk `sorted_index[i]` of `inp`."""
    return permute_by(inp, *_plan_chunks(inp, split_sizes, sorted_index))


def moe_sort_chunks_by_index_with_probs(
    inp: Tensor, probs: Tensor, split_sizes: Tensor, sorted_index: Tensor
) -> tuple[Tensor, Tensor]:
    rows, slots = _plan_chunks(inp, split_sizes, sorted_index)
    return permute_by(inp, rows, slots), slots_to_rows(probs, rows, slots)
