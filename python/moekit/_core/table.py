"""The extension's table of operations (python/extension/table), as Python objects."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from moekit._core import native

Arguments: TypeAlias = tuple[Any, ...]
Outputs: TypeAlias = tuple[Any, ...]


class Parameter(NamedTuple):
    name: str
    label: str  # what messages call it
    type: str  # as in a PyTorch schema
    optional: bool
    later: bool  # may be left off the end
    differentiable: bool
    autocast: bool
    stack: bool  # matrices, which are large, and are read in either layout


class Operation:
    def __init__(self, name: str, parameters: list[tuple[Any, ...]], has_operator: bool) -> None:
        self.name, self.has_operator = name, has_operator
        self.parameters = tuple(Parameter(*fields) for fields in parameters)
        self.names = tuple(p.name for p in self.parameters)
        self.labels = tuple(p.label for p in self.parameters)
        self.defaults = tuple(None if p.optional else False for p in self.parameters)
        places = list(enumerate(self.parameters))
        self.tensors = tuple(place for place, p in places if p.type == "Tensor")
        self.differentiable = tuple(place for place, p in places if p.differentiable)
        self.autocast = tuple(place for place, p in places if p.autocast)

    def bind(self, values: Mapping[str, Any]) -> Arguments:
        """The arguments, picked by name from `values`."""
        return tuple([values[name] for name in self.names])

    def complete(self, arguments: Arguments) -> Arguments:
        """PyTorch leaves trailing arguments off if they have their defaults."""
        return (*arguments, *self.defaults[len(arguments) :])


_rows, ELEMENTS = native.table()
OPERATIONS = {row[0]: Operation(*row) for row in _rows}
