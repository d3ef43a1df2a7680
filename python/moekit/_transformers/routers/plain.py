"""Routers that are one product and `route`, and so can be left to `layer`."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from moekit._transformers.graphs.steps import is_size, match, step_of
from moekit._transformers.routers.rules import Match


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
    return node is tokens or bool(match(("reshape", "?tokens", -1, "?"), node, tokens=tokens))


def find_plain(graph: Graph, rule: Match) -> PlainRouter | None:
    """`graph` has been rewritten, so it takes a chooser and then the tokens."""
    chooser, tokens, *_, end = graph.nodes
    (routed,) = chooser.users
    _, product, *extras = routed.args
    (results,), (name, *inputs) = end.args, step_of(product)
    if rule.top_k is None or any(extras) or name != "linear" or not isinstance(results, tuple):
        return None
    rows, *operands = inputs
    if rule.shape[0] not in (None, 2) or not is_rows_of(rows, tokens):
        return None
    if any(each is not None and (each.op != "get_attr" or "." in each.target) for each in operands):
        return None
    places = {step_of(part)[2]: results.index(part) for part in routed.users if part in results}
    # Any other step might change something, or keep it.
    known = {chooser, tokens, rows, *operands, product, routed, *routed.users, end}
    widened = "cast", product, torch.float32
    if len(places) != 2 or not all(
        node in known or is_size(node) or step_of(node) == widened for node in graph.nodes
    ):
        return None
    weight, bias = (None if each is None else each.target for each in operands)
    return PlainRouter(str(weight), bias, rule.top_k, rule.options, (places[0], places[1]))
