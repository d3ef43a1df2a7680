"""What stands for a tensor while a model's code is traced."""

from __future__ import annotations

import operator
from functools import cached_property, partialmethod
from typing import Any

from torch import fx
from torch.nn import functional

IN_PLACE = "iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "iand", "ior", "ixor"


class UnsupportedError(Exception):
    """Why a module keeps its own code."""


def linear(input: Any, weight: Any, bias: Any = None) -> Any:
    """Whatever `functional.linear` is when the graph runs. ZeRO-3, for one, replaces it."""
    return functional.linear(input, weight, bias)


class DeviceType:
    """`x.device.type`, which code asks for in order to turn autocast off."""

    def __eq__(self, other: object) -> bool:
        if other not in ("mps", "meta"):
            raise UnsupportedError("its code branches on the device")
        return False


class Proxy(fx.Proxy):
    def _update(self, function: Any, other: Any) -> Any:
        return self.tracer.create_proxy("call_function", function, (self, other), {})

    def __getattr__(self, name: str) -> Any:
        tracer: Any = self.tracer
        if name == "dtype" and self.node.op == "get_attr":  # code branches on these
            return tracer.dtype_of(self.node.target)
        return _Attribute(self, name)


for _name in IN_PLACE:  # fx would take them for the operators that copy
    setattr(Proxy, f"__{_name}__", partialmethod(Proxy._update, getattr(operator, _name)))


class _Attribute(Proxy):
    """It becomes a node only once used, as most are methods about to be called."""

    def __init__(self, root: Proxy, name: str) -> None:
        self.tracer, self._root, self._name = root.tracer, root, name

    @cached_property
    def node(self) -> fx.Node:  # type: ignore[override]
        return self.tracer.create_proxy("call_function", getattr, (self._root, self._name), {}).node  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        return DeviceType() if (self._name, name) == ("device", "type") else _Attribute(self, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.tracer.create_proxy("call_method", self._name, (self._root, *args), kwargs)
