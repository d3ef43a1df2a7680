"""Llama 4, whose stock block sends every token through every expert, mostly times zero."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moekit._transformers import experts, overrides
from moekit._transformers.graphs.guards import may_be_changed_by_hooks
from moekit._transformers.graphs.proxies import UnsupportedError
from moekit._transformers.graphs.steps import Step, is_all_of_its_graph, match
from moekit._transformers.graphs.tracing import Finding, Trace, can_look, is_out_of_date
from moekit._transformers.invariance import Block
from moekit._transformers.layers import Layer, is_llama4
from moekit._transformers.settings import Settings

_FIRST = "bmm", ("reshape", ("placeholder", "?"), "?", -1, "?"), ("get_attr", "gate_up_proj")
_GATE, _UP = (("getitem", ("chunk", _FIRST, 2, -1), place) for place in (0, 1))
_SECOND = "bmm", ("mul", _UP, ("call", "act_fn", _GATE)), ("get_attr", "down_proj")
_EXPERTS = "reshape", _SECOND, -1, "?"

_ROWS = "reshape", ("placeholder", "?"), -1, "?"
_SCORES, _LOGITS = (("getitem", ("call", "router", _ROWS), place) for place in (0, 1))
_COUNT = "getitem", ("shape", _SCORES), 1
_SCALED = "mul", ("repeat", _ROWS, _COUNT, 1), ("reshape", ("transpose", _SCORES, 0, 1), -1, 1)
_SUMMED = "sum", ("reshape", ("call", "experts", _SCALED), _COUNT, -1, "?"), 0, False
_BLOCK = "add", ("call", "shared_expert", _ROWS), _SUMMED


def _require(trace: Trace, forward: Callable[..., Any], *patterns: Step) -> None:
    """That `forward` returns just these."""
    graph = trace.follow(trace.sandbox.function(forward), {"tokens": True})
    (results,) = graph.output_node().args
    results = results if isinstance(results, tuple) else (results,)
    found = [match(*pair) for pair in zip(patterns, results, strict=False)]
    if len(results) != len(patterns) or not all(found) or not is_all_of_its_graph(found[0]):  # type: ignore[arg-type]
        raise UnsupportedError("their code, or their block's, is not Llama 4's")


class Experts(overrides.Override):
    SAVED = ("settings",)

    def __init__(self, module: Any, batch_invariant: bool, quantize_tokens: bool) -> None:
        super().__init__(module)
        self.settings = Settings(module, batch_invariant, quantize_tokens)

    def run(self, stock: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 3:
            return stock(module, *args, **kwargs)
        return experts.run(module, self.settings.form(module), *args, **kwargs)


def _known_top_k(router: Any) -> int | None:
    """How many of a token's scores are not zero, unless a hook or unknown code makes them."""
    if may_be_changed_by_hooks(router) or not overrides.is_reached(router):
        return None
    rule = overrides.override_of(router).rule(router)
    return rule.top_k if rule is not None and rule.is_dense else None


class _SparseBlock(Block):
    SAVED = ("batch_invariant", "finding")
    finding: Finding[bool] | None = None

    def _look(self, trace: Trace) -> bool:
        _require(trace, self.stock, _BLOCK, _LOGITS)
        within = trace.module.experts.named_modules(prefix="experts")
        found = {name: module for name, module in within if is_llama4(module)}
        for name, module in found.items():
            trace.guards.forward(tuple(name.split(".")), module)
        if not (found and all(map(overrides.is_reached, found.values()))):
            raise UnsupportedError("their forward method has been replaced")
        for module in found.values():
            _require(Trace(module), overrides.override_of(module).stock, _EXPERTS)
        return True

    def why_not(self, block: Any) -> str | None:
        if is_out_of_date(self.finding, block):
            if not can_look():
                return "it has changed"
            self.finding = Finding(block, self._look)
        return self.finding.why_not  # type: ignore[union-attr]

    def body(self, stock: Callable[..., Any], block: Any, /, hidden_states: Tensor) -> Any:  # type: ignore[override]
        if self.why_not(block):
            return stock(block, hidden_states)
        x = hidden_states.reshape(-1, hidden_states.shape[-1])
        scores, logits = block.router(x)
        if top_k := _known_top_k(block.router):
            weights, ids = scores.topk(top_k, dim=-1)
        else:  # a slot for each expert, which is empty where the score is zero
            every = torch.arange(scores.shape[-1], device=x.device)
            weights, ids = scores, every.where(scores != 0, -1)
        return block.shared_expert(x) + block.experts(x, ids, weights), logits


def patch(layer: Layer, batch_invariant: bool, quantize_tokens: bool) -> None:
    for module in layer.experts:
        overrides.install(module, Experts(module, batch_invariant, quantize_tokens))
    for block in layer.blocks:
        overrides.install(block, override := _SparseBlock(block, batch_invariant))
        override.why_not(block)


def why_not(layer: Layer) -> str | None:
    if not all(map(overrides.is_reached, layer.blocks)):
        return "their block's forward method has been replaced"
    return overrides.override_of(layer.blocks[-1]).why_not(layer.blocks[-1])  # type: ignore[no-any-return]
