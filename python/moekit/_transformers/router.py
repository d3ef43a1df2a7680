"""What takes the place of a known router's forward method."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import moekit
from moekit._transformers import experts
from moekit._transformers.families import Family


@dataclass
class Routing:
    """Kept on the router as `_moekit_routing`."""

    family: Family
    config: Any  # of the experts beside it, which says who will read the ids
    permutes: bool  # whether those experts get the very tokens that the router gets
    replaced: Any  # an instance's own forward, to put back
    forced_ids: Tensor | None = None


def forward(router: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    routing: Routing = router._moekit_routing
    tokens = hidden_states.reshape(-1, hidden_states.shape[-1])
    logits, options = routing.family.rule(router, tokens, *args, **kwargs)
    if routing.forced_ids is not None:
        options["ids"] = routing.forced_ids.to(logits.device)
    ours = routing.config._experts_implementation == experts.NAME
    if ours and routing.permutes and not torch.compiler.is_compiling():
        ids, weights, plan, rows = moekit.route_permute(tokens, logits, router.top_k, **options)
        ids._moekit_permuted = experts.Permuted(tokens, experts.version_of(tokens), plan, rows)
    else:
        ids, weights = moekit.route(logits, router.top_k, **options)
    results = (logits, weights, ids if ours else ids.long())
    return tuple(results[place] for place in routing.family.order)
