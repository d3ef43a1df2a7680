"""What runs in place of a router's `forward`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from inspect import Parameter, signature
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from moekit._ops.routing import route
from moekit._transformers import overrides
from moekit._transformers.graphs.proxies import UnsupportedError
from moekit._transformers.graphs.steps import ancestors, step_of
from moekit._transformers.graphs.tracing import Finding, Trace, can_look, is_out_of_date
from moekit._transformers.routers import rules
from moekit._transformers.routers.plain import find_plain
from moekit._transformers.routers.rewriting import may_start_over, returns_dense_weights, rewrite


class _MisfitError(ValueError):
    """This call's logits or bias are not what the rule was read for."""


class Rule:
    def __init__(self, graph: Graph, match: rules.Match) -> None:
        self.top_k, self.options, self.shape = match.top_k, match.options, match.shape
        self.has_bias = match.bias is not None
        self.forward = rewrite(graph, match)
        self.plain, self.may_start_over = find_plain(graph, match), may_start_over(graph)
        self.is_dense = returns_dense_weights(graph)

    def route(self, logits: Tensor, bias: Tensor | None, given: Tensor | None) -> Any:
        (rank, width), experts = self.shape, logits.shape[-1]
        if (
            rank not in (None, logits.ndim)
            or (width is not None and width != experts)
            or logits.dtype not in (torch.float32, torch.bfloat16, torch.float16)
            or (bias is not None and (bias.shape not in ((experts,), (1, experts))))
        ):
            raise _MisfitError(
                f"router: moekit cannot route {logits.dtype} logits of {list(logits.shape)}"
            )
        top_k: Any = self.top_k if given is None else given.shape[-1]
        bias = bias if bias is None or bias.ndim == 1 else bias[0]
        ids, weights = route(logits, top_k, bias=bias, ids=given, **self.options)
        return ids.long(), weights  # as from `torch.topk`; `scatter` takes no other type


def _scoring_module(trace: Trace) -> tuple[str, ...] | None:
    """The last submodule on the way to the weights, unless it is the one that gives the logits."""
    picks = [node for node in trace.graph.nodes if step_of(node)[0] in ("topk", "gather")]
    calls = [node for pick in picks for node in ancestors(pick) if node.op == "call_module"]
    name = str(max(calls).target) if calls else None
    if name is None or isinstance(trace.module.get_submodule(name), torch.nn.Linear):
        return None
    return tuple(name.split("."))


def _look(stock: Callable[..., Any], is_tensor: dict[str, bool], trace: Trace) -> Rule:
    """Enters submodules one by one, as the score or the bias may lie within them."""
    graph = trace.follow(trace.sandbox.function(stock), is_tensor)
    match, path = rules.find(graph), _scoring_module(trace)
    if path is not None and (match is None or match.top_k is None):
        trace.sandbox.entered.add(path)
        try:
            return _look(stock, is_tensor, trace)
        except UnsupportedError:
            if match is None:
                raise
    if match is None:
        raise UnsupportedError("`route` cannot express its rule")
    return Rule(graph, match)


class Router(overrides.Override):
    SAVED = ("findings",)
    choice: Any = None
    """Set for the length of a call that is being recorded or replayed."""

    def __init__(self, router: Any) -> None:
        super().__init__(router)
        self._read_signature()
        self.finding(router)
        self.finding(router, tuple(default is not None for default in self.defaults.values()))

    def _read_signature(self) -> None:
        parameters = list(signature(self.stock).parameters.values())[1:]
        self.defaults = {each.name: each.default for each in parameters}
        self.is_variadic = any(each.kind != Parameter.POSITIONAL_OR_KEYWORD for each in parameters)
        self.findings: dict[tuple[bool, ...], Finding[Rule] | None] = {}

    def _look(self, given: tuple[bool, ...], trace: Trace) -> Rule:
        if self.is_variadic:
            raise UnsupportedError("it takes any arguments")
        return _look(self.stock, dict(zip(self.defaults, given, strict=True)), trace)

    def finding(self, router: Any, given: tuple[bool, ...] | None = None) -> Finding[Rule] | None:
        """For calls in which these arguments are tensors, by default all, and the rest None."""
        given = (True,) * len(self.defaults) if given is None else given
        if is_out_of_date(self.findings.get(given), router):
            if not can_look():
                return None
            self.findings[given] = Finding(router, partial(self._look, given))
        return self.findings[given]

    def rule(self, router: Any, given: tuple[bool, ...] | None = None) -> Rule | None:
        finding = self.finding(router, given)
        return None if finding is None else finding.result

    def _in_order(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...] | None:
        """None unless each parameter gets a tensor or None."""
        if kwargs or len(args) != len(self.defaults):
            rest = list(self.defaults)[len(args) :]
            if len(args) > len(self.defaults) or not all(name in rest for name in kwargs):
                return None
            args += tuple(kwargs.get(name, self.defaults[name]) for name in rest)
        for each in args:
            if not (each is None or isinstance(each, Tensor)):
                return None
        return args

    def run(self, stock: Callable[..., Any], router: Any, /, *args: Any, **kwargs: Any) -> Any:
        inputs = self._in_order(args, kwargs)
        rule = inputs and self.rule(router, tuple([each is not None for each in inputs]))
        if inputs and rule:
            chooser = rule if self.choice is None else self.choice.around(rule)
            try:
                return rule.forward(router, chooser, *inputs)
            except _MisfitError:
                if not rule.may_start_over:
                    raise
        if self.choice is None:
            return stock(router, *args, **kwargs)
        with self.choice:
            return stock(router, *args, **kwargs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._read_signature()
        self.findings = state.get("findings", {})


def patch(router: Any) -> None:
    # The classes of PyTorch itself, such as a `Linear` whose block does the choosing, stay as is.
    if not overrides.owner_of(router).__module__.startswith("torch."):
        overrides.install(router, Router(router))
