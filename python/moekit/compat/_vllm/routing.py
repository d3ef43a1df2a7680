"""vLLM's routers as calls of `route`. What they do with the ids, such as recording them, stays."""

from __future__ import annotations

import types
from typing import Any

import torch
from vllm import envs
from vllm.forward_context import get_forward_context, is_forward_context_available

import moekit

_ROUTERS = "FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter", "CPURouter"
_SCORES = {"softmax": "softmax", "sigmoid": "sigmoid", "sqrtsoftplus": "sqrt_softplus"}
# moekit follows these attributes, or they do not change the choice. Any other has to be unset.
_KNOWN = {
    *vars(torch.nn.Module()),
    *("top_k", "global_num_experts", "scoring_func", "renormalize", "routed_scaling_factor"),
    *("e_score_correction_bias", "use_grouped_topk", "num_expert_group", "topk_group"),
    *("capture_fn", "_routing_replay_out", "skip_padding"),
    *("shared_expert_weight", "image_sentinel_lo"),
}
_MEANINGS = {
    "custom_routing_function": "a function of the model's own",
    "_hash_indices_table": "a table of tokens",
    "bias_vl": "a second bias for images",
    "num_fused_shared_experts": "shared experts among the others",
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
    if _has_groups(router):
        options["groups"], options["top_groups"] = router.num_expert_group, router.topk_group
        options["group_score"] = "max" if bias is None else "top2"
    return options


def _has_groups(router: Any) -> bool:
    return getattr(router, "use_grouped_topk", hasattr(router, "topk_group"))


def real_tokens(count: int) -> torch.Tensor | None:
    """False for the rows that fill a CUDA graph's batch, which get no expert."""
    # A lone row is no filling, and vLLM traces this only on a CPU, which fills nothing.
    if torch.compiler.is_compiling() or count == 1 or not is_forward_context_available():
        return None
    context = get_forward_context()
    # With data parallelism these are all ranks' rows, of which the context marks only its own.
    skips = envs.VLLM_MOE_SKIP_PADDING and context.dp_metadata is None
    padding = context.is_padding if skips else None
    return None if padding is None or len(padding) < count else ~padding[:count]


def obstacle(router: Any) -> str | None:
    """Asked at each call, as models set a router's attributes after they have built it."""
    if not hasattr(router, "_moekit_unknown"):
        return f"it is done by {type(router).__name__}"
    for name in router._moekit_unknown:
        value = getattr(router, name)
        if value is not None and not (isinstance(value, int) and value == 0):
            return f"it uses {_MEANINGS.get(name, name)}"
    if router.scoring_func not in _SCORES:
        return f"its score is {router.scoring_func}"
    if _has_groups(router):
        experts, groups = router.global_num_experts, router.num_expert_group
        size = experts // groups
        if experts % groups or size < 2 or size * router.topk_group < router.top_k:
            return f"its {experts} experts are in {groups} groups"
    return None


def _route(
    router: Any,
    hidden_states: torch.Tensor,
    router_logits: torch.Tensor,
    indices_type: torch.dtype | None,
    **inputs: Any,
) -> Any:
    if obstacle(router) or any(name != "input_ids" for name in inputs):
        stock = type(router)._compute_routing
        return stock(router, hidden_states, router_logits, indices_type, **inputs)
    mask = real_tokens(router_logits.shape[0])
    ids, weights = moekit.route(router_logits, router.top_k, mask=mask, **options_of(router))
    return weights, ids


def is_only_route(router: Any) -> bool:
    """Nothing records, replays or replaces what `route` chooses."""
    own = vars(router)
    return (
        getattr(own.get("_compute_routing"), "__func__", None) is _route
        and not ("select_experts" in own or "_select_experts" in own)
        and router.capture_fn is None
        and own.get("_routing_replay_out") is None
        and not obstacle(router)
    )


def take_over(router: Any) -> None:
    if type(router).__name__ in _ROUTERS and not hasattr(router, "_moekit_unknown"):
        own = vars(router)  # it is a module only in later versions
        names = {*own, *own.get("_parameters", ()), *own.get("_buffers", ())}
        router._moekit_unknown = tuple(sorted(names - _KNOWN))
        router._compute_routing = types.MethodType(_route, router)
