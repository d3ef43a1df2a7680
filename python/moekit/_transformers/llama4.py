"""Llama 4, whose stock block sends every token through every expert, mostly times zero."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from moekit._transformers import experts, overrides
from moekit._transformers.invariance import Block
from moekit._transformers.layers import Layer
from moekit._transformers.settings import Settings


class Experts(overrides.Override):
    def __init__(self, module: Any, batch_invariant: bool) -> None:
        super().__init__(module)
        self.settings = Settings(module, batch_invariant, weights_on_input=True)

    def run(self, stock: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 3:
            return stock(module, *args, **kwargs)
        return experts.run(module, self.settings, *args)


class _SparseBlock(Block):
    def body(self, stock: Callable[..., Any], block: Any, /, hidden_states: Tensor) -> Any:  # type: ignore[override]
        x = hidden_states.reshape(-1, hidden_states.shape[-1])
        scores, logits = block.router(x)
        weights, ids = scores.topk(block.top_k, dim=-1)
        return block.shared_expert(x) + block.experts(x, ids, weights), logits


def patch(layer: Layer, batch_invariant: bool) -> None:
    for module in layer.experts:
        overrides.install(module, Experts(module, batch_invariant))
    if why_not(layer) is None:
        for block in layer.blocks:
            overrides.install(block, _SparseBlock(block, batch_invariant))


def why_not(layer: Layer) -> str | None:
    for module in layer.experts:
        if not overrides.is_reached(module):
            return "their forward method has been replaced"
        if overrides.override_of(module).settings.whole is None:
            return "`activate` cannot express their gate"
    return None
