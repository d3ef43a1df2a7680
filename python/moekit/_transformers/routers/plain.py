"""Routers that are one product and `route`, and so can be left to `layer`."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Graph, Node

from moekit._transformers.routers.rules import Match, name_of


class PlainRouter(NamedTuple):
    weight: str
    bias: str | None
    top_k: int
    options: dict[str, Any]
    ids_and_weights: tuple[int, int]
    """Their places among its results."""

    def operands(self, router: Any) -> tuple[Tensor, Tensor | None]:
        return getattr(router, self.weight), None if self.bias is None else getattr(
            router, self.bias
        )


def is_rows_of(node: Any, tokens: Node) -> bool:
    return node is tokens or (
        name_of(node) in ("view", "reshape")
        and len(node.args) == 3
        and node.args[:2] == (tokens, -1)
    )


def find_plain(graph: Graph, match: Match) -> PlainRouter | None:
    """`graph` has been rewritten, so it takes a chooser and then the tokens."""
    chooser, tokens, *_, end = graph.nodes
    (routed,) = chooser.users
    _, product, *extras = routed.args
    results = end.args[0]
    if match.top_k is None or any(extras) or name_of(product) != "linear" or product.kwargs:
        return None
    rows, *operands = product.args
    names = [None if each is None else each.target for each in operands]
    if not (is_rows_of(rows, tokens) and isinstance(results, tuple)) or any(
        each is not None and (each.op != "get_attr" or "." in each.target) for each in operands
    ):
        return None
    places = {
        result.args[1]: place
        for place, result in enumerate(results)
        if getattr(result, "target", None) is operator.getitem and result.args[0] is routed
    }
    # Any other step might change something, or keep it.
    known = {chooser, tokens, rows, *operands, product, routed, *results, end}
    if (
        len(places) != 2
        or not known.issuperset(graph.nodes)
        or any(name_of(result) not in ("linear", "float", "getitem") for result in results)
    ):
        return None
    weight, bias = (*names, None)[:2]
    return PlainRouter(str(weight), bias, match.top_k, match.options, (places[0], places[1]))
