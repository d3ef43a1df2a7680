"""Running an operation on whatever kind of arrays it was given.

Neither PyTorch nor JAX is imported until one of its arrays arrives.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

from moekit._core import native
from moekit._core.execute import execute
from moekit._core.host import Host
from moekit._core.kinds import Kind, is_torch, kind_of
from moekit._core.table import OPERATIONS, Arguments, Outputs
from moekit._core.types import Array
from moekit._ops import lazy


class _NoArray:
    """A first argument for which `run` gives the arguments back."""


def run(name: str, arguments: Arguments, out: Outputs | None = None) -> Outputs:
    if hasattr(arguments[0], "__torch_function__"):
        return lazy.run_on_torch(name, arguments, out)  # type: ignore[no-any-return]
    return _run_elsewhere(name, arguments, out)


def arguments_of(
    function: Callable[..., Any], first: Array, *rest: Any, **options: Any
) -> Arguments:
    """What a public function with one result would hand to its operation."""
    return first, *function(_NoArray, *rest, **options)[1:]


def options_of(function: Callable[..., Any], *rest: Any, **options: Any) -> Arguments:
    """Likewise for one with several results, and without its first argument."""
    return function(_NoArray, *rest, **options)[0][1:]  # type: ignore[no-any-return]


def is_traced(first: Array) -> bool:
    return is_torch(first) and lazy.torch.compiler.is_compiling()


def _run_elsewhere(name: str, arguments: Arguments, out: Outputs | None) -> Outputs:
    if arguments[0] is _NoArray:
        return (arguments,)
    labels, first = OPERATIONS[name].labels, arguments[0]
    if "jax" in sys.modules and _is_for_jax(arguments):
        return lazy.run_on_jax(name, tuple(map(without_gradient, labels, arguments)), out)  # type: ignore[no-any-return]
    host = kind_of(labels[0], first).host(first)
    outputs = execute(host, name, arguments, out)
    if type(outputs) is tuple:
        return outputs
    if any(map(is_torch, out or ())):
        raise TypeError(f"out: expected arrays of the same kind as {labels[0]}, got a tensor")
    arguments = tuple(map(without_gradient, labels, arguments))
    return execute(host._replace(gate=True), name, arguments, out)  # type: ignore[no-any-return]


def _is_for_jax(arguments: Arguments) -> bool:
    jax = sys.modules["jax"]
    return jax is not None and (
        isinstance(arguments[0], jax.Array)
        or any(isinstance(value, jax.core.Tracer) for value in arguments)
    )


def without_gradient(label: str, value: Any) -> Any:
    """A PyTorch tensor among another library's arrays, whose results cannot carry its gradient."""
    if needs_gradient(value):
        raise ValueError(f"{label}: needs a gradient, which only a call on PyTorch tensors gives")
    return materialize([label], value)[0]


def with_local_shape(label: str, value: Any) -> Any:
    """The gate, for a function that reads a shape before it runs an operation."""
    if not (is_torch(value) and (value.is_nested or hasattr(value, "placements"))):
        return value
    return lazy.torch_gate.admit(label, value)


def materialize(labels: Sequence[str], *values: Any) -> Sequence[Any]:
    """The gate, for a call that goes straight to the extension. Gradients flow through it."""
    if not any(map(is_torch, values)) or native.are_plain(lazy.torch_hosts.EAGER, *values):
        return values
    pairs = zip(labels, values, strict=True)
    return [
        lazy.torch_gate.materialize(label, value) if is_torch(value) else value
        for label, value in pairs
    ]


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
