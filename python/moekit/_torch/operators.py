"""`torch.ops.moekit`: an operator for each row of the table. Exported programs hold the schemas."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moekit._core import native
from moekit._core.execute import execute
from moekit._core.table import OPERATIONS, Arguments, Operation, Outputs, Parameter
from moekit._core.types import dtype_name
from moekit._torch import autocast, autograd, calls, gate, shortcuts
from moekit._torch.hosts import ADMITTED, KIND

_LIBRARY = torch.library.Library("moekit", "DEF")


def _declare(parameter: Parameter) -> str:
    default = ("=None" if parameter.optional else "=False") * parameter.later
    return f"{parameter.type}{'?' * parameter.optional} {parameter.name}{default}"


def schema(operation: Operation) -> str:
    return (
        f"{operation.name}({', '.join(map(_declare, operation.parameters.values()))}) -> Tensor[]"
    )


def _kernel(operation: Operation, *values: Any) -> list[Tensor]:
    arguments = operation.by_name(values)
    for name, tensor in operation.arrays(arguments).items():
        gate.refuse_tangent(operation.labels[name], tensor)
    return list(execute(ADMITTED, operation.name, arguments))


def fake(operation: Operation, *values: Any) -> list[Tensor]:
    first, arguments = values[0], operation.by_name(values)
    for name, tensor in operation.arrays(arguments).items():
        is_cached = arguments.get("cache") is not None and tensor.is_cpu
        if tensor.device != first.device and not is_cached:
            raise ValueError(
                f"{operation.labels[name]}: expected a tensor on {first.device}, like "
                f"{operation.labels[operation.first]}, got one on {tensor.device}"
            )
        is_stack = operation.parameters[name].stack and tensor.ndim == 3
        turned = is_stack and tensor.stride(1) == 1 and tensor.stride(2) != 1
        arguments[name] = tuple(tensor.shape), dtype_name(tensor.dtype), turned
    outputs, _ = native.describe(operation.name, arguments, torch.SymInt, torch.sym_min)
    return [KIND.allocate(first, *output) for output in outputs]


def _below_autocast(device: str, operation: Operation, arguments: Arguments) -> Outputs:
    with torch.autocast(device, enabled=False):
        return calls.dispatch(operation, operation.in_order(arguments))


def _transformable(operation: Operation, arguments: Arguments) -> Outputs:
    """Without this, an operator that a compiled or exported program calls would drop tangents."""
    return calls.Transformable.apply(operation, *operation.in_order(arguments))  # type: ignore[no-any-return]


def _with_autocast(run: Any, operation: Operation, *values: Any) -> list[Tensor]:
    return list(autocast.apply(run, operation, operation.by_name(values)))


def _register(operation: Operation) -> None:
    name, path = operation.name, f"moekit::{operation.name}"
    _LIBRARY.define(schema(operation))
    _LIBRARY.impl(name, partial(_kernel, operation), "CompositeExplicitAutograd")
    torch.library.register_fake(path, partial(fake, operation), lib=_LIBRARY)
    autograd.register(path, operation, calls.run, _LIBRARY)
    with suppress(RuntimeError):
        kernel = partial(_with_autocast, _transformable, operation)
        _LIBRARY.impl(name, kernel, shortcuts.TRANSFORMS_KEY)
    for device in ("cpu", "cuda") if operation.autocast else ():
        kernel = partial(_with_autocast, partial(_below_autocast, device), operation)
        _LIBRARY.impl(name, kernel, f"Autocast{device.upper()}")


for _operation in OPERATIONS.values():
    if _operation.has_operator:
        _register(_operation)
