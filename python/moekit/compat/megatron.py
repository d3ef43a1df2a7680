"""Megatron-Core's experts and its two MoE fusions, without TransformerEngine."""

from __future__ import annotations

import importlib
from typing import Any

from moekit.compat import transformer_engine as te
from moekit.compat._megatron_experts import Experts

__all__ = ["Experts", "patch"]


def _aux_loss(*arguments: Any, deterministic: bool = True, **options: Any) -> Any:
    return te.fused_moe_aux_loss(*arguments, **options)  # it always repeats


def _is_at_least(version: str, check_equality: bool = True) -> bool:
    return tuple(map(int, version.split(".")[:2])) <= (2, 18)


def patch() -> None:
    """Makes `moe_router_fusion` and `moe_permute_fusion` use moekit.

    Call it before the model's configuration is created.
    """
    utilities = importlib.import_module("megatron.core.transformer.moe.moe_utils")
    # This module's flags guard only the functions below; the rest of Megatron has its own.
    vars(utilities).setdefault("te_general_gemm", None)
    vars(utilities).update(
        HAVE_TE=True,
        is_te_min_version=_is_at_least,
        te_supports_deterministic_moe_aux_loss=lambda: True,
        fused_topk_with_score_function_supports_qb=False,
        fused_topk_with_score_function=te.fused_topk_with_score_function,
        fused_compute_score_for_moe_aux_loss=te.fused_compute_score_for_moe_aux_loss,
        fused_moe_aux_loss=_aux_loss,
        fused_permute=te.moe_permute,
        fused_permute_with_probs=te.moe_permute_with_probs,
        fused_permute_and_pad_with_probs=te.moe_permute_and_pad_with_probs,
        fused_unpermute=te.moe_unpermute,
        fused_sort_chunks_by_index=te.moe_sort_chunks_by_index,
        fused_sort_chunks_by_index_with_probs=te.moe_sort_chunks_by_index_with_probs,
    )
