"""Recognising what lies between an expert's two products, as a formula that `activate` has."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from moekit._transformers.graphs.formulas import Formula, clamp, curve, gelu, silu, soft_cap
from moekit._transformers.graphs.proxies import UnsupportedError
from moekit._transformers.graphs.steps import changes_a_tensor, is_number, match, step_of
from moekit._transformers.graphs.tracing import Trace

_X, _GATE, _UP = (curve(name) for name in ("x", "gate", "up"))
_UNGATED = {
    "relu2": curve("relu", _X) * curve("relu", _X),
    "relu": curve("relu", _X),
    "silu": silu(_X),
    "gelu": gelu(_X),
    "gelu_tanh": gelu(_X, "tanh"),
}
_STEPS: dict[str, Callable[..., Any]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a + b * -1,
    "neg": lambda a: a * -1,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a * (1 / b),
    "square": lambda a: a * a,
    "pow": lambda a, n: {2: a * a, 3: a * a * a}[n],
    "clamp": clamp,
    "silu": silu,
    "gelu": gelu,
    **{name: partial(curve, name) for name in ("sigmoid", "tanh", "erf", "relu")},
}
_DEFAULTS = {"limit": math.inf, "alpha": 1, "up_offset": 0}
_UNKNOWN = "`activate` cannot express it"


def own_gate(experts: Any, x: Tensor) -> Any:
    if not getattr(experts, "has_gate", True):
        return experts.act_fn(x)
    gate = getattr(experts, "_apply_gate", None)
    if gate is None:
        return experts.act_fn(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1]
    if not experts.is_concatenated and getattr(gate, "__name__", "") == "_default_apply_gate":
        return experts.act_fn(x[..., 0::2]) * x[..., 1::2]
    return gate(x)


class _Reading:
    """A gate's graph as a formula, with the numbers that each kind of step used."""

    def __init__(self, graph: Graph) -> None:
        self.numbers: defaultdict[str, set[float]] = defaultdict(set)
        self.layouts: set[bool] = set()
        self._values: dict[Node, Any] = {}
        *steps, end = graph.nodes
        try:
            for node in steps:
                self._values[node] = self._value(node)
            self.formula = str(self._values[end.args[0]])
        except (KeyError, TypeError, ZeroDivisionError):
            raise UnsupportedError(_UNKNOWN) from None

    def _half(self, node: Node) -> Formula | None:
        halves = match(("getitem", ("chunk", "?x", 2, "?dim"), "?place"), node)
        if halves and halves["dim"] in (-1, 1) and self._values[halves["x"]] is _X:
            self.layouts.add(False)
            return {0: _GATE, 1: _UP}[halves["place"]]
        for start, rows in product((None, 0, 1), (..., slice(None))):
            columns = match(("getitem", "?x", "?index"), node, index=(rows, slice(start, None, 2)))
            if columns and self._values[columns["x"]] is _X:
                self.layouts.add(True)
                return _UP if start else _GATE
        return None

    def _value(self, node: Node) -> Any:
        name, *operands = step_of(node)
        if changes_a_tensor(node) or not node.meta.get("grad", True):
            raise UnsupportedError(_UNKNOWN)
        if name == "placeholder":
            return _X
        if name in ("chunk", "dtype"):
            return None
        if name == "cast" and (isinstance(operands[1], Node) or operands[1] == torch.float32):
            return self._values[operands[0]]
        if name == "getitem" and (half := self._half(node)):
            return half
        self.numbers[name].update(filter(is_number, operands))
        values = (self._values[each] if isinstance(each, Node) else each for each in operands)
        return _STEPS[name](*values)


def _gated(
    activation: str, limit: float, up_limit: float, alpha: float, up_offset: float
) -> Formula:
    if activation == "situ":
        gate = soft_cap(_GATE, limit) * curve("sigmoid", alpha * _GATE)
        return gate * (soft_cap(_UP, up_limit) + up_offset)
    up, gate = clamp(_UP, -up_limit, up_limit) + up_offset, clamp(_GATE, None, limit)
    if activation == "swiglu_step":
        return clamp(silu(_GATE, alpha), None, limit) * up
    if activation == "swiglu":
        return silu(gate, alpha) * up
    return gelu(gate, {"geglu": "none", "geglu_tanh": "tanh"}[activation]) * up


def _candidates(reading: _Reading) -> Iterator[tuple[dict[str, Any], Formula]]:
    """Each formula of `activate`'s, with the numbers that the code has in like steps."""
    if len(reading.layouts) != 1:
        yield from (({"activation": name}, formula) for name, formula in _UNGATED.items())
        return
    numbers, (interleaved,) = reading.numbers, reading.layouts
    offsets = sorted({0, *numbers["add"], *(-number for number in numbers["sub"])}, key=abs)
    for name in "swiglu", "geglu", "geglu_tanh", "swiglu_step", "situ":
        limits = [math.inf, *(n for n in numbers["mul" if name == "situ" else "clamp"] if n > 0)]
        alphas = [1] if name.startswith("geglu") else [1, *numbers["mul"]]
        for limit, up_limit, alpha, up_offset in product(limits, limits, alphas, offsets):
            given = {"limit": limit, "alpha": alpha, "up_offset": up_offset}
            options = {key: float(value) for key, value in given.items() if value != _DEFAULTS[key]}
            options |= {"up_limit": float(up_limit)} if up_limit != limit else {}
            if name != "situ" or "limit" in options:
                formula = _gated(name, limit, up_limit, alpha, up_offset)
                yield {"activation": name, "interleaved": interleaved, **options}, formula


def activation_of(trace: Trace) -> dict[str, Any]:
    """The options with which `activate` does just what these experts' own gate does."""
    trace.sandbox.entered.add(())
    reading = _Reading(trace.follow(own_gate, {"x": True}))
    for options, formula in _candidates(reading):
        if str(formula) == reading.formula:
            return options
    raise UnsupportedError(_UNKNOWN)
