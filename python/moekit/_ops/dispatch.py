"""Running an operation on whatever kind of arrays it was given.

Neither PyTorch nor JAX is imported until one of its arrays arrives.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

from moekit._core import native
from moekit._core.execute import execute
from moekit._core.host import Host
from moekit._core.kinds import Kind, is_torch, kind_of
from moekit._core.table import OPERATIONS, Arguments, Operation, Outputs
from moekit._core.types import Array
from moekit._ops import lazy


def run(name: str, arguments: Arguments, out: Outputs | None = None) -> Outputs:
    if hasattr(arguments[OPERATIONS[name].first], "__torch_function__"):
        return lazy.run_on_torch(name, arguments, out)  # type: ignore[no-any-return]
    return _run_elsewhere(OPERATIONS[name], arguments, out)


def defaults_of(function: Callable[..., Any]) -> Arguments:
    """A public function's options, for another that passes them on."""
    parameters = inspect.signature(function).parameters.values()
    return {p.name: p.default for p in parameters if p.default is not p.empty and p.name != "out"}


def with_defaults(defaults: Arguments, options: Arguments) -> Arguments:
    arguments = defaults | options
    if len(arguments) > len(defaults):
        unknown = next(name for name in options if name not in defaults)
        raise TypeError(f"got an unexpected keyword argument '{unknown}'")
    return arguments


def is_traced(first: Array) -> bool:
    return is_torch(first) and lazy.torch.compiler.is_compiling()


def _run_elsewhere(operation: Operation, arguments: Arguments, out: Outputs | None) -> Outputs:
    name, label, first = (
        operation.name,
        operation.labels[operation.first],
        arguments[operation.first],
    )
    if "jax" in sys.modules and _is_for_jax(first, arguments):
        if arguments.get("cache") is not None:
            raise TypeError("cache: expected None with JAX's arrays, which XLA places itself")
        return lazy.run_on_jax(name, without_gradients(operation, arguments), out)  # type: ignore[no-any-return]
    host = kind_of(label, first).host(first)
    if "paddle" in sys.modules:
        for each in operation.differentiable:
            _refuse_paddles_gradient(operation.labels[each], arguments.get(each))
    outputs = execute(host, name, arguments, out)
    if type(outputs) is tuple:
        return outputs
    if any(map(is_torch, out or ())):
        raise TypeError(f"out: expected arrays of the same kind as {label}, got a tensor")
    arguments = without_gradients(operation, arguments)
    return execute(host._replace(gate=True), name, arguments, out)  # type: ignore[no-any-return]


def _is_for_jax(first: Array, arguments: Arguments) -> bool:
    jax = sys.modules["jax"]
    return jax is not None and (
        isinstance(first, jax.Array)
        or any(isinstance(value, jax.core.Tracer) for value in arguments.values())
    )


def _refuse_paddles_gradient(label: str, value: Any) -> None:
    if not getattr(value, "stop_gradient", True) and sys.modules["paddle"].is_grad_enabled():
        raise ValueError(f"{label}: needs a gradient, which Paddle's tensors do not get; detach it")


def without_gradients(operation: Operation, arguments: Arguments) -> Arguments:
    """For tensors among another library's arrays, whose results cannot carry their gradients."""
    for name, array in operation.arrays(arguments).items():
        if needs_gradient(array):
            label = operation.labels[name]
            raise ValueError(
                f"{label}: needs a gradient, which only a call on PyTorch tensors gives"
            )
    return materialize_all(operation, arguments)


def with_local_shape(label: str, value: Any) -> Any:
    """The gate, for a function that reads a shape before it runs an operation."""
    if not (is_torch(value) and (value.is_nested or hasattr(value, "placements"))):
        return value
    return lazy.torch_gate.admit(label, value)


def materialize(labels: Sequence[str], *values: Any) -> Sequence[Any]:
    """The gate, for a call that goes straight to the extension. Gradients flow through it."""
    if not any(map(is_torch, values)):
        for label, value in zip(labels, values, strict=True):
            _refuse_paddles_gradient(label, value)
        return values
    if native.are_plain(lazy.torch_hosts.EAGER, *values):
        return values
    pairs = zip(labels, values, strict=True)
    return [
        lazy.torch_gate.materialize(label, value) if is_torch(value) else value
        for label, value in pairs
    ]


def materialize_all(operation: Operation, arguments: Arguments) -> Arguments:
    arrays = operation.arrays(arguments)
    plain = materialize([operation.labels[name] for name in arrays], *arrays.values())
    return arguments | dict(zip(arrays, plain, strict=True))


def needs_gradient(*values: Any) -> bool:
    asks = any(is_torch(value) and value.requires_grad for value in values)
    return asks and lazy.torch.is_grad_enabled()


def kind_and_host(name: str, first: Array) -> tuple[Kind, Host]:
    """The host takes PyTorch tensors only once they are materialised."""
    if is_torch(first):
        return lazy.torch_hosts.KIND, lazy.torch_hosts.ADMITTED
    kind = kind_of(name, first)
    return kind, kind.host(first)._replace(gate=True)


def expect_tuple(out: Any, count: int) -> Outputs:
    if not isinstance(out, (tuple, list)) or len(out) != count:
        raise TypeError(f"out: expected a tuple of {count}, got {type(out).__name__}")
    return tuple(out)


def expect_arrays(out: Any, count: int) -> Outputs | None:
    """An `out=` that holds one array, or a tuple of `count` of them, as a tuple."""
    if out is None:
        return None
    return (out,) if count == 1 else expect_tuple(out, count)
