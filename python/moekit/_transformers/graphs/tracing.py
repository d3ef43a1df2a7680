"""A module's code as a graph, which reads tensors and calls submodules as the code did."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any, Generic, TypeVar

import torch
from torch import fx
from torch.compiler import is_compiling
from torch.fx.proxy import GraphAppendingTracer

from moekit._transformers.graphs.guards import Guards
from moekit._transformers.graphs.proxies import Proxy, UnsupportedError
from moekit._transformers.graphs.sandbox import Sandbox

Result = TypeVar("Result")


class Trace(GraphAppendingTracer):
    def __init__(self, module: Any) -> None:
        super().__init__(fx.Graph())
        self.module, self.guards = module, Guards()
        self.sandbox = Sandbox(self, self.guards)
        self.view = self.sandbox.view(module, ())

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return Proxy(node, self)

    def create_proxy(
        self, kind: str, target: Any, args: Any, kwargs: Any, *more: Any, **named: Any
    ) -> Any:  # type: ignore[override]
        proxy = super().create_proxy(kind, target, args, kwargs, *more, **named)
        proxy.node.meta.update(autocast=self.sandbox.keeps_autocast, grad=torch.is_grad_enabled())
        if kind == "call_method" and target.endswith("_") and isinstance(args[0], Proxy):
            args[0].node = proxy.node  # later readers depend on the change
        return proxy

    def to_bool(self, obj: fx.Proxy) -> bool:
        raise UnsupportedError("its code branches on a tensor")

    def dtype_of(self, name: str) -> Any:
        return self.sandbox.read(attrgetter(name)(self.module), tuple(name.split(".")), "dtype")

    def follow(self, function: Callable[..., Any], is_tensor: Mapping[str, bool]) -> fx.Graph:
        """Calls `function` on the module and on the named arguments, each a tensor or None."""
        self.graph = fx.Graph()
        inputs = {name: self.proxy(self.graph.placeholder(name)) for name in is_tensor}
        arguments = [inputs[name] if is_tensor[name] else None for name in inputs]
        try:
            with torch.enable_grad():  # to see where the code turns it off
                self.graph.output(self.create_arg(function(self.view, *arguments)))
        except UnsupportedError:
            raise
        except Exception as error:  # whatever the model's code raises
            raise UnsupportedError(f"its code cannot be traced ({type(error).__name__})") from error
        return self.graph


class Finding(Generic[Result]):
    """What came of looking at a module. It holds for any module that passes its guards."""

    def __init__(self, module: Any, look: Callable[[Trace], Result]) -> None:
        trace = Trace(module)
        self.guards = trace.guards
        self.result: Result | None = None
        self.why_not: str | None = None
        try:
            self.result = look(trace)
        except UnsupportedError as reason:
            self.why_not = str(reason)

    def __deepcopy__(self, memo: Any) -> Finding[Result]:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Functions may not pickle, so a loaded module has None, and is looked at again."""
        return type(None), ()


def is_out_of_date(finding: Finding[Any] | None, module: Any) -> bool:
    return finding is None or not finding.guards.hold_for(module)


def can_look() -> bool:
    """Within a compiler's trace, a module that has changed runs its own code."""
    return not is_compiling()
