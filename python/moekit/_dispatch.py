"""Running an operation on whatever kind of arrays it was given."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from moekit import _native
from moekit._kinds import Array, Host, Kind, kind_of, library_of

Arguments: TypeAlias = tuple[Any, ...]
Outputs: TypeAlias = Sequence[Array]

OPERATIONS: list[Operation] = []


class Operation:
    """A function of the extension, declared by a Python function that allocates its outputs."""

    def __init__(self, allocate: Callable[..., list[Array]]) -> None:
        self.name = allocate.__name__
        self.allocate = allocate
        self.kernel = getattr(_native, self.name)
        parameters = list(inspect.signature(allocate).parameters.values())[1:]
        self.types = {parameter.name: parameter.annotation for parameter in parameters}
        OPERATIONS.append(self)

    def outputs(self, kind: Kind, arguments: Arguments) -> list[Array]:
        try:
            return self.allocate(kind, *arguments)
        except (AttributeError, IndexError, TypeError, ValueError):
            self._blame_an_argument(arguments)
            raise

    def _blame_an_argument(self, arguments: Arguments) -> None:
        """Raises if an argument is too wrong even to size the outputs for C's own checks."""
        for (name, declared), value in zip(self.types.items(), arguments, strict=True):
            if value is None and declared.endswith("None"):
                continue
            if declared.startswith("Array") and not hasattr(value, "shape"):
                raise TypeError(f"{name}: expected an array, got {type(value).__name__}") from None
            if declared.startswith("Array") and not value.shape:
                raise ValueError(f"{name}: expected at least one dimension, got a scalar") from None
            if declared.startswith("Array") and library_of(value) != library_of(arguments[0]):
                raise TypeError(
                    f"{name}: expected an array of {library_of(arguments[0])}, got one of "
                    f"{library_of(value)}"
                ) from None
            is_integer = hasattr(value, "__index__") and not getattr(value, "shape", ())
            if declared.startswith("int") and not is_integer:
                raise TypeError(f"{name}: expected an integer, got {value!r}") from None
            if declared.startswith("str") and not isinstance(value, str):
                raise TypeError(f"{name}: expected a string, got {value!r}") from None

    def _blame_a_limit(self, host: Host, arguments: Arguments) -> None:
        """Raises if the outputs were too large because an input is past one of C's limits."""
        try:
            self.kernel(host._replace(allocate=lambda like, size: None), *arguments)
        except ValueError as error:
            if "got null" not in str(error):  # of the outputs, which are missing
                raise error from None

    def execute(self, kind: Kind, host: Host, arguments: Arguments, out: Outputs | None) -> Outputs:
        try:
            outputs = self.outputs(kind, arguments) if out is None else out
        except (MemoryError, RuntimeError):
            self._blame_a_limit(host, arguments)
            raise
        try:
            self.kernel(host, *arguments, *outputs)
        except _native.LayoutError:
            copies = [kind.contiguous(a) if hasattr(a, "__dlpack__") else a for a in arguments]
            self.kernel(host, *copies, *outputs)
        return outputs


def run(operation: Operation, arguments: Arguments, out: Outputs | None = None) -> Outputs:
    first = arguments[0]
    if hasattr(first, "__torch_function__"):
        # An import statement is the one lazy load that torch.compile can follow.
        import moekit._torch as glue

        return glue.run(operation, arguments, out)
    kind = kind_of(next(iter(operation.types)), first)
    if out is not None and not kind.mutable:
        raise ValueError(f"out: {kind.namespace.__name__} arrays cannot be written to")
    return operation.execute(kind, kind.host(first), arguments, out)


def needs_gradient(*values: Any) -> bool:
    torch = sys.modules.get("torch")
    return (
        torch is not None
        and torch.is_grad_enabled()
        and any(getattr(value, "requires_grad", False) for value in values)
    )


def kind_and_host(name: str, first: Array) -> tuple[Kind, Host]:
    if hasattr(first, "__torch_function__"):
        import moekit._torch as glue

        return glue.quickest_kind(first), glue.HOST
    kind = kind_of(name, first)
    return kind, kind.host(first)


def expect_arrays(out: Any, count: int) -> Outputs | None:
    """An `out=` that holds one array, or a tuple of `count` of them, as a sequence."""
    if out is None or count == 1:
        return None if out is None else (out,)
    if not isinstance(out, (tuple, list)) or len(out) != count:
        raise TypeError(f"out: expected a tuple of {count}, got {type(out).__name__}")
    return out
