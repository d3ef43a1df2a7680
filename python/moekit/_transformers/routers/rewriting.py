"""A router's graph with `route` in the place of the steps that it matched, as a function."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from moekit._transformers.routers.rules import Match, name_of, spread
from moekit._transformers.routers.tracing import UnsupportedError

_PRODUCTS = "linear", "matmul", "mm", "addmm", "einsum"
# Like routers share one function, so that torch.compile takes their layers for one.
_FUNCTIONS: dict[tuple[str, bool], Callable[..., Any]] = {}


def _zero_scores(logits: Tensor) -> Tensor:
    return logits.new_zeros(1, logits.shape[-1], dtype=torch.float32)


def _drop_if_unused(node: Node) -> None:
    if not node.users and node.op != "placeholder":
        sources = node.all_input_nodes
        node.graph.erase_node(node)
        for source in sources:
            if source in node.graph.nodes:
                _drop_if_unused(source)


def _put_route_in(graph: Graph, match: Match) -> None:
    with graph.inserting_before(next(iter(graph.nodes))):
        chooser = graph.placeholder("moekit_chooser")
    logits, bias = match.logits, match.bias
    given = match.ids if match.top_k is None else None
    before_cast = logits.all_input_nodes[0] if name_of(logits) == "float" else logits
    order = list(graph.nodes)
    last_input = max((node for node in (logits, bias, given) if node), key=order.index)
    with graph.inserting_before(last_input.next):
        if bias is not None and bias.op == "call_module":
            bias = graph.call_module(
                str(bias.target), (graph.call_function(_zero_scores, (logits,)),)
            )
        source = logits if match.is_dense else before_cast
        routed = graph.call_method("route", (chooser, source, bias, given))
        ids, weights = (graph.call_function(operator.getitem, (routed, place)) for place in (0, 1))
        if match.is_dense:
            weights = graph.call_function(spread, (logits, ids, weights))
    for node in list(graph.find_nodes(op="call_function", target=operator.getitem, sort=False)):
        if name_of(node.all_input_nodes[0]) == "topk" and not node.users:  # the values, unread
            graph.erase_node(node)
    match.weights.replace_all_uses_with(weights)
    _drop_if_unused(match.weights)
    if match.ids in graph.nodes:
        match.ids.replace_all_uses_with(ids, lambda user: user is not routed)
        _drop_if_unused(match.ids)
    if any(name_of(node) == "topk" for node in graph.nodes):
        raise UnsupportedError("it has other uses for its top-k")


def _turns_autocast_off(graph: Graph) -> bool:
    products = [n for n in graph.nodes if name_of(n) in _PRODUCTS or n.op == "call_module"]
    states = {node.meta["autocast"] for node in products if "autocast" in node.meta}
    if len(states) > 1:
        raise UnsupportedError("it turns autocast off for only some of its products")
    return states == {False}


def _without_autocast(forward: Callable[..., Any]) -> Callable[..., Any]:
    def exact(router: Any, chooser: Any, *args: Any, **kwargs: Any) -> Any:
        tokens = args[0] if args else next(iter(kwargs.values()))
        with torch.autocast(tokens.device.type, enabled=False):
            return forward(router, chooser, *args, **kwargs)

    return exact


def rewrite(graph: Graph, match: Match) -> Callable[..., Any]:
    """The result takes a router, an object whose `route` it calls, and the router's arguments."""
    _put_route_in(graph, match)
    code, is_exact = graph.python_code("self"), _turns_autocast_off(graph)
    if (code.src, is_exact) not in _FUNCTIONS:
        names = dict(code.globals)
        exec(code.src, names)
        forward = names["forward"]
        _FUNCTIONS[code.src, is_exact] = _without_autocast(forward) if is_exact else forward
    return _FUNCTIONS[code.src, is_exact]
