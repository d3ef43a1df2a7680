"""A router's `forward` as a graph, which reads tensors and calls submodules as the code did."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partialmethod
from inspect import Parameter, isroutine, signature
from types import MethodType
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.proxy import GraphAppendingTracer

_CONSTANTS = (type(None), bool, int, float, str, torch.dtype)
_ABSENT = object()


class UnsupportedError(Exception):
    """Why a router keeps its own code."""


class _Proxy(fx.Proxy):
    def _update(self, function: Any, other: Any) -> Any:
        return self.tracer.create_proxy("call_function", function, (self, other), {})

    __iadd__ = partialmethod(_update, operator.iadd)
    __isub__ = partialmethod(_update, operator.isub)
    __imul__ = partialmethod(_update, operator.imul)
    __itruediv__ = partialmethod(_update, operator.itruediv)

    def __getattr__(self, name: str) -> Any:
        tracer: Any = self.tracer
        if name == "dtype" and self.node.op == "get_attr":  # code branches on these
            return tracer.read(f"{self.node.target}.dtype")
        found: Any = super().__getattr__(name)
        if name == "device":
            found.type = "cpu"  # asked for in order to turn autocast off
        return found


class _Part:
    """A submodule or a config."""

    def __init__(self, tracer: Trace, path: str) -> None:
        vars(self).update(_tracer=tracer, _path=path)

    def __getattr__(self, name: str) -> Any:
        return self._tracer.read(f"{self._path}.{name}")

    def __setattr__(self, name: str, value: Any) -> None:
        raise UnsupportedError("it keeps state")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._tracer.create_proxy("call_module", self._path, args, kwargs)


class Trace(GraphAppendingTracer):
    def __init__(self, router: Any) -> None:
        super().__init__(fx.Graph())
        self.router = router
        self.constants: dict[str, Any] = {}
        """The attributes that the graph holds by value, so that it is good only while they last."""

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def create_proxy(
        self, kind: str, target: Any, args: Any, kwargs: Any, *more: Any, **named: Any
    ) -> Any:  # type: ignore[override]
        proxy = super().create_proxy(kind, target, args, kwargs, *more, **named)
        proxy.node.meta["autocast"] = torch.is_autocast_enabled("cpu")
        if kind == "call_method" and target.endswith("_") and isinstance(args[0], _Proxy):
            args[0].node = proxy.node  # later readers depend on the change
        return proxy

    def to_bool(self, obj: fx.Proxy) -> bool:
        raise UnsupportedError("its code branches on a tensor")

    def read(self, path: str) -> Any:
        value = operator.attrgetter(path)(self.router)
        if isinstance(value, Tensor):
            return self.create_proxy("get_attr", path, (), {})
        if isinstance(value, MethodType):
            return _Part(self, path)
        if isinstance(value, _CONSTANTS) or isroutine(value):
            self.constants[path] = value
            return value
        if isinstance(value, (torch.nn.Module, dict)) or hasattr(value, "to_dict"):
            return _Part(self, path)
        raise UnsupportedError(f"it reads {path}, a {type(value).__name__}")

    def _stand_in(self, owner: type) -> Any:
        def read(stand_in: Any, name: str) -> Any:
            if name.startswith("__"):
                return object.__getattribute__(stand_in, name)
            value = getattr(self.router, name)
            is_own_method = isinstance(value, MethodType) and value.__self__ is self.router
            return MethodType(value.__func__, stand_in) if is_own_method else self.read(name)

        members = {"__getattribute__": read, "__setattr__": _Part.__setattr__}
        return object.__new__(type(owner.__name__, (owner,), members))

    def follow(self, owner: type, forward: Callable[..., Any]) -> None:
        parameters = list(signature(forward).parameters.values())[1:]
        if any(each.kind != Parameter.POSITIONAL_OR_KEYWORD for each in parameters):
            raise UnsupportedError("it takes any arguments")
        inputs = [
            self.proxy(self.graph.placeholder(each.name, default_value=each.default))
            for each in parameters
        ]
        try:
            with torch.autocast("cpu"):  # to see where the code turns it off
                results = forward(self._stand_in(owner), *inputs)
            self.graph.output(self.create_arg(results))
        except UnsupportedError:
            raise
        except Exception as error:  # whatever the model's code raises
            raise UnsupportedError(f"its code cannot be traced ({type(error).__name__})") from error


class Constants:
    """The attributes that a trace took for granted."""

    def __init__(self, trace: Trace) -> None:
        self._all = tuple((path.split("."), value) for path, value in trace.constants.items())

    def hold_for(self, module: Any) -> bool:
        for path, constant in self._all:
            value = module
            for name in path:
                value = getattr(value, name, _ABSENT)
            if value != constant:
                return False
        return True
