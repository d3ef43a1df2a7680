"""Finding the steps of a router's graph that `route` does. No other step is ever replaced."""

from __future__ import annotations

import math
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from moekit._transformers.graphs.proxies import UnsupportedError
from moekit._transformers.graphs.steps import (
    Found,
    Step,
    ancestors,
    is_number,
    match,
    may_be_seen,
    step_of,
)

_SCORES: dict[str, Step] = {
    "softmax": ("softmax", "?logits", "?dim", "?dtype"),
    "sigmoid": ("sigmoid", "?logits"),
    "sqrt_softplus": ("sqrt", ("softplus", "?logits", 1, 20)),
}
_BEST_GROUPS = ("getitem", ("topk", "?ranks", "?top_groups", "?dim", True), 1)
_IS_BEST = ("unsqueeze", ("scatter", ("zeros_like", "?ranks"), "?across", _BEST_GROUPS, 1), -1)
_IS_ELIGIBLE = ("reshape", ("expand", _IS_BEST, -1, "?groups", "?size"), -1, "?width")
_MASKED = ("masked_fill", "?keys", ("invert", ("bool", _IS_ELIGIBLE)), "?fill")
_IN_GROUPS = ("reshape", "?keys", -1, "?groups", "?size")
_GROUP_MAX = ("getitem", ("max", _IN_GROUPS, -1), 0)
_GROUP_SUM = ("sum", ("getitem", ("topk", _IN_GROUPS, "?best", -1, True), 0), -1, False)
_SUM = ("sum", "?weights", "?dim", True)
_DENSE = ("scatter", ("full_like", "?logits", -math.inf), "?dim", "?ids", "?weights")


class Match(NamedTuple):
    logits: Node
    ids: Node
    weights: Node
    options: dict[str, Any]
    bias: Node | None
    top_k: int | None
    """None if the router's own code looks the ids up, or chooses them."""
    is_dense: bool
    """Whether the weights lie in a row of all the experts."""
    shape: tuple[int | None, int | None]
    """How many dimensions and experts the logits must have for the steps to mean this."""
    steps: set[Node]


class _UnknownError(Exception):
    pass


def _require(condition: Any) -> None:
    if not condition:
        raise _UnknownError


def _users(node: Node) -> set[Node]:
    return {user for user in node.users if step_of(user)[0] != "dtype"}


class _Reader:
    """Reads back from the ids to the logits, and on from the ids to the weights."""

    def __init__(self, ids: Node) -> None:
        self.ids = ids
        self.steps: set[Node] = set()
        self.ranks: set[int] = set()
        self.widths: set[int] = set()
        self.options: dict[str, Any] = {"normalize": False, "scale": 1.0}
        self.is_dense = False

    def take(self, pattern: Step, value: Any, **known: Any) -> Found | None:
        """Any "?dim" must be the last one, which only a rank can tell of a positive number."""
        found = match(pattern, value, **known)
        if found is None or not self._keeps_precision(found.get("dtype")):
            return None
        dim = found.get("dim", -1)
        if type(dim) is not int or dim < -1:
            return None
        self.ranks |= {dim + 1} - {0}
        self.steps |= found.nodes
        return found

    def _keeps_precision(self, dtype: Any) -> bool:
        """A cast to float32, or to the type that the model runs in, is no part of a rule."""
        if not isinstance(dtype, Node):
            return dtype in (None, torch.float32)
        name, *operands = step_of(dtype)
        if name in ("reshape", "cast"):
            return self._keeps_precision(operands[0 if name == "reshape" else 1])
        is_tokens = dtype is next(iter(dtype.graph.nodes))
        return is_tokens or dtype in self.steps or name in ("linear", "call")

    def _uncast(self, value: Any) -> Any:
        while found := self.take(("cast", "?source", "?dtype"), value, dtype=torch.float32):
            value = found["source"]
        return value

    def _unwrapped(self, keys: Any) -> Any:
        """Without what leaves their order alone."""
        while True:
            keys = self._uncast(keys)
            if (found := match(("reshape", "?source", -1, "?width"), keys)) and self._is_scores(
                found["source"]
            ):
                _require(type(found["width"]) is int)
                self.ranks.add(2)
                self.widths.add(found["width"])
            elif not (found := match(("detach", "?source"), keys)):
                return keys
            self.steps |= found.nodes
            keys = found["source"]

    def _is_scores(self, value: Any) -> bool:
        return _Reader(self.ids)._scores(_Reader(self.ids)._unwrapped(value))[0] is not None

    def _scores(self, value: Any) -> tuple[str | None, Any]:
        """The kind of score and its logits, or else None and the value as logits."""
        value = self._uncast(value)
        for score, pattern in _SCORES.items():
            if found := self.take(pattern, value):
                return score, self._uncast(found["logits"])
        return None, value

    def _groups(self, masked: Found, top_k: int) -> None:
        known = {name: masked[name] for name in ("keys", "groups", "size")}
        if self.take(_GROUP_MAX, masked["ranks"], **known):
            best, group_score = 1, "max"
        else:
            _require(found := self.take(_GROUP_SUM, masked["ranks"], **known))
            best = found["best"]  # type: ignore[index]
            group_score = "max" if best == 1 else f"top{best}"
        groups, size, kept, width = (masked[n] for n in ("groups", "size", "top_groups", "width"))
        _require(all(type(number) is int for number in (groups, size, kept, width, best)))
        _require(masked["across"] in (1, -1) and groups * size == width and top_k <= kept * size)
        self.ranks.add(2)
        self.widths.add(width)
        self.options |= {"groups": groups, "top_groups": kept, "group_score": group_score}

    def _bias(self, value: Any) -> Node:
        _require(isinstance(value, Node))
        found = self.take(("unsqueeze", "?bias", 0), value) or self.take(
            ("cast", "?bias", "?dtype"), value
        )
        return self._bias(found["bias"]) if found else value

    def choice(self, topk: Node) -> tuple[int, str | None, Node, Node | None]:
        """k, the kind of score that ranks the experts, the logits and the bias."""
        found: Any = self.take(("topk", "?keys", "?k", "?dim", True), topk)
        _require(found and type(found["k"]) is int)
        keys, bias = self._unwrapped(found["keys"]), None
        if masked := self.take(_MASKED, keys):
            self._groups(masked, found["k"])
            keys = self._unwrapped(masked["keys"])
        if (step := step_of(keys))[0] == "add" and any(map(self._is_scores, step[1:])):
            self.steps.add(keys)
            keys, bias = step[1:] if self._is_scores(step[1]) else step[:0:-1]
        score, logits = self._scores(self._unwrapped(keys))
        if masked:  # a zero puts an expert last only among keys that cannot be negative
            _require(score and (masked["fill"] == -math.inf or (masked["fill"] == 0 and not bias)))
        return found["k"], score, logits, None if bias is None else self._bias(bias)

    def _next(self, weights: Node, pattern: Step, **known: Any) -> Found | None:
        """The step that is done to the weights, if they have no other use."""
        for user in _users(weights):
            found = match(pattern, user, weights=weights, **known)
            if found and all(node.meta["grad"] for node in found.nodes):
                inner = found.nodes - {user}
                if all(_users(node) <= found.nodes for node in (weights, *inner)):
                    return self.take(pattern, user, weights=weights, **known)
        return None

    def _after_casts(self, weights: Node) -> Node:
        while found := self._next(weights, ("cast", "?weights", "?dtype")):
            weights = found["value"]
        return weights

    def _scored(self, picked: Node, logits: Node) -> tuple[str, Node]:
        """For code that picks logits, and only then scores them."""
        picked = self._after_casts(picked)
        dense = self._next(picked, _DENSE, ids=self.ids)
        if dense:
            _require(self._uncast(dense["logits"]) is logits)
            self.is_dense, picked = True, self._after_casts(dense["value"])
        if found := self._next(picked, ("softmax", "?weights", "?dim", "?dtype")):
            self.options["normalize"] = True
            return "softmax", found["value"]
        _require(found := self._next(picked, ("sigmoid", "?weights")))
        return "sigmoid", found["value"]  # type: ignore[index]

    def _normalized(self, weights: Node) -> Node:
        found = self._next(weights, ("div", "?weights", _SUM))
        if not found:
            pattern = "div", "?weights", ("add", _SUM, "?epsilon")
            tried = (match(pattern, user, weights=weights) for user in _users(weights))
            if any(each and is_number(each["epsilon"]) and each["epsilon"] >= 0 for each in tried):
                found = self._next(weights, pattern)
        if not found:
            return weights
        self.options |= {"normalize": True, "epsilon": float(found.get("epsilon", 0))}
        return found["value"]  # type: ignore[no-any-return]

    def _scaled(self, weights: Node) -> Node:
        for name, power in ("mul", 1), ("div", -1):
            pattern = name, "?weights", "?number"
            tried = (match(pattern, user, weights=weights) for user in _users(weights))
            number = next((each["number"] for each in tried if each), None)
            if is_number(number) and number and (found := self._next(weights, pattern)):
                self.options["scale"] *= number**power
                return self._scaled(self._after_casts(found["value"]))
        return weights

    def weights(self, picked: Node, score: str | None, logits: Node) -> Node:
        """Goes as far as the steps are known. What follows stays the router's own code."""
        _require(picked.meta["grad"])
        if score is None:
            score, picked = self._scored(picked, logits)
        self.options["score"], weights = score, self._after_casts(picked)
        if not self.options["normalize"]:
            weights = self._after_casts(self._normalized(weights))
        return self._scaled(weights)

    def gathered(self) -> tuple[Node, str | None, Node]:
        """The node that picks by the ids, the kind of score that it picks, and their logits."""
        for user in self.ids.users:
            if found := self.take(("gather", "?scores", "?dim", "?ids"), user, ids=self.ids):
                score, logits = self._scores(found["scores"])
                path = ancestors(found["scores"]) - ancestors(logits)
                _require(all(node.meta["grad"] for node in path & self.steps))
                return user, score, logits
        raise _UnknownError

    def finish(self, logits: Node, weights: Node, bias: Node | None, top_k: int | None) -> Match:
        first, last = min(self.steps), max(self.steps)
        between = (node for node in logits.graph.nodes if first < node < last)
        _require(not any(map(may_be_seen, between)))
        _require(len(self.ranks) < 2 and len(self.widths) < 2)
        shape = min(self.ranks, default=None), min(self.widths, default=None)
        return Match(
            logits, self.ids, weights, self.options, bias, top_k, self.is_dense, shape, self.steps
        )


def _part(topk: Node, place: int) -> Node | None:
    parts = [user for user in topk.users if user.users and step_of(user)[2:] == (place,)]
    _require(len(parts) < 2)
    return parts[0] if parts else None


def _with_choice(topk: Node, ids: Node) -> Match:
    reader = _Reader(ids)
    reader.steps.add(ids)
    top_k, ranked_by, logits, bias = reader.choice(topk)
    if (picked := _part(topk, 0)) is not None:
        _require(bias is None and all(node.meta["grad"] for node in reader.steps))
        _require(not any(step_of(node)[0] == "detach" for node in reader.steps))
        reader.steps.add(picked)
        score = ranked_by
    else:
        picked, score, source = reader.gathered()
        _require(source is logits)
    weights = reader.weights(picked, score, logits)
    _require(ranked_by == reader.options["score"] or not (bias or "groups" in reader.options))
    return reader.finish(logits, weights, bias, top_k)


def _without_choice(ids: Node, is_top_k: bool) -> Match:
    reader = _Reader(ids)
    picked, score, logits = reader.gathered()
    _require(is_top_k or logits not in ancestors(ids))  # else there may be more ids than these
    return reader.finish(logits, reader.weights(picked, score, logits), None, None)


def find(graph: Graph) -> Match | None:
    """Ids that come about in an unknown way are only weighed."""
    steps = [(node, step_of(node)) for node in reversed(graph.nodes)]
    topk = next((node for node, step in steps if step[0] == "topk"), None)
    gathered_by = next((step[3] for _, step in steps if step[0] == "gather"), None)
    if topk is None and gathered_by is None:
        raise UnsupportedError("it does not choose by top-k")
    with suppress(_UnknownError):
        ids: Any = gathered_by if topk is None else _part(topk, 1)
        _require(isinstance(ids, Node))
        if topk is not None:
            with suppress(_UnknownError):
                return _with_choice(topk, ids)
            _require(_part(topk, 0) is None)
        return _without_choice(ids, topk is not None)
    return None
