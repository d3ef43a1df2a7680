"""The steps of a graph whose meaning is known, each in one spelling, and patterns over them."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node
from torch.nn import functional

from moekit._transformers.graphs.proxies import IN_PLACE, linear

Step = tuple[Any, ...]
UNKNOWN: Step = ("unknown",)


def _sizes(sizes: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(sizes[0]) if len(sizes) == 1 and isinstance(sizes[0], (tuple, list)) else sizes


def _cast(input: Any, dtype: Any) -> Step:
    """To a dtype, or to that of a node."""
    if isinstance(dtype, Node) and (source := step_of(dtype))[0] == "dtype":
        return "cast", input, source[1]
    return ("cast", input, dtype) if isinstance(dtype, torch.dtype) else UNKNOWN


def _attribute(input: Any, name: str) -> Step:
    if name in ("values", "indices"):
        return "getitem", input, int(name == "indices")
    return (name, input) if name in ("shape", "dtype") else UNKNOWN


def _unary(name: str) -> Callable[..., Step]:
    return lambda input, inplace=False: (name, input)


def _binary(name: str) -> Callable[..., Step]:
    return lambda input, other: (name, input, other)


def _softmax(input: Any, dim: Any, dtype: Any = None, _stacklevel: int = 0) -> Step:
    return "softmax", input, dim, _cast(input, dtype)[-1] if dtype else None


# An argument that is not listed, such as `out` or `alpha`, makes a step unknown.
_SPELLINGS: dict[str, Callable[..., Step]] = {
    **{name: _unary(name) for name in ("sigmoid", "tanh", "erf", "sqrt", "relu", "silu", "square")},
    **{name: _unary(name) for name in ("neg", "invert", "detach", "bool", "zeros_like")},
    **{name: _binary(name) for name in ("add", "sub", "mul", "div", "getitem", "bmm")},
    **dict.fromkeys(("to", "type"), _cast),
    **dict.fromkeys(("view", "reshape"), lambda input, *sizes: ("reshape", input, *_sizes(sizes))),
    **dict.fromkeys(
        ("clamp", "clip"), lambda input, min=None, max=None: ("clamp", input, min, max)
    ),
    "truediv": _binary("div"),
    "pow": lambda input, exponent: ("pow", input, exponent),
    "clamp_max": lambda input, max: ("clamp", input, None, max),
    "float": lambda input: ("cast", input, torch.float32),
    "type_as": lambda input, other: ("cast", input, other),
    "getattr": _attribute,
    "size": lambda input, dim=None: (
        ("shape", input) if dim is None else ("getitem", ("shape", input), dim)
    ),
    "softmax": _softmax,
    "softplus": lambda input, beta=1, threshold=20: ("softplus", input, beta, threshold),
    "gelu": lambda input, approximate="none": ("gelu", input, approximate),
    "topk": lambda input, k, dim=-1, largest=True, sorted=True: ("topk", input, k, dim, largest),
    "max": lambda input, dim: ("max", input, dim),
    "amax": lambda input, dim: ("getitem", ("max", input, dim), 0),
    "sum": lambda input, dim, keepdim=False, keepdims=False: (
        "sum",
        input,
        dim,
        keepdim or keepdims,
    ),
    "gather": lambda input, dim, index: ("gather", input, dim, index),
    "scatter": lambda input, dim, index, src: ("scatter", input, dim, index, src),
    "masked_fill": lambda input, mask, value: ("masked_fill", input, mask, value),
    "full_like": lambda input, fill_value: ("full_like", input, fill_value),
    "chunk": lambda input, chunks, dim=0: ("chunk", input, chunks, dim),
    "unsqueeze": lambda input, dim: ("unsqueeze", input, dim),
    "transpose": lambda input, dim0, dim1: ("transpose", input, dim0, dim1),
    "expand": lambda input, *sizes: ("expand", input, *_sizes(sizes)),
    "repeat": lambda input, *sizes: ("repeat", input, *_sizes(sizes)),
    "linear": lambda input, weight, bias=None: ("linear", input, weight, bias),
}
_NAMES: dict[Any, str] = {
    function: name
    for home in (torch, functional, operator)
    for name in _SPELLINGS
    if callable(function := getattr(home, name, None)) and name != "linear"
}
_NAMES |= {getattr: "getattr", linear: "linear"}
_NAMES |= {getattr(operator, name): f"{name[1:]}_" for name in IN_PLACE}
_COPIES = {"add", "mul", "div", "sigmoid", "softmax", "gather", "zeros_like", "full_like", "call"}


def changes_a_tensor(node: Node) -> bool:
    name = _NAMES.get(node.target) or getattr(node.target, "__name__", str(node.target))
    is_flagged = node.kwargs.get("inplace", False) or "out" in node.kwargs
    return node.op in ("call_method", "call_function") and (name.endswith("_") or bool(is_flagged))


def _is_private(value: Any, user: Node) -> bool:
    """Whether nothing else could see `user` change `value` in place."""
    if not isinstance(value, Node):
        return False
    others = [other for other in value.users if other is not user]
    if not all(other < user and step_of(other)[0] in ("sum", "dtype") for other in others):
        return False
    name, *operands = step_of(value)
    if name == "cast":
        return _is_private(operands[0], value)
    return name in _COPIES or (name == "getitem" and step_of(operands[0])[0] == "topk")


def step_of(value: Any) -> Step:
    """A name and operands, which are nodes, constants or, for a few spellings, steps."""
    if not isinstance(value, Node):
        return value if isinstance(value, tuple) and value else UNKNOWN
    if value.op in ("placeholder", "get_attr"):
        return value.op, value.target
    if value.op == "call_module":
        return UNKNOWN if value.kwargs else ("call", value.target, *value.args)
    name = str(value.target) if value.op == "call_method" else _NAMES.get(value.target, "")
    if changes_a_tensor(value):
        is_known = name in ("add_", "mul_", "div_", "truediv_", "scatter_")
        name = name[:-1] if is_known and _is_private(value.args[0], value) else ""
    try:
        return _SPELLINGS[name](*value.args, **value.kwargs)
    except (KeyError, TypeError):
        return UNKNOWN


def may_be_seen(node: Node) -> bool:
    """Whether it changes a tensor that other steps, or the caller, could hold."""
    return changes_a_tensor(node) and step_of(node) == UNKNOWN


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


class Found(dict[str, Any]):
    """What a pattern's variables stand for."""

    nodes: frozenset[Node] = frozenset()
    """Those that its steps matched."""


def _matches(pattern: Any, value: Any, found: Found) -> bool:
    if isinstance(pattern, str) and pattern.startswith("?"):
        return pattern == "?" or bool(found.setdefault(pattern[1:], value) == value)
    if not isinstance(pattern, tuple):
        return bool(pattern == value)
    step = step_of(value)
    if len(step) != len(pattern):
        return False
    for order in [step, (step[0], *step[:0:-1])] if step[0] in ("add", "mul") else [step]:
        trial = Found(found)
        trial.nodes = found.nodes | ({value} if isinstance(value, Node) else set())
        if all(_matches(*pair, trial) for pair in zip(pattern, order, strict=True)):
            found.update(trial)
            found.nodes = trial.nodes
            return True
    return False


def match(pattern: Step, value: Any, /, **known: Any) -> Found | None:
    """A pattern is a step whose operands may be patterns, "?name" or, for anything, "?"."""
    found = Found(known, value=value)
    return found if _matches(pattern, value, found) else None


def ancestors(node: Node) -> set[Node]:
    """With the node itself."""
    found, waiting = set(), [node]
    while waiting:
        if (each := waiting.pop()) not in found:
            found.add(each)
            waiting += each.all_input_nodes
    return found


def is_size(node: Node) -> bool:
    return step_of(node)[0] == "shape" or bool(match(("getitem", ("shape", "?"), "?"), node))


def is_all_of_its_graph(found: Found) -> bool:
    """Whether the graph does nothing else, but to read sizes and to unpack results."""
    return all(
        node in found.nodes
        or node.op in ("placeholder", "get_attr", "output")
        or is_size(node)
        or (match(("getitem", "?source", "?"), node) is not None and node.args[0] in found.nodes)
        for node in found["value"].graph.nodes
    )
