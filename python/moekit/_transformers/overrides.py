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

_ATTRIBUTE = "_moekit"
_STOCK_OF: dict[Callable[..., Any], Callable[..., Any]] = {}


def _owner_of(module: Any) -> Any:
    """The class that defines `forward`, and not one that FSDP or a parametrisation has derived."""
    return next(base for base in type(module).__mro__ if "forward" in vars(base))


def _make_overridable(owner: Any) -> None:
    stock = owner.forward
    if stock in _STOCK_OF:
        return

    @wraps(stock)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        override = self.__dict__.get(_ATTRIBUTE)
        if override is None or override.owner is not owner:
            return stock(self, *args, **kwargs)
        return override.run(stock, self, *args, **kwargs)

    _STOCK_OF[forward] = stock
    owner.forward = forward


class Override:
    def __init__(self, module: Any) -> None:
        self.owner = _owner_of(module)

    @property
    def stock(self) -> Callable[..., Any]:
        return _STOCK_OF.get(self.owner.forward, self.owner.forward)  # type: ignore[no-any-return]

    def run(self, stock: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _make_overridable(self.owner)  # this may be a fresh process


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


def install(module: Any, override: Override) -> None:
    _make_overridable(override.owner)
    setattr(module, _ATTRIBUTE, override)
    # A wrapper that came before the class's first override holds the stock method.
    for method, replace in list(_kept_methods(module)):
        if method.__func__ is override.stock:
            replace(MethodType(override.owner.forward, module))


def remove(module: Any) -> None:
    vars(module).pop(_ATTRIBUTE, None)


def override_of(module: Any) -> Any:
    return vars(module).get(_ATTRIBUTE)


def is_reached(module: Any) -> bool:
    """Whether calling the module runs its override. Someone may have replaced `forward` whole."""
    override = override_of(module)
    if override is None or (forward := _owner_of(module).forward) not in _STOCK_OF:
        return False
    return "forward" not in vars(module) or any(
        method.__func__ is forward for method, _ in _kept_methods(module)
    )
