"""Giving one module another `forward`, beneath whatever wraps it.

As in transformers' experts interface, the class's method asks the instance what to run. The module
keeps its type, hooks and wrappers, and the override names no module, so it also serves copies.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial, wraps
from types import FunctionType, MethodType
from typing import Any
from weakref import WeakSet

_ATTRIBUTE = "_moekit"
_ASKING: dict[Callable[..., Any], Callable[..., Any]] = {}
"""For each stock `forward`, the one that asks for an override."""
_STOCK_OF: dict[Callable[..., Any], Callable[..., Any]] = {}
_LIVE: WeakSet[Override] = WeakSet()


def owner_of(module: Any) -> Any:
    """The class that defines `forward`, and not one that FSDP or a parametrisation has derived."""
    return next(base for base in type(module).__mro__ if "forward" in vars(base))


def stock_of(forward: Callable[..., Any]) -> Callable[..., Any]:
    return _STOCK_OF.get(forward, forward)


def _asking(stock: Callable[..., Any]) -> Callable[..., Any]:
    if stock not in _ASKING:

        @wraps(stock)
        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            override = self.__dict__.get(_ATTRIBUTE)
            if override is None or override.stock is not stock:
                return stock(self, *args, **kwargs)
            return override.run(stock, self, *args, **kwargs)

        _ASKING[stock], _STOCK_OF[forward] = forward, stock
    return _ASKING[stock]


class Override:
    SAVED: tuple[str, ...] = ()
    """The attributes that copies and pickles keep."""

    def __init__(self, module: Any) -> None:
        self.owner = owner_of(module)
        self.stock = stock_of(self.owner.forward)

    def run(self, stock: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def open_class(self) -> None:
        self.owner.forward = _asking(self.stock)
        _LIVE.add(self)

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("owner", *self.SAVED)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({name: state[name] for name in ("owner", *self.SAVED) if name in state})
        self.stock = stock_of(self.owner.forward)
        self.open_class()  # this may be a fresh process


def _kept_methods(module: Any) -> Iterator[tuple[MethodType, Callable[[MethodType], None]]]:
    """The methods that wrappers of `module.forward` have put aside, and how to replace each."""
    seen = set()
    places: list[tuple[Any, Any]] = [
        (value, partial(setattr, module, name)) for name, value in vars(module).items()
    ]
    while places:
        value, replace = places.pop()
        if isinstance(value, MethodType) and value.__self__ is module:
            yield value, replace
        elif isinstance(value, FunctionType) and value not in seen:
            seen.add(value)
            for cell in value.__closure__ or ():
                with suppress(ValueError):  # an empty cell
                    places.append((cell.cell_contents, partial(setattr, cell, "cell_contents")))


def _exchange(module: Any, old: Callable[..., Any], new: Callable[..., Any]) -> None:
    for method, replace in list(_kept_methods(module)):
        if method.__func__ is old:
            replace(MethodType(new, module))


def install(module: Any, override: Override) -> None:
    override.open_class()
    setattr(module, _ATTRIBUTE, override)
    # A wrapper that came before the class's first override holds the stock method.
    _exchange(module, override.stock, _asking(override.stock))


def remove(module: Any) -> None:
    """The last override of a class takes the class's method with it."""
    if (override := vars(module).pop(_ATTRIBUTE, None)) is None:
        return
    owner, stock = override.owner, override.stock
    del override
    _exchange(module, _asking(stock), stock)
    if owner.forward is _asking(stock) and not any(other.stock is stock for other in _LIVE):
        owner.forward = stock


def override_of(module: Any) -> Any:
    return vars(module).get(_ATTRIBUTE)


def is_reached(module: Any) -> bool:
    """Whether calling the module runs its override. Someone may have replaced `forward` whole."""
    override, forward = override_of(module), type(module).forward
    if override is None or _STOCK_OF.get(forward) is not override.stock:
        return False
    return "forward" not in vars(module) or any(
        method.__func__ is forward for method, _ in _kept_methods(module)
    )
