"""The extension's table of operations (python/extension/table), as Python objects."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from moekit._core import native
from moekit._core.formats import HALVES, whole_if_it_fits

Arguments: TypeAlias = dict[str, Any]
"""By name. One that is left out is None, or False."""
Outputs: TypeAlias = tuple[Any, ...]


class Parameter(NamedTuple):
    name: str
    label: str  # what messages call it
    type: str  # as in a PyTorch schema
    optional: bool
    later: bool  # has a default in the schema
    differentiable: bool
    autocast: bool
    stack: bool  # matrices, which are large, and are read in either layout


class Operation:
    def __init__(self, name: str, parameters: list[tuple[Any, ...]], has_operator: bool) -> None:
        self.name, self.has_operator = name, has_operator
        self.parameters = {fields[0]: Parameter(*fields) for fields in parameters}
        self.first: str = parameters[0][0]
        each = self.parameters.values()
        self.labels = {p.name: p.label for p in each if p.type == "Tensor"}
        self.required = tuple(p.name for p in each if p.type == "Tensor" and not p.optional)
        self.differentiable = tuple(p.name for p in each if p.differentiable)
        # A backward pass has the types of its forward pass, wherever it is called.
        self.autocast = tuple(p.name for p in each if p.autocast and "backward" not in name)
        self._stacks = [p.name for p in each if p.stack]
        self._blanks = {
            p.name: False if p.type == "bool" and not p.optional else None for p in each
        }

    def arrays(self, arguments: Arguments) -> Arguments:
        """The arrays that were given, and None for any that should have been."""
        given = [n for n in self.labels if n in self.required or arguments.get(n) is not None]
        return {name: arguments.get(name) for name in given}

    def pick(self, values: Mapping[str, Any]) -> Arguments:
        """Those of `values` that this operation takes."""
        return {name: value for name, value in values.items() if name in self.parameters}

    def in_order(self, arguments: Arguments) -> list[Any]:
        """For PyTorch's operators, which alone take their arguments by position."""
        return [arguments.get(name, blank) for name, blank in self._blanks.items()]

    def by_name(self, values: Sequence[Any]) -> Arguments:
        """The way back. PyTorch leaves trailing arguments off if they have their defaults."""
        arguments = dict(zip(self.parameters, values, strict=False))
        for name in self._stacks:  # a program that 0.1.0 exported has no `halves`
            prefix = "" if name == "codes" else f"{name}_"
            scales = arguments.get(f"{prefix}scales")
            if scales is not None and arguments.get(f"{prefix}halves") is None:
                arguments[f"{prefix}halves"] = HALVES[whole_if_it_fits(arguments[name], scales)]
        return arguments


_rows, ELEMENTS = native.table()
OPERATIONS = {row[0]: Operation(*row) for row in _rows}
