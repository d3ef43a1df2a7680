"""Rows that a framework's dispatcher has sorted by expert, each with its routing weight."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

import moekit


def weighted_experts(
    rows: Tensor, ends: Tensor, weights: Tensor, *matrices: Any, **options: Any
) -> Any:
    """As tokens of one slot, rows get their weights without being kept for the backward pass.

    Buffers of a fixed size have rows past the last of `ends`. Those are not read, and give zeros.
    """
    places = torch.arange(len(rows), device=rows.device)
    ids = torch.searchsorted(ends, places, right=True, out_int32=True)
    ids = ids.masked_fill(ids == len(ends), -1)
    return moekit.expert_ffn(
        rows, ids[:, None], weights.float().reshape(-1, 1), *matrices, **options
    )
