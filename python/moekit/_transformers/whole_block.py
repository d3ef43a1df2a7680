"""A block that is only a router's product, its choice and the experts, as one call of `layer`.

That pays while decoding, where Python takes longer than the device. The call skips the router and
the experts as modules, so it is made only while nothing could tell.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.fx import Graph, Node

from moekit._ops.layer import FEW_TOKENS, in_one_call
from moekit._torch import shortcuts
from moekit._transformers import overrides
from moekit._transformers.choice import own_products_win
from moekit._transformers.experts import for_product, whole_arguments
from moekit._transformers.layers import Layer
from moekit._transformers.routers.fused import Router
from moekit._transformers.routers.plain import PlainRouter, is_rows_of
from moekit._transformers.routers.rules import name_of
from moekit._transformers.routers.tracing import Constants, Trace, UnsupportedError
from moekit._transformers.settings import NAME, settings_of


class _Shape(NamedTuple):
    router: str
    experts: str
    ids_and_weights: tuple[int, int]
    """Their places among the router's results."""
    returns_weights: bool


def _place_among_results(node: Any, call: Node) -> int:
    if getattr(node, "target", None) is not operator.getitem or node.args[0] is not call:
        raise UnsupportedError("it changes what its router gives")
    return int(node.args[1])


def _is_size_of(node: Any, tokens: Node, place: int) -> bool:
    if getattr(node, "target", None) is not operator.getitem:
        return False
    shape, index = node.args
    return index == place and shape.args in ((tokens, "shape"), (tokens,))


def _restores_shape(node: Any, rows: Node, tokens: Node) -> bool:
    """Whether it gives `rows` the first two sizes of the tokens, and any third."""
    if not isinstance(node, Node) or name_of(node) not in ("view", "reshape"):
        return False
    source, *sizes = node.args
    return (source is rows and len(sizes) == 3) and all(
        _is_size_of(sizes[place], tokens, place) for place in (0, 1)
    )


def _match(graph: Graph) -> _Shape:
    steps = [n for n in graph.nodes if name_of(n) not in ("getattr", "getitem", "size")]
    if [n.op for n in steps[2:4]] != ["call_module"] * 2 or len(steps) != 6:
        raise UnsupportedError("it has other steps")
    tokens, rows, router, experts, _, end = steps
    y, *others = end.args[0] if isinstance(end.args[0], tuple) else end.args
    if not is_rows_of(rows, tokens) or not _restores_shape(y, experts, tokens):
        raise UnsupportedError("it changes its tokens")
    if router.kwargs or experts.kwargs or router.args != (rows,) or len(experts.args) != 3:
        raise UnsupportedError("it passes other arguments")
    first, ids, weights = experts.args
    if first is not rows or (isinstance(end.args[0], tuple) and others != [weights]):
        raise UnsupportedError("it has other results")
    places = _place_among_results(ids, router), _place_among_results(weights, router)
    return _Shape(router.target, experts.target, places, bool(others))


def _is_unwatched(module: Any, kind: Any, forward: Any) -> bool:
    return (
        type(module) is kind
        and kind.forward is forward
        and "forward" not in module.__dict__
        and not shortcuts.has_forward_hooks(module)
    )


class WholeBlock(overrides.Override):
    def __init__(self, block: Any) -> None:
        super().__init__(block)
        self._follow(block)
        self.kinds = tuple((type(part), type(part).forward) for part in self._parts(block))

    def _follow(self, block: Any) -> None:
        trace, was_training = Trace(block), block.training
        block.training = False  # as it will be when it decodes
        try:
            trace.follow(self.owner, self.stock)
        finally:
            block.training = was_training
        self.shape, self.constants = _match(trace.graph), Constants(trace)

    def _parts(self, block: Any) -> tuple[Any, Any]:
        return getattr(block, self.shape.router), getattr(block, self.shape.experts)

    def _plain_router(self, block: Any, router: Any, experts: Any) -> PlainRouter | None:
        override = overrides.override_of(router)
        if not (
            self.kinds
            and _is_unwatched(router, *self.kinds[0])
            and _is_unwatched(experts, *self.kinds[1])
            and isinstance(override, Router)
            and override.choice is None
            and self.constants.hold_for(block)
        ):
            return None
        plain = getattr(override.rule_for(router), "plain", None)
        return plain if plain and plain.ids_and_weights == self.shape.ids_and_weights else None

    def _try(self, block: Any, x: Tensor) -> Any:
        router, experts = self._parts(block)
        if not (plain := self._plain_router(block, router, experts)):
            return None
        settings, down = settings_of(experts), experts.down_proj
        if not settings or settings.whole is None or experts.config._experts_implementation != NAME:
            return None
        slots = x.numel() // x.shape[-1] * plain.top_k
        if for_product(x, down) is not x or not (
            settings.needs_own_products or own_products_win(x, slots, down)
        ):
            return None
        gate_up, down, options = whole_arguments(experts, settings, down)
        weight, bias = plain.operands(router)
        inputs = x, weight, gate_up, down, plain.top_k, bias
        results = in_one_call(*inputs, self.shape.returns_weights, plain.options | options)
        if results is None:
            return None
        return (results[0], results[3].flatten(0, 1)) if self.shape.returns_weights else results[0]

    def run(self, stock: Callable[..., Any], block: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (is_compiling() or torch.is_grad_enabled() or kwargs) and len(args) == 1:
            x = args[0]
            is_few = type(x) is Tensor and x.ndim == 3 and 0 < x.numel() <= FEW_TOKENS * x.shape[2]
            if is_few and (result := self._try(block, x)) is not None:
                return result
        return stock(block, *args, **kwargs)

    def __deepcopy__(self, memo: Any) -> WholeBlock:
        return self

    def __getstate__(self) -> dict[str, Any]:
        """Methods may not pickle, so a loaded block runs its parts until it is patched again."""
        return vars(self) | {"kinds": ()}


def patch(layer: Layer) -> None:
    for block in layer.blocks:
        try:
            override = WholeBlock(block)
        except UnsupportedError:
            continue
        router, experts = override._parts(block)
        # Another library may have replaced the method that asks the config for an implementation.
        asks_config = "experts_interface" in type(experts).forward.__code__.co_freevars
        if router in layer.routers and experts in layer.experts and asks_config:
            overrides.install(block, override)
