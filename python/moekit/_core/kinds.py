"""What moekit needs from an array library: fresh arrays, contiguous copies and a stream."""

from __future__ import annotations

import functools
import importlib
from typing import Any

from moekit._core.host import COLUMN_MAJOR, TURNED, Host
from moekit._core.types import Array, Shape, count_rows

_BY_MODULE = ("cupy", "paddle")  # their arrays do not name a namespace


class Kind:
    """A library that follows the array API standard."""

    waits = True

    def __init__(self, namespace: Any) -> None:
        self.namespace = namespace
        self._host = Host(0, None, self.waits, self.allocate)

    def dtype(self, name: str) -> Any:
        """One of the table's element types."""
        if name == "codes":
            return getattr(self.namespace, "float8_e4m3fn", self.namespace.uint8)
        if name == "decoded":
            return getattr(self.namespace, "bfloat16", self.namespace.float32)
        if not hasattr(self.namespace, name):
            raise TypeError(
                f"dtype: expected a type that {self.namespace.__name__} has, got {name}"
            )
        return getattr(self.namespace, name)

    def allocate(self, like: Array, shape: Shape, element: str, layout: int) -> Array:
        dtype = self.dtype(element)
        if layout == TURNED:
            return self.empty(like, (*shape[:-2], shape[-1], shape[-2]), dtype).mT
        if layout != COLUMN_MAJOR:
            return self.empty(like, shape, dtype)
        per_16_bytes = 16 if element in ("uint8", "float8_e8m0fnu") else 4
        column_stride = (count_rows(shape) + per_16_bytes - 1) // per_16_bytes * per_16_bytes
        return self.column_major(like, shape, dtype, column_stride)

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

    def repeat(self, array: Array, times: int, axis: int) -> Array:
        return self.namespace.repeat(array, times, axis=axis)

    def host(self, first: Array) -> Host:
        return self._host


class NumpyKind(Kind):
    waits = False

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


class CupyKind(NumpyKind):
    view_bytes = Kind.view_bytes

    def empty(self, like: Array, shape: Shape, dtype: Any) -> Array:
        with like.device:
            return self.namespace.empty(shape, dtype)

    def host(self, first: Array) -> Host:
        stream = self.namespace.cuda.get_current_stream(first.device.id)
        return Host(0, stream.ptr or None, False, self.allocate)


class JaxKind(Kind):
    """For a group's calls, which XLA cannot hold. The operations are custom calls (`_jax`)."""

    def empty(self, like: Array, shape: Shape, dtype: Any) -> Array:
        # JAX fills a new array asynchronously, which must be over before the kernel writes to it.
        return self.namespace.zeros(shape, dtype, device=like.device).block_until_ready()


class PaddleKind(Kind):
    waits = False  # its tensors tell their stream

    def empty(self, like: Array, shape: Shape, dtype: Any) -> Array:
        if not self.namespace.in_dynamic_mode():
            raise TypeError("expected Paddle's dynamic mode: moekit does not run in a static graph")
        return self.namespace.empty(list(shape), dtype=dtype, device=like.place)

    def contiguous(self, array: Array) -> Array:
        return array.contiguous()

    def repeat(self, array: Array, times: int, axis: int) -> Array:
        return array.repeat_interleave(times, axis)


class TorchKind(Kind):
    """Its hosts, which have the gate, are in `_torch`."""

    def column_major(self, like: Array, shape: Shape, dtype: Any, column_stride: int) -> Array:
        strides, rows = [column_stride], 1
        for size in reversed(shape[:-1]):
            strides.insert(0, rows)
            rows *= size
        # Kernels that read these scales may read the last column's padding too.
        return self.empty(like, (shape[-1] * column_stride,), dtype).as_strided(shape, strides)

    def contiguous(self, array: Array) -> Array:
        if array.is_contiguous() and array.data_ptr() % array.element_size() == 0:
            return array
        return array.clone(memory_format=self.namespace.contiguous_format)

    def cast(self, array: Array, dtype: Any) -> Array:
        return array.to(dtype)

    def repeat(self, array: Array, times: int, axis: int) -> Array:
        return array.repeat_interleave(times, axis)

    def view_bytes(self, memory: Any, start: int, shape: Shape, stride: int, dtype: Any) -> Array:
        torch = self.namespace
        with torch.inference_mode(False):  # the view is kept for later calls
            if not isinstance(memory, torch.Tensor):
                memory = torch.frombuffer(memory, dtype=torch.uint8)
            return memory[start:].view(dtype).as_strided(shape, (stride, 1))


_KINDS = {
    "numpy": NumpyKind,
    "cupy": CupyKind,
    "jax.numpy": JaxKind,
    "paddle": PaddleKind,
    "torch": TorchKind,
}


@functools.cache
def kind_of_namespace(namespace: Any) -> Kind:
    return _KINDS.get(namespace.__name__, Kind)(namespace)


def _library_of(array: Array) -> str:
    return type(array).__module__.partition(".")[0]


def is_torch(array: Array) -> bool:
    return hasattr(array, "__torch_function__")


def is_known(array: Array) -> bool:
    """Whether moekit can make more arrays of this kind."""
    speaks = hasattr(array, "__array_namespace__") or is_torch(array)
    return (speaks or _library_of(array) in _BY_MODULE) and hasattr(array, "__dlpack__")


def kind_of(name: str, array: Array) -> Kind:
    if not is_known(array):
        raise TypeError(f"{name}: expected an array with data, got {type(array).__name__}")
    if is_torch(array) or _library_of(array) in _BY_MODULE:
        library = "torch" if is_torch(array) else _library_of(array)
        return kind_of_namespace(importlib.import_module(library))
    return kind_of_namespace(array.__array_namespace__())
