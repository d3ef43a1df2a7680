"""JAX arrays. Every operation is a custom call of XLA, so none waits for the host."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from moekit._core import native
from moekit._core.gradients import (
    RULES,
    Backward,
    count_constant_outputs,
    for_backward,
    missing_derivative,
)
from moekit._core.host import COLUMN_MAJOR
from moekit._core.kinds import kind_of_namespace
from moekit._core.table import OPERATIONS, Arguments, Operation, Outputs
from moekit._jax import meshes

_TARGET = "moekit"
_SCALARS: dict[str, Callable[[Any], Any]] = {
    "SymInt": int,
    "float": float,
    "bool": bool,
    "str": str,
}

jax.ffi.register_ffi_target(_TARGET, native.xla_handler(False), platform="cpu")
jax.ffi.register_ffi_target(_TARGET, native.xla_handler(True), platform="CUDA")


def _describe(operation: Operation, arguments: Arguments) -> tuple[list[Any], bytes]:
    """The outputs' types, and the arguments' words. C makes its checks here, while tracing."""
    types = {n: (a.shape, a.dtype.name, False) for n, a in operation.arrays(arguments).items()}
    outputs, words = native.describe(operation.name, arguments | types, None, jax.core.min_dim)
    if any(layout == COLUMN_MAJOR for _, _, layout in outputs):
        raise ValueError("column_major: jax.numpy arrays have no strides")
    dtype = kind_of_namespace(jnp).dtype
    return [jax.ShapeDtypeStruct(shape, dtype(element)) for shape, element, _ in outputs], words


def _launch(operation: Operation, arguments: Arguments) -> Outputs:
    outputs, words = _describe(operation, arguments)
    call = jax.ffi.ffi_call(_TARGET, outputs, vmap_method="sequential")
    operands = operation.arrays(arguments).values()
    results = call(*operands, operation=operation.name, words=np.frombuffer(words, np.int64))
    return tuple(meshes.varying_like(result, operands) for result in results)


@jax.tree_util.register_static
class _Needs(dict[str, Any]):
    """The shape and dtype of each argument that needs a gradient, kept beside the arrays."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self.items()))


def _with_gradient(operation: Operation, options: dict[str, Any]) -> Callable[..., Outputs]:
    """A function of the arrays, by name."""

    def primal(arrays: dict[str, Any]) -> Outputs:
        return _launch(operation, options | arrays)

    def forward(primals: dict[str, Any]) -> tuple[Outputs, Any]:
        arrays = {name: primal.value for name, primal in primals.items()}
        needs = _Needs({n: (a.shape, a.dtype) for n, a in arrays.items() if primals[n].perturbed})
        if operation.name not in RULES:
            raise missing_derivative(operation.name)
        arguments = for_backward(operation, options | arrays)
        outputs = run(operation.name, arguments)
        kept = RULES[operation.name].keep(options | arrays, outputs)
        count = len(outputs) - ("keeps_preactivation" in arguments.keys() - options.keys())
        return outputs[:count], (kept, needs, dict.fromkeys(arrays))

    def backward(residuals: Any, cotangents: Outputs) -> tuple[dict[str, Any]]:
        kept, needs, results = residuals
        grads = [None if isinstance(grad, SymbolicZero) else grad for grad in cotangents]
        found = {}
        if any(grad is not None for grad in grads):
            state = Backward(run, options | kept, needs)
            found = RULES[operation.name].backward(state, grads)
        for name, (shape, dtype) in needs.items():
            if found.get(name) is not None:
                results = results | {name: found[name].reshape(shape).astype(dtype)}
        return (results,)

    function = jax.custom_vjp(primal)
    function.defvjp(forward, backward, symbolic_zeros=True)
    return function


@functools.lru_cache(maxsize=256)
def _compile(name: str, static: tuple[tuple[str, Any], ...]) -> Callable[..., Outputs]:
    operation, options = OPERATIONS[name], dict(static)
    function = _with_gradient(operation, options)

    def call(arrays: dict[str, Any]) -> Outputs:
        arrays = {
            name: array
            if name in operation.differentiable and array.dtype.itemsize > 1
            else jax.lax.stop_gradient(array)
            for name, array in arrays.items()
        }
        outputs = function(meshes.in_common(arrays))
        outputs = tuple(meshes.sharded_like(each, arrays[operation.first]) for each in outputs)
        smooth = len(outputs) - count_constant_outputs(operation, options | arrays)
        return (*outputs[:smooth], *jax.lax.stop_gradient(outputs[smooth:]))

    call.__name__ = name
    return jax.jit(call)


def _as_array(label: str, array: Any) -> jax.Array:
    if isinstance(array, jax.Array):
        return array
    if isinstance(array, np.ndarray):
        return jnp.asarray(array)
    if not hasattr(array, "__dlpack__"):
        raise TypeError(f"{label}: expected an array, got {type(array).__name__}")
    return jnp.from_dlpack(array)


def run(name: str, arguments: Arguments, out: Outputs | None = None) -> Outputs:
    if out is not None:
        raise ValueError("out: jax.numpy arrays cannot be written to")
    operation = OPERATIONS[name]
    arrays = {n: _as_array(operation.labels[n], a) for n, a in operation.arrays(arguments).items()}
    _describe(operation, arguments | arrays)  # so that only what C takes is converted below
    static = [
        (p.name, _SCALARS[p.type](arguments[p.name]))
        for p in operation.parameters.values()
        if p.type != "Tensor" and arguments.get(p.name) is not None
    ]
    return _compile(name, tuple(static))(arrays)


def register_structs(structs: list[type]) -> None:
    """Lets dataclasses of arrays pass through jit and the other transformations."""
    while structs:
        jax.tree_util.register_dataclass(structs.pop())
