"""What moekit needs from an array library: fresh arrays, contiguous copies and a stream."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

Array: TypeAlias = Any
"""A NumPy, PyTorch, JAX or CuPy array, or any other with DLPack and the array API."""

Shape: TypeAlias = tuple[int, ...]

_BY_MODULE = ("cupy", "paddle")  # their arrays do not name a namespace


class Host(NamedTuple):
    """Where the extension runs a call."""

    parallel_for: int  # the address of torch_parallel_for, or 0 for OpenMP
    stream: int | None
    allocate: Callable[[Array, int], Array]
    foreign_stream: bool  # the library knows nothing of our stream, so the call waits for it


class Kind:
    """A library that follows the array API standard."""

    mutable = True
    minimum = staticmethod(min)

    def __init__(self, namespace: Any) -> None:
        self.namespace = namespace
        self.int32, self.float32, self.uint8 = namespace.int32, namespace.float32, namespace.uint8
        self.codes = getattr(namespace, "float8_e4m3fn", self.uint8)
        self.decoded = getattr(namespace, "bfloat16", self.float32)

    def empty(self, like: Array, shape: Shape, dtype: Any) -> Array:
        return self.namespace.empty(shape, dtype=dtype, device=like.device)

    def column_major(self, like: Array, shape: Shape, dtype: Any, column_stride: int) -> Array:
        raise ValueError(f"column_major: {self.namespace.__name__} arrays have no strides")

    def contiguous(self, array: Array) -> Array:
        flat = self.namespace.reshape(array, (-1,), copy=True)
        return self.namespace.reshape(flat, array.shape)

    def view_bytes(self, memory: Any, start: int, shape: Shape, stride: int, dtype: Any) -> Array:
        raise ValueError(
            f"borrow: expected NumPy or PyTorch arrays, got {self.namespace.__name__}'s"
        )

    def cast(self, array: Array, dtype: Any) -> Array:
        return array.astype(dtype)

    def workspace(self, like: Array, size: int) -> Array:
        return self.empty(like, (size,), self.uint8)

    def host(self, first: Array) -> Host:
        return Host(0, None, self.workspace, True)


class NumpyKind(Kind):
    def empty(self, like: Array, shape: Shape, dtype: Any) -> Array:
        return self.namespace.empty(shape, dtype)

    def column_major(self, like: Array, shape: Shape, dtype: Any, column_stride: int) -> Array:
        columns = self.empty(like, (shape[-1], column_stride), dtype)
        return columns[:, : count_rows(shape)].T.reshape(shape)

    def contiguous(self, array: Array) -> Array:
        is_aligned = getattr(array.flags, "aligned", True)  # CuPy has no such flag
        return array if array.flags.c_contiguous and is_aligned else array.copy(order="C")

    def view_bytes(self, memory: Any, start: int, shape: Shape, stride: int, dtype: Any) -> Array:
        size = self.namespace.dtype(dtype).itemsize
        return self.namespace.ndarray(shape, dtype, memory, start, (stride * size, size))

    def host(self, first: Array) -> Host:
        return Host(0, None, self.workspace, False)


class CupyKind(NumpyKind):
    view_bytes = Kind.view_bytes

    def empty(self, like: Array, shape: Shape, dtype: Any) -> Array:
        with like.device:
            return self.namespace.empty(shape, dtype)

    def host(self, first: Array) -> Host:
        stream = self.namespace.cuda.get_current_stream(first.device.id)
        return Host(0, stream.ptr or None, self.workspace, False)


class JaxKind(Kind):
    mutable = False

    def empty(self, like: Array, shape: Shape, dtype: Any) -> Array:
        # JAX fills a new array asynchronously, which must be over before the kernel writes to it.
        return self.namespace.zeros(shape, dtype, device=like.device).block_until_ready()


class PaddleKind(Kind):
    def empty(self, like: Array, shape: Shape, dtype: Any) -> Array:
        return self.namespace.empty(list(shape), dtype=dtype, device=like.place)

    def contiguous(self, array: Array) -> Array:
        return array.contiguous()

    def host(self, first: Array) -> Host:
        return Host(0, None, self.workspace, False)  # its tensors tell their stream


def count_rows(shape: Shape) -> int:
    """The product of all sizes but the last. A plain loop keeps symbolic sizes symbolic."""
    rows = 1
    for size in shape[:-1]:
        rows *= size
    return rows


@functools.cache
def _kind_of_namespace(namespace: Any) -> Kind:
    known = {"numpy": NumpyKind, "cupy": CupyKind, "jax.numpy": JaxKind, "paddle": PaddleKind}
    return known.get(namespace.__name__, Kind)(namespace)


def library_of(array: Array) -> str:
    return type(array).__module__.partition(".")[0]


def is_known(array: Array) -> bool:
    """Whether moekit can make more arrays of this kind."""
    speaks = hasattr(array, "__array_namespace__") or hasattr(array, "__torch_function__")
    return (speaks and hasattr(array, "__dlpack__")) or library_of(array) in _BY_MODULE


def kind_of(name: str, array: Array) -> Kind:
    if not is_known(array):
        raise TypeError(f"{name}: expected an array with data, got {type(array).__name__}")
    if library_of(array) in _BY_MODULE:
        return _kind_of_namespace(importlib.import_module(library_of(array)))
    return _kind_of_namespace(array.__array_namespace__())
