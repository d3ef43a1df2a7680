"""Each operation in the fastest stock PyTorch that we know. It is also the reference."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from moekit._cli.bench.shapes import Preset

SCALE = 2.5  # for sigmoid routers


def weigh(preset: Preset, chosen_logits: Tensor) -> Tensor:
    if not preset.sigmoid:
        return chosen_logits.softmax(-1, dtype=torch.float32)
    scores = chosen_logits.float().sigmoid()
    return scores * (SCALE / scores.sum(-1, keepdim=True))


def route(preset: Preset, logits: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    if not preset.sigmoid:
        best, ids = logits.topk(preset.top_k)
        return ids, weigh(preset, best)
    keys = logits.float().sigmoid() + bias
    if preset.groups > 1:
        keys = keys.unflatten(1, (preset.groups, -1))
        worst = keys.topk(2).values.sum(-1).topk(preset.groups - preset.top_groups, largest=False)
        keys = keys.scatter(
            1, worst.indices[..., None].expand(-1, -1, keys.shape[2]), -torch.inf
        ).flatten(1)
    ids = keys.topk(preset.top_k).indices
    return ids, weigh(preset, logits.gather(1, ids))


def route_backward(preset: Preset, grad: Tensor, logits: Tensor, ids: Tensor) -> Tensor:
    chosen = logits.gather(1, ids)
    weights = weigh(preset, chosen)
    slope = weights * (
        grad - (weights * grad).sum(-1, keepdim=True) / (SCALE if preset.sigmoid else 1)
    )
    slope = slope * (-chosen.float()).sigmoid() if preset.sigmoid else slope
    return torch.zeros_like(logits).scatter_(1, ids, slope.to(logits.dtype))


def plan(preset: Preset, ids: Tensor) -> tuple[Tensor, Tensor]:
    flat = ids.flatten()
    if ids.is_cuda:  # bincount would wait for the device
        counts = flat.new_zeros(preset.experts).index_add_(0, flat, torch.ones_like(flat))
    else:
        counts = flat.bincount(minlength=preset.experts)
    return counts, flat.argsort(stable=True)


def permute(x: Tensor, row_tokens: Tensor, out: Tensor | None = None) -> Tensor:
    return torch.index_select(x, 0, row_tokens, out=out)


def route_permute(preset: Preset, x: Tensor, logits: Tensor, bias: Tensor) -> Any:
    ids, weights = route(preset, logits, bias)
    counts, slots = plan(preset, ids)
    return ids, weights, counts, permute(x, slots // preset.top_k)


def activate(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return functional.silu(gate) * up


def combine(rows: Tensor, slot_rows: Tensor, weights: Tensor) -> Tensor:
    if torch.compiler.is_compiling():  # the form that Inductor fuses
        return torch.sum(rows[slot_rows] * weights[..., None], 1).to(rows.dtype)
    return functional.embedding_bag(slot_rows, rows, mode="sum", per_sample_weights=weights)


def combine_backward(
    grad_y: Tensor, rows: Tensor, slot_rows: Tensor, slots: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    grads = grad_y[slots // weights.shape[1]]
    dots = (grads * rows).sum(-1, dtype=torch.float32)
    return grads * weights.flatten()[slots, None], dots[slot_rows]


def _blocks(x: Tensor) -> Tensor:
    spare = -x.shape[1] % 128
    return (functional.pad(x.float(), (0, spare)) if spare else x.float()).view(len(x), -1, 128)


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    blocks = _blocks(x)
    scales = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448
    codes = (blocks * (1 / scales)).flatten(1)[:, : x.shape[1]].to(torch.float8_e4m3fn)
    return codes, scales[..., 0]


def dequantize(codes: Tensor, scales: Tensor) -> Tensor:
    return (_blocks(codes) * scales[..., None]).flatten(1)[:, : codes.shape[1]].bfloat16()


def expert_ffn(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    ordered, slots = ids.flatten().sort()
    experts = torch.arange(len(down), device=x.device)
    ends = torch.searchsorted(ordered, experts, right=True, out_int32=True)
    gate, up = functional.grouped_mm(x[slots // ids.shape[1]], gate_up.mT, offs=ends).chunk(2, -1)
    rows = functional.grouped_mm(functional.silu(gate) * up, down.mT, offs=ends)
    by_slot = torch.empty_like(rows).index_copy_(0, slots, rows).unflatten(0, ids.shape)
    return torch.sum(by_slot * weights[..., None], 1)
