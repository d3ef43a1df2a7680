"""TransformerEngine's router."""

from __future__ import annotations

from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from moekit._core.types import dtype_name
from moekit._ops.dispatch import run
from moekit._ops.routing import Score, route

_SCORES: dict[str, Score] = {
    "softmax": "softmax",
    "sigmoid": "sigmoid",
    "sqrtsoftplus": "sqrt_softplus",
}
_EPSILON = 1e-20


class RoutingMapFormat(IntEnum):
    BYTEMAP = 0
    BITMAP_U8 = 1


def _mask_dtype(given: RoutingMapFormat | int | str) -> str:
    if given in (0, "bytemap"):
        return "bool"
    if given in (1, "bitmap_u8"):
        return "uint8"
    raise ValueError(f"routing_map_format: expected 'bytemap' or 'bitmap_u8', got {given!r}")


def _check_score(logits: Tensor, score_function: str) -> Score:
    if logits.dtype == torch.float64:
        raise ValueError("logits: expected float32, float16 or bfloat16, got float64")
    if score_function not in _SCORES:
        raise ValueError(f"score_function: expected one of {list(_SCORES)}, got {score_function!r}")
    return _SCORES[score_function]


def _groups(
    experts: int, topk: int, num_groups: int | None, group_topk: int | None, by_logit: bool
) -> dict[str, Any]:
    if group_topk is None or group_topk <= 0:
        return {}
    if num_groups is None or num_groups < group_topk or experts % num_groups:
        raise ValueError(
            f"num_groups: expected a divisor of the {experts} experts, of at least group_topk, "
            f"got {num_groups}"
        )
    if topk % group_topk:
        raise ValueError(f"group_topk: expected a divisor of topk ({topk}), got {group_topk}")
    return {
        "groups": num_groups,
        "top_groups": group_topk,
        "group_score": f"top{topk // group_topk}" + "_logits" * by_logit,
    }


def fused_topk_with_score_function(
    logits: Tensor,
    topk: int,
    use_pre_softmax: bool,
    num_groups: int | None,
    group_topk: int | None,
    scaling_factor: float | None,
    score_function: str,
    expert_bias: Tensor | None,
    routing_map_format: RoutingMapFormat | int | str = RoutingMapFormat.BYTEMAP,
    topk_indices: Tensor | None = None,
    qb_histogram: None = None,
    qb_bin_bounds: None = None,
    qb_histogram_mode: None = None,
) -> tuple[Tensor, Tensor]:
    """Returns dense probabilities, and the routing map or the filled `topk_indices`."""
    if not (qb_histogram is None and qb_bin_bounds is None and qb_histogram_mode is None):
        raise NotImplementedError("qb_histogram: moekit has no quantile balancing")
    score, mask = _check_score(logits, score_function), _mask_dtype(routing_map_format)
    softmax, experts = score == "softmax", logits.shape[-1]
    if softmax and expert_bias is not None:
        raise ValueError("expert_bias: expected None, as score_function is 'softmax'")
    if topk_indices is not None and (
        mask != "bool"
        or topk_indices.shape != (*logits.shape[:-1], topk)
        or topk_indices.dtype not in (torch.int16, torch.int32, torch.int64)
    ):
        raise ValueError(
            f"topk_indices: expected integers {[*logits.shape[:-1], topk]} and the default format, "
            f"got {topk_indices.dtype} {[*topk_indices.shape]}"
        )
    ids, weights = route(
        logits,
        topk,
        score,
        not use_pre_softmax if softmax else topk > 1,
        expert_bias,
        1.0 if scaling_factor is None else scaling_factor,
        epsilon=0.0 if softmax else _EPSILON,
        **_groups(experts, topk, num_groups, group_topk, softmax and not use_pre_softmax),
    )
    arguments = {"ids": ids, "values": weights, "num_experts": experts}
    types = {"dtype": dtype_name(logits.dtype), "mask": mask if topk_indices is None else None}
    dense = run("to_dense", arguments | types)
    return dense[0], dense[1] if topk_indices is None else topk_indices.copy_(ids)


def fused_compute_score_for_moe_aux_loss(
    logits: Tensor,
    topk: int,
    score_function: str,
    routing_map_format: RoutingMapFormat | int | str = RoutingMapFormat.BYTEMAP,
) -> tuple[Tensor, Tensor]:
    """Returns the routing map, and float32 scores that are normalised over all experts."""
    score, mask = _check_score(logits, score_function), _mask_dtype(routing_map_format)
    ids = route(logits.detach(), topk)[0]  # every score rises with its logit
    arguments = {"ids": ids, "num_experts": logits.shape[-1], "dtype": "float32", "mask": mask}
    routing_map = run("to_dense", arguments)[0]
    if score == "softmax":
        return routing_map, logits.softmax(-1, torch.float32)
    if score == "sigmoid":
        scores = logits.float().sigmoid()
    else:  # the floor keeps the root's slope finite where softplus underflows
        scores = torch.nn.functional.softplus(logits.float()).clamp_min(1e-37).sqrt()
    return routing_map, scores / (scores.sum(-1, keepdim=True) + _EPSILON)


def fused_moe_aux_loss(
    probs: Tensor,
    tokens_per_expert: Tensor,
    total_num_tokens: int | Tensor,
    num_experts: int,
    topk: int,
    coeff: float,
) -> Tensor:
    if tokens_per_expert.shape != probs.shape[-1:]:
        raise ValueError(
            f"tokens_per_expert: expected shape {[probs.shape[-1]]}, "
            f"got {[*tokens_per_expert.shape]}"
        )
    sums = probs.reshape(-1, probs.shape[-1]).sum(0, dtype=torch.float32)
    weighted = (sums * tokens_per_expert.float()).sum() * (num_experts * coeff / topk)
    return (weighted / total_num_tokens / total_num_tokens).to(probs.dtype)
