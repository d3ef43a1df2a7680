"""vLLM's routers as calls of `route`. What they do with the ids, such as recording them, stays."""

from __future__ import annotations

import types
from typing import Any

import torch

import moekit
from moekit.compat._vllm.support import Unsupported

_ROUTERS = "FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter", "CPURouter"
_SCORES = {"softmax": "softmax", "sigmoid": "sigmoid", "sqrtsoftplus": "sqrt_softplus"}
_EXTRAS = {
    "custom_routing_function": "a function of the model's own",
    "_hash_indices_table": "a table of tokens",
    "bias_vl": "a second bias for images",
}


def options_of(router: Any) -> dict[str, Any]:
    bias = getattr(router, "e_score_correction_bias", None)
    options = {
        "score": _SCORES[router.scoring_func],
        "normalize": router.renormalize,
        "bias": None if bias is None else bias.detach(),
        "scale": getattr(router, "routed_scaling_factor", 1.0),
        "epsilon": 0.0 if router.scoring_func == "softmax" else 1e-20,
    }
    if getattr(router, "use_grouped_topk", hasattr(router, "topk_group")):
        options["groups"], options["top_groups"] = router.num_expert_group, router.topk_group
        options["group_score"] = "max" if bias is None else "top2"
    return options


def _route(
    router: Any,
    hidden_states: torch.Tensor,
    router_logits: torch.Tensor,
    indices_type: torch.dtype | None,
    *,
    input_ids: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    ids, weights = moekit.route(router_logits, router.top_k, **options_of(router))
    return weights, ids


def take_over(router: Any) -> None:
    if type(router).__name__ not in _ROUTERS:
        raise Unsupported(f"it is done by {type(router).__name__}")
    for name, what in _EXTRAS.items():
        if getattr(router, name, None) is not None:
            raise Unsupported(f"it uses {what}")
    if getattr(router, "num_fused_shared_experts", 0):
        raise Unsupported("it appends shared experts")
    if router.scoring_func not in _SCORES:
        raise Unsupported(f"its score is {router.scoring_func}")
    options, experts = options_of(router), router.global_num_experts
    groups = options.get("groups", 1)
    size, rest = divmod(experts, groups)
    if "groups" in options and (rest or size < 2 or size * options["top_groups"] < router.top_k):
        raise Unsupported(f"its {experts} experts are in {groups} groups")
    router._compute_routing = types.MethodType(_route, router)
