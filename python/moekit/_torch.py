"""PyTorch tensors: called directly when eager, and as `torch.ops.moekit` when traced."""

from __future__ import annotations

import ctypes
import math
import operator
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _any_requires_grad, _increment_version, _len_torch_dispatch_stack  # type: ignore[attr-defined]
from torch.compiler import is_dynamo_compiling

from moekit import _gradients
from moekit._dispatch import OPERATIONS, Arguments, Operation, Outputs
from moekit._kinds import Array, Host, Kind, Shape

if not hasattr(Tensor, "__dlpack_c_exchange_api__"):
    raise ImportError(f"moekit needs PyTorch 2.10 or later, found {torch.__version__}")


class TorchKind(Kind):
    def empty(self, like: Array, shape: Shape, dtype: Any) -> Array:
        return like.new_empty(shape, dtype=dtype)

    def column_major(self, like: Array, shape: Shape, dtype: Any, column_stride: int) -> Array:
        strides, rows = [column_stride], 1
        for size in reversed(shape[:-1]):
            strides.insert(0, rows)
            rows *= size
        # Kernels that read these scales may read the last column's padding too.
        return like.new_empty(shape[-1] * column_stride, dtype=dtype).as_strided(shape, strides)

    def contiguous(self, array: Array) -> Array:
        if array.is_contiguous() and array.data_ptr() % array.element_size() == 0:
            return array
        return array.clone(memory_format=torch.contiguous_format)

    def cast(self, array: Array, dtype: Any) -> Array:
        return array.to(dtype)

    def view_bytes(self, memory: Any, start: int, shape: Shape, stride: int, dtype: Any) -> Array:
        with torch.inference_mode(False):  # the view is kept for later calls
            if not isinstance(memory, Tensor):
                memory = torch.frombuffer(memory, dtype=torch.uint8)
            return memory[start:].view(dtype).as_strided(shape, (stride, 1))


class QuickKind(TorchKind):
    """Allocates as Inductor's generated code does, in a third of `new_empty`'s time."""

    def __init__(self, allocate: Callable[[Shape, Shape, Any], Tensor]) -> None:
        super().__init__(torch)
        self.allocate = allocate

    def empty(self, like: Array, shape: Shape, dtype: Any) -> Array:
        sizes, strides = _contiguous_layout(shape)
        return self.allocate(sizes, strides, dtype)


@lru_cache(maxsize=1024)
def _contiguous_layout(shape: Shape) -> tuple[Shape, Shape]:
    strides = (math.prod(max(size, 1) for size in shape[i + 1 :]) for i in range(len(shape)))
    return tuple(map(operator.index, shape)), tuple(strides)


class SymbolicKind(TorchKind):
    minimum = staticmethod(torch.sym_min)  # type: ignore[assignment]


_KIND, _SYMBOLIC = TorchKind(torch), SymbolicKind(torch)
_GUARDS: Any = torch._C._dynamo.guards
_CPU = QuickKind(_GUARDS._empty_strided_cpu)
empty_on_current_gpu: Callable[[Shape, Shape, Any], Tensor] = _GUARDS._empty_strided_cuda
_CURRENT_GPU = QuickKind(empty_on_current_gpu)
# A second thread pool beside PyTorch's would be slower than none.
_PARALLEL_FOR = ctypes.cast(ctypes.CDLL(torch._C.__file__).torch_parallel_for, ctypes.c_void_p)

_PLAIN = (Tensor, torch.nn.Parameter)
_SCHEMA_TYPES = {"Array": "Tensor", "int": "SymInt", "float": "float", "bool": "bool", "str": "str"}
_LIBRARY = torch.library.Library("moekit", "DEF")


def quickest_kind(first: Tensor) -> Kind:
    if first.is_cpu:
        return _CPU
    return (
        _CURRENT_GPU
        if first.is_cuda and first.get_device() == torch._C._cuda_getDevice()
        else _KIND
    )


def _workspace(first: Tensor, size: int) -> Tensor:
    kind = quickest_kind(first)
    if isinstance(kind, QuickKind):
        return kind.allocate((size,), (1,), torch.uint8)
    return first.new_empty(size, dtype=torch.uint8)


HOST = Host(_PARALLEL_FOR.value or 0, None, _workspace, False)


def _execute(operation: Operation, *arguments: Any) -> Outputs:
    return operation.execute(quickest_kind(arguments[0]), HOST, arguments, None)


def _schema_type(declared: str) -> str:
    return _SCHEMA_TYPES[declared.removesuffix(" | None")] + "?" * declared.endswith("None")


def _register(operation: Operation) -> None:
    name = f"moekit::{operation.name}"
    parameters = ", ".join(f"{_schema_type(kind)} {key}" for key, kind in operation.types.items())
    _LIBRARY.define(f"{operation.name}({parameters}) -> Tensor[]")
    _LIBRARY.impl(operation.name, partial(_execute, operation), "CompositeExplicitAutograd")
    torch.library.register_fake(
        name, lambda *arguments: operation.outputs(_SYMBOLIC, arguments), lib=_LIBRARY
    )
    torch.library.register_autograd(
        name,
        partial(_gradients.backward, operation),
        setup_context=partial(_gradients.setup_context, operation),
        lib=_LIBRARY,
    )


for _operation in OPERATIONS:
    _register(_operation)


class _Differentiable(torch.autograd.Function):
    """The registered gradients without the dispatcher, which costs more than a small kernel."""

    @staticmethod
    def forward(ctx: Any, operation: Operation, *arguments: Any) -> tuple[Tensor, ...]:
        outputs = _execute(operation, *arguments)
        ctx.operation = operation
        _gradients.setup_context(operation, ctx, arguments, outputs)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *_gradients.backward(ctx.operation, ctx, grads)


def _run_traced(operation: Operation, arguments: Arguments, out: Outputs | None) -> Outputs:
    outputs: Outputs = getattr(torch.ops.moekit, operation.name)(*arguments)
    if out is None:
        return outputs
    for target, result in zip(out, outputs, strict=True):
        if target.dtype != result.dtype:
            raise TypeError(f"out: expected {result.dtype}, got {target.dtype}")
        target.copy_(result.view(target.shape))
    return out


def run(operation: Operation, arguments: Arguments, out: Outputs | None) -> Outputs:
    first = arguments[0]
    if (
        is_dynamo_compiling()
        or type(first) not in _PLAIN
        or _len_torch_dispatch_stack()
        or first.is_meta
    ):
        return _run_traced(operation, arguments, out)
    tracks_gradients = is_grad_enabled()
    if out is None:
        if (
            tracks_gradients
            and _any_requires_grad(*arguments)
            and operation.name in _gradients.GRADIENTS
        ):
            return _Differentiable.apply(operation, *arguments)  # type: ignore[no-any-return]
        return _execute(operation, *arguments)
    if tracks_gradients and _any_requires_grad(*arguments, *out):
        raise ValueError(
            "out: cannot be used with tensors that need gradients; try torch.no_grad()"
        )
    operation.execute(_KIND, HOST, arguments, out)
    _increment_version(out)  # so that autograd notices if it had saved one of them
    return out
