"""A router's graph with `route` in the place of the steps that it matched, as a function."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from moekit._torch.gate import autocast_dtype
from moekit._transformers.graphs.proxies import UnsupportedError
from moekit._transformers.graphs.steps import may_be_seen, step_of
from moekit._transformers.routers.rules import Match

_PRODUCTS = "linear", "matmul", "mm", "addmm", "einsum"
# Like routers share one function, so that torch.compile takes their layers for one.
_FUNCTIONS: dict[tuple[Any, ...], Callable[..., Any]] = {}


def _spread(logits: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """The weights in a row of all the experts. No expert, whose weight is 0, adds to the first."""
    return weights.new_zeros(logits.shape).scatter_add(-1, ids.clamp(min=0), weights)


def _typed_like(weights: Tensor, other: Tensor) -> Tensor:
    """On a GPU, autocast gives the router's own softmax and sums in float32 too."""
    return weights if weights.is_cuda and autocast_dtype(weights) else weights.to(other.dtype)


def _drop_if_unused(node: Node) -> None:
    if not node.users and node.op != "placeholder":
        sources = node.all_input_nodes
        node.graph.erase_node(node)
        for source in sources:
            if source in node.graph.nodes:
                _drop_if_unused(source)


def _source_of_type(match: Match) -> Node | None:
    """A node before the rule that has the type of its weights, or None for float32."""
    node: Any = match.weights
    while isinstance(node, Node) and node in match.steps:
        name, *operands = step_of(node)
        is_typed = name == "cast" or (name == "softmax" and operands[-1] is not None)
        node = operands[-1] if is_typed else node.all_input_nodes[0]
    return node if isinstance(node, Node) else None


def _put_route_in(graph: Graph, match: Match) -> None:
    with graph.inserting_before(next(iter(graph.nodes))):
        chooser = graph.placeholder("moekit_chooser")
    logits, bias, given = match.logits, match.bias, match.ids if match.top_k is None else None
    # The router's own code goes on in the type that it had. Its results may stay in float32.
    is_result = not match.is_dense and all(user.op == "output" for user in match.weights.users)
    typed = None if is_result else _source_of_type(match)
    inputs = logits, bias, given, typed, min(match.steps).prev
    place = max(node for node in inputs if node is not None)
    with graph.inserting_before(place.next):
        routed = graph.call_method("route", (chooser, logits, bias, given))
        ids, weights = (graph.call_function(operator.getitem, (routed, part)) for part in (0, 1))
        if typed is not None:
            weights = graph.call_function(_typed_like, (weights, typed))
        if match.is_dense:
            weights = graph.call_function(_spread, (logits, ids, weights))
    for node in list(graph.nodes):
        step = step_of(node)
        if step[0] == "getitem" and step_of(step[1])[0] == "topk" and not node.users:
            graph.erase_node(node)
    match.weights.replace_all_uses_with(weights)
    _drop_if_unused(match.weights)
    if match.ids in graph.nodes:
        match.ids.replace_all_uses_with(ids, lambda user: user is not routed)
        _drop_if_unused(match.ids)
    is_chosen_twice = given is None and any(step_of(node)[0] == "topk" for node in graph.nodes)
    if is_chosen_twice or any(user < routed for user in (*ids.users, *weights.users)):
        raise UnsupportedError("it has other uses for its top-k")
    if not all(node.meta.get("grad", True) or node.op == "get_attr" for node in graph.nodes):
        raise UnsupportedError("it turns gradients off for some of its steps")


def may_start_over(graph: Graph) -> bool:
    """Whether the steps before `route` leave nothing changed."""
    (routed,) = next(iter(graph.nodes)).users
    return not any(may_be_seen(node) for node in graph.nodes if node < routed)


def returns_dense_weights(graph: Graph) -> bool:
    """Whether its first result is `route`'s weights, in a row of all the experts."""
    (results,) = graph.output_node().args
    return isinstance(results, tuple) and getattr(results[0], "target", None) is _spread


def _turns_autocast_off(graph: Graph) -> bool:
    products = [
        node
        for node in graph.nodes
        if getattr(node.target, "__name__", node.target) in _PRODUCTS or node.op == "call_module"
    ]
    states = {node.meta["autocast"] for node in products if "autocast" in node.meta}
    if len(states) > 1:
        raise UnsupportedError("it turns autocast off for only some of its products")
    return states == {False}


def _without_autocast(forward: Callable[..., Any]) -> Callable[..., Any]:
    def exact(router: Any, chooser: Any, tokens: Tensor, *others: Any) -> Any:
        with torch.autocast(tokens.device.type, enabled=False):
            return forward(router, chooser, tokens, *others)

    return exact


def rewrite(graph: Graph, match: Match) -> Callable[..., Any]:
    """The result takes a router, an object whose `route` it calls, and the router's arguments."""
    _put_route_in(graph, match)
    code, is_exact = graph.python_code("self"), _turns_autocast_off(graph)
    key = code.src, is_exact, *(node.target for node in graph.nodes)
    if key not in _FUNCTIONS:
        names = dict(code.globals)
        exec(code.src, names)
        _FUNCTIONS[key] = _without_autocast(names["forward"]) if is_exact else names["forward"]
    return _FUNCTIONS[key]
