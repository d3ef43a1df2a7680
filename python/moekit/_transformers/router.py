"""What takes the place of a known router's forward method."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from moekit._ops.routing import route
from moekit._transformers import experts
from moekit._transformers.families import Family


@dataclass
class Routing:
    """Kept on the router as `_moekit_routing`."""

    family: Family
    config: Any  # of the experts beside it, which says who will read the ids
    replaced: Any  # an instance's own forward, to put back
    forced_ids: Tensor | None = None


def forward(router: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    routing: Routing = router._moekit_routing
    tokens = (
        hidden_states
        if hidden_states.ndim == 2
        else hidden_states.reshape(-1, hidden_states.shape[-1])
    )
    logits, options = routing.family.rule(router, tokens, *args, **kwargs)
    if routing.forced_ids is not None:
        options["ids"] = routing.forced_ids.to(logits.device)
    ours = vars(routing.config).get("_experts_implementation_internal") == experts.NAME
    ids, weights = route(logits, router.top_k, **options)
    results = (logits, weights, ids if ours else ids.long())
    return tuple([results[place] for place in routing.family.order])
