"""A block that is only a router's product, its choice and the experts, as one call of `layer`.

That pays while decoding, where Python takes longer than the device. The call skips the router and
the experts as modules, so it is made only while nothing could tell.
"""

from __future__ import annotations

from collections.abc import Callable
from inspect import isbuiltin
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.fx import Graph
from torch.nn import functional

from moekit._ops.layer import FEW_TOKENS, in_one_call
from moekit._transformers import overrides
from moekit._transformers.adapters.factors import OPTIONS, active_factors, lends
from moekit._transformers.choice import own_products_win
from moekit._transformers.experts import for_product, whole_arguments
from moekit._transformers.graphs.proxies import UnsupportedError
from moekit._transformers.graphs.steps import is_all_of_its_graph, match
from moekit._transformers.graphs.tracing import Finding, Trace, is_out_of_date
from moekit._transformers.layers import Layer, asks_its_config
from moekit._transformers.routers.fused import Router
from moekit._transformers.settings import NAME, settings_of

_TOKENS = "placeholder", "?"
_ROWS = "reshape", _TOKENS, -1, "?"
_ROUTED = "call", "?router", _ROWS
_IDS, _WEIGHTS = ("getitem", _ROUTED, "?ids"), ("getitem", _ROUTED, "?weights")
_SIZES = [("getitem", ("shape", _TOKENS), place) for place in (0, 1)]
_BLOCK = "reshape", ("call", "?experts", _ROWS, _IDS, _WEIGHTS), *_SIZES, "?"


class _Shape(NamedTuple):
    router: str
    experts: str
    ids_and_weights: tuple[int, int]
    """Their places among the router's results."""
    returns_weights: bool


def _shape_of(graph: Graph) -> _Shape:
    (results,) = graph.output_node().args
    y, *others = results if isinstance(results, tuple) else (results,)
    found = match(_BLOCK, y)
    if not found or not is_all_of_its_graph(found) or len(graph.find_nodes(op="call_module")) != 2:
        raise UnsupportedError("it has other steps")
    if isinstance(results, tuple) and not (len(others) == 1 and match(_WEIGHTS, *others, **found)):
        raise UnsupportedError("it has other results")
    return _Shape(found["router"], found["experts"], (found["ids"], found["weights"]), bool(others))


class WholeBlock(overrides.Override):
    SAVED = ("finding",)
    finding: Finding[_Shape] | None = None

    def shape(self, trace: Trace) -> _Shape:
        return _shape_of(trace.follow(trace.sandbox.function(self.stock), {"tokens": True}))

    def _look(self, trace: Trace) -> _Shape:
        shape = self.shape(trace)
        router, experts = (getattr(trace.module, name) for name in shape[:2])
        skipped: dict[tuple[str, ...], Any] = {(shape.router,): router, (shape.experts,): experts}
        while lends(experts):
            skipped[(*list(skipped)[-1], "base_layer")] = experts = experts.base_layer
        for path, part in skipped.items():
            trace.sandbox.skip(part, path)
            trace.guards.forward(path, part)
        if not (overrides.is_reached(router) and asks_its_config(experts)) or any(
            "forward" in vars(part) for part in (router, experts)
        ):
            raise UnsupportedError("a part's forward method has been replaced")
        return shape

    def _try(self, block: Any, x: Tensor) -> Any:
        if is_out_of_date(self.finding, block):
            self.finding = Finding(block, self._look)
        shape = self.finding.result  # type: ignore[union-attr]
        if shape is None or not isbuiltin(functional.linear):
            return None
        router, experts = getattr(block, shape.router), getattr(block, shape.experts)
        lora: dict[str, Any] = {}
        while lends(experts):
            if experts.disable_adapters or experts.merged or experts.parameter_name not in OPTIONS:
                return None
            lora, experts = lora | active_factors(experts), experts.base_layer
        override, settings = overrides.override_of(router), settings_of(experts)
        if not (isinstance(override, Router) and override.choice is None and settings):
            return None
        plain, form = getattr(override.rule(router), "plain", None), settings.form(experts)
        if not plain or plain.ids_and_weights != shape.ids_and_weights or form.whole is None:
            return None
        down, slots = experts.down_proj, x.numel() // x.shape[-1] * plain.top_k
        if (
            experts.config._experts_implementation != NAME
            or for_product(x, down) is not x
            or not (form.needs_own_products or own_products_win(x, slots, down))
        ):
            return None
        gate_up, down, options = whole_arguments(experts, form, down)
        weight, bias = plain.operands(router)
        inputs = x, weight, gate_up, down, plain.top_k, bias
        results = in_one_call(*inputs, shape.returns_weights, plain.options | options | lora)
        if results is None:
            return None
        return (results[0], results[3].flatten(0, 1)) if shape.returns_weights else results[0]

    def run(self, stock: Callable[..., Any], block: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (is_compiling() or torch.is_grad_enabled() or kwargs) and len(args) == 1:
            x = args[0]
            is_few = type(x) is Tensor and x.ndim == 3 and 0 < x.numel() <= FEW_TOKENS * x.shape[2]
            if is_few and (result := self._try(block, x)) is not None:
                return result
        return stock(block, *args, **kwargs)


def patch(layer: Layer) -> None:
    for block in layer.blocks:
        override, was_training = WholeBlock(block), block.training
        block.training = False  # as it will be when it decodes
        shape = Finding(block, override.shape).result
        block.training = was_training
        if shape is not None and "." not in shape.router + shape.experts:
            overrides.install(block, override)
