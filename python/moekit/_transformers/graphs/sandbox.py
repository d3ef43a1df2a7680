"""Running a model's code so that everything which it reads or calls is seen.

A graph holds only what was done to tensors. So the code gets views of its module, its globals and
its closure. Each constant that it reads becomes a guard, and whatever else could change the
result, or be changed, ends the trace.
"""

from __future__ import annotations

import builtins
import dis
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.nn import Module, functional
from transformers.utils import generic

from moekit._transformers import overrides
from moekit._transformers.graphs.guards import ABSENT, Guards, Path, has_hooks
from moekit._transformers.graphs.proxies import DeviceType, UnsupportedError, linear
from moekit._transformers.packed import Packed

_CONSTANTS = type(None), type(...), bool, int, float, str, torch.dtype
_PURE = abs, bool, enumerate, float, int, len, list, max, min, range, round, str, sum, tuple, zip
_OPERATORS = {"torch", "torch._C._nn", "torch._C._special", "torch._C._linalg"}
_OPERATORS |= {"torch.functional", "torch.nn.functional"}
_AUTOCASTS = torch.autocast, generic.maybe_autocast


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if type(value) is tuple else isinstance(value, _CONSTANTS)


def _check_instructions(code: CodeType, outer_names: tuple[str, ...]) -> None:
    for before, step in pairwise(dis.get_instructions(code)):
        is_outer = step.opname == "STORE_DEREF" and step.argval in outer_names
        if is_outer or step.opname == "STORE_GLOBAL":
            raise UnsupportedError("it keeps state")
        if step.opname == "IMPORT_NAME":
            raise UnsupportedError(f"it imports {step.argval}")
        if step.opname == "IS_OP" and before.opname != "LOAD_CONST":  # as in `x.dtype is half`
            raise UnsupportedError("its code branches on an identity")
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            _check_instructions(inner, outer_names)


class _Seen(NamedTuple):
    sandbox: Sandbox
    real: Any
    path: Path | None
    """None for a class or a Python module."""


def _seen(view: _View) -> _Seen:
    return object.__getattribute__(view, "seen")  # type: ignore[no-any-return]


class _View:
    def __init__(self, seen: _Seen) -> None:
        object.__setattr__(self, "seen", seen)

    def __getattribute__(self, name: str) -> Any:
        sandbox, real, path = _seen(self)
        if name == "__class__":  # for `isinstance` in PyTorch's code and ours
            return _View
        if name == "__dict__":
            raise UnsupportedError("it reads its own __dict__")
        return sandbox.read_outer(real, name) if path is None else sandbox.read(real, path, name)

    def __setattr__(self, name: str, value: Any) -> None:
        raise UnsupportedError("it keeps state")

    def __bool__(self) -> bool:
        return bool(_seen(self).real)

    def __eq__(self, other: object) -> bool:
        raise UnsupportedError("its code branches on an identity")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        sandbox, real, path = _seen(self)
        if not path or not isinstance(real, Module):
            raise UnsupportedError(f"it calls {getattr(real, '__name__', type(real).__name__)}")
        return sandbox.call(real, path, args, kwargs)


class _Namespace:
    """A function's globals, as attributes."""


class _Globals(dict[str, Any]):
    def __init__(self, find: Callable[[str], Any]) -> None:
        self.find = find

    def __missing__(self, name: str) -> Any:
        return self.find(name)


class _Super:
    def __init__(self, sandbox: Sandbox, owner: type, view: _View) -> None:
        self._parts = sandbox, owner, view

    def __getattr__(self, name: str) -> Any:
        sandbox, owner, view = self._parts
        bases = type(_seen(view).real).__mro__
        base = next(each for each in bases[bases.index(owner) + 1 :] if name in vars(each))
        return partial(sandbox.read_outer(base, name), view)


def _is_instance(value: Any, kind: Any) -> bool:
    if isinstance(value, (fx.Proxy, _View)):
        raise UnsupportedError("its code branches on a type")
    return isinstance("" if isinstance(value, DeviceType) else value, kind)


def _get_attribute(value: Any, name: str, *default: Any) -> Any:
    if default and not isinstance(value, _View):  # a proxy has every attribute
        raise UnsupportedError("its code branches on a type")
    return getattr(value, name, *default)


_GUARDED_BUILTINS = {
    "isinstance": _is_instance,
    "getattr": _get_attribute,
    "hasattr": lambda value, name: _get_attribute(value, name, ABSENT) is not ABSENT,
}


def _apply(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Without a tensor, one of PyTorch's functions asks about its state, or draws a number."""
    given: list[Any] = []
    fx.node.map_aggregate((args, kwargs), given.append)
    has_tensor = any(isinstance(each, fx.Proxy) for each in given)
    if not (has_tensor and isinstance(result := operator(*args, **kwargs), fx.Proxy)):
        raise UnsupportedError(f"it calls {operator.__name__}")
    return result


class Sandbox:
    def __init__(self, tracer: Any, guards: Guards) -> None:
        self.tracer, self.guards = tracer, guards
        self.entered: set[Path] = set()
        """The submodules whose code is followed, with theirs. Others are one step of the graph."""
        self.keeps_autocast = True
        self._namespaces: dict[int, _Namespace] = {}

    def view(self, real: Any, path: Path | None) -> Any:
        return _View(_Seen(self, real, path))

    def read(self, real: Any, path: Path, name: str) -> Any:
        value, place = getattr(real, name, ABSENT), (*path, name)
        if isinstance(value, (Tensor, Packed)):
            return self.tracer.create_proxy("get_attr", ".".join(place), (), {})
        if isinstance(value, Module) or hasattr(value, "to_dict"):
            return self.view(value, place)
        if isinstance(value, partial) and all(map(_is_constant, value.keywords.values())):
            self.guards.value(place, "keywords", dict(value.keywords))
            function, args = (self.read(value, place, part) for part in ("func", "args"))
            return partial(function, *args, **value.keywords)
        if isinstance(value, MethodType) and value.__self__ is real:
            if name in vars(real):
                self.guards.value(path, name, value)
            else:
                self.guards.method(path, name, value.__func__)
            return MethodType(self.function(value.__func__), self.view(real, path))
        self.guards.value(path, name, value)
        return self._admit(value, ".".join(place))

    def read_outer(self, holder: Any, name: str) -> Any:
        if holder is functional and name == "linear":
            return lambda *args, **kwargs: self.tracer.create_proxy(
                "call_function", linear, args, kwargs
            )
        value = getattr(holder, name, ABSENT)
        self.guards.outer(holder, name, value)
        return self._admit(value, name)

    def _admit(self, value: Any, name: str) -> Any:
        if value is ABSENT:
            raise AttributeError(name)
        if _is_constant(value) or value is torch.no_grad:
            return value
        if isinstance(value, MethodType) and type(value.__self__) is torch.no_grad:
            return value  # in the closure of a method that it decorates
        if any(value is each for each in _AUTOCASTS):
            return self._autocast
        if isinstance(value, (ModuleType, type)):
            return self.view(value, None)
        if isinstance(value, FunctionType):
            is_operator = value.__globals__.get("__name__") in _OPERATORS
            return partial(_apply, value) if is_operator else self.function(value)
        if isinstance(value, BuiltinFunctionType) and value.__module__ in (*_OPERATORS, "math"):
            return value if value.__module__ == "math" else partial(_apply, value)
        raise UnsupportedError(f"it reads {name}, a {type(value).__name__}")

    @contextmanager
    def _autocast(
        self, device_type: Any, dtype: Any = None, enabled: bool = True
    ) -> Iterator[None]:
        if enabled or not isinstance(device_type, DeviceType):
            raise UnsupportedError("it sets its own autocast")
        before, self.keeps_autocast = self.keeps_autocast, False
        yield
        self.keeps_autocast = before

    def call(self, module: Module, path: Path, args: Any, kwargs: Any) -> Any:
        if not any(path[: len(each)] == each for each in self.entered):
            return self.tracer.create_proxy("call_module", ".".join(path), args, kwargs)
        return self.skip(module, path).forward(*args, **kwargs)

    def skip(self, module: Module, path: Path) -> Any:
        """A view of a submodule that will not be called, if nothing could tell."""
        self.guards.value(path, "__class__", type(module))
        self.guards.hooks(path, is_watched := has_hooks(module))
        if is_watched or type(module).__call__ is not Module.__call__:
            raise UnsupportedError(f"{'.'.join(path)} has a hook")
        return self.view(module, path)

    def _global(self, function: FunctionType, owner_and_view: tuple[Any, ...], name: str) -> Any:
        names = function.__globals__
        if name in names:
            namespace = self._namespaces.setdefault(id(names), _Namespace())
            namespace.__dict__ = names
            return self.read_outer(namespace, name)
        if name == "super":
            return partial(_Super, self, *owner_and_view)
        if (value := getattr(builtins, name)) not in _PURE and name not in _GUARDED_BUILTINS:
            raise UnsupportedError(f"it uses {name}")
        return _GUARDED_BUILTINS.get(name, value)

    def _free_variable(self, name: str, cell: CellType) -> CellType:
        if name == "__class__":
            return cell
        self.guards.outer(cell, "cell_contents", cell.cell_contents)
        return CellType(self._admit(cell.cell_contents, name))

    def function(self, function: Any) -> Callable[..., Any]:
        """The same code, with its globals and its closure seen through this sandbox."""
        function = overrides.stock_of(function)

        def run(*args: Any, **kwargs: Any) -> Any:
            code = function.__code__
            _check_instructions(code, code.co_freevars)
            defaults, named = function.__defaults__ or (), function.__kwdefaults__ or {}
            cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
            owner = cells["__class__"].cell_contents if "__class__" in cells else None
            twin = FunctionType(
                code,
                _Globals(partial(self._global, function, (owner, *args[:1]))),
                argdefs=tuple(self._admit(value, "a default") for value in defaults),
                closure=tuple(self._free_variable(*each) for each in cells.items()),
            )
            twin.__kwdefaults__ = {name: self._admit(value, name) for name, value in named.items()}
            return twin(*args, **kwargs)

        run.__name__ = function.__name__
        return run
