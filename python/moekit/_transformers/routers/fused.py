"""What runs in place of a router's `forward`."""

from __future__ import annotations

from collections.abc import Callable
from inspect import Parameter, signature
from operator import attrgetter
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from moekit._ops.routing import route
from moekit._transformers import overrides
from moekit._transformers.routers import rules
from moekit._transformers.routers.plain import PlainRouter, find_plain
from moekit._transformers.routers.rewriting import rewrite
from moekit._transformers.routers.tracing import Constants, Trace, UnsupportedError


class Rule:
    """What came of looking at a router. It holds for any router with the same constants."""

    def __init__(self, router: Any, override: overrides.Override) -> None:
        self.forward: Callable[..., Any] | None = None
        self.why_not: str | None = None
        self.plain: PlainRouter | None = None
        trace = Trace(router)
        try:
            trace.follow(override.owner, override.stock)
            modules = [node for node in trace.graph.nodes if node.op == "call_module"]
            match = rules.find(router, trace.graph)
            self.top_k, self.options = match.top_k, match.options
            self.has_bias = match.bias is not None
            forward = rewrite(trace.graph, match)
            self._require_optional_arguments(trace, override)
            self.forward, self.plain = forward, find_plain(trace.graph, match)
            for node in modules:  # those that `route` has replaced
                if node not in trace.graph.nodes and node is not match.bias:
                    path = f"{node.target}.__class__"
                    trace.constants[path] = attrgetter(path)(router)
        except UnsupportedError as reason:
            self.why_not = str(reason)
        self.constants = Constants(trace)

    def _require_optional_arguments(self, trace: Trace, override: overrides.Override) -> None:
        """The trace took every argument for a tensor, so those that it uses must not be None."""
        used = {
            node.target for node in trace.graph.nodes if node.op == "placeholder" and node.users
        }
        parameters = list(signature(override.stock).parameters.values())[1:]
        self.required = tuple(
            (place, each.name)
            for place, each in enumerate(parameters)
            if each.name in used and each.default is not Parameter.empty
        )

    def takes(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        return all(
            (args[place] if place < len(args) else kwargs.get(name)) is not None
            for place, name in self.required
        )

    def route(self, logits: Tensor, bias: Tensor | None, given: Tensor | None) -> Any:
        top_k: Any = self.top_k if given is None else given.shape[-1]
        ids, weights = route(logits, top_k, bias=bias, ids=given, **self.options)
        return ids.long(), weights  # as from `torch.topk`; `scatter` takes no other type


class Router(overrides.Override):
    def __init__(self, router: Any) -> None:
        super().__init__(router)
        self.rule: Rule | None = Rule(router, self)
        self.choice: Any = None
        """Set for the length of a call that is being recorded or replayed."""

    def rule_for(self, router: Any) -> Rule | None:
        """Looks again after a change, such as of `top_k`. A compiler's trace cannot."""
        if self.rule is None or not self.rule.constants.hold_for(router):
            if is_compiling():
                return None
            self.rule = Rule(router, self)
        return self.rule

    def run(self, stock: Callable[..., Any], router: Any, /, *args: Any, **kwargs: Any) -> Any:
        rule = self.rule_for(router)
        if rule and rule.forward and (not rule.required or rule.takes(args, kwargs)):
            chooser = rule if self.choice is None else self.choice.around(rule)
            return rule.forward(router, chooser, *args, **kwargs)
        if self.choice is None:
            return stock(router, *args, **kwargs)
        with self.choice:
            return stock(router, *args, **kwargs)

    def __deepcopy__(self, memo: Any) -> Router:
        twin = object.__new__(Router)
        vars(twin).update(vars(self), choice=None)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"rule": None, "choice": None}


def patch(router: Any) -> None:
    override = Router(router)
    # The classes of PyTorch itself, such as a `Linear` whose block does the choosing, stay as is.
    if not override.owner.__module__.startswith("torch."):
        overrides.install(router, override)
