"""Where in a model each of a checkpoint's tensors belongs, by transformers' own rules."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cache, partial
from typing import Any, TypeAlias

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from moekit._checkpoints.matrices import Matrix, Source, Sources

OF_ONE_EXPERT = re.compile(r"(.*experts)\.(\d+)\.(\w+)\.weight")
_OTHER_NAMES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_JOINS = ["Concatenate"], ["MergeModulelist", "Concatenate"]
_OF_FLOATS = "Interleave", "Inkling2LoopDequantizeExperts"  # the second leaves floats as they are

Places: TypeAlias = dict[str, dict[int | None, str]]
"""For each place in the model, the names of its sources: by expert, or under None a stack."""


def check_experts(names: Iterable[str]) -> None:
    """transformers stacks the experts that it finds, and cannot say which one it lacked."""
    layers: defaultdict[str, set[tuple[int, str]]] = defaultdict(set)
    for match in filter(None, map(OF_ONE_EXPERT.fullmatch, names)):
        layers[match[1]].add((int(match[2]), match[3]))
    for module, found in layers.items():
        roles = sorted({role for _, role in found})
        wanted = ((expert, role) for expert in range(max(found)[0] + 1) for role in roles)
        if lacking := next((each for each in wanted if each not in found), None):
            name = f"{module}.{lacking[0]}.{lacking[1]}.weight"
            raise ValueError(f"{name}: the checkpoint lacks this tensor")


def converted(converter: Any, operation: Any, tensor: Tensor) -> Any:
    sources, targets = converter.source_patterns, converter.target_patterns
    result = operation.convert({sources[0]: tensor}, sources, targets)
    return next(iter(result.values()))


def would_convert(transform: Any, names: Iterable[str]) -> bool:
    is_converter = isinstance(transform, WeightConverter)
    return is_converter and any(rename_source_key(n, [], [transform])[1] for n in names)


class Finder:
    def __init__(self, model: Any, transforms: list[Any]) -> None:
        self.prefix, self.parameters = model.base_model_prefix, model.state_dict()
        self.renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self.converters = [each for each in transforms if isinstance(each, WeightConverter)]

    def find(self, name: str) -> tuple[str, Any, int]:
        """The tensor's place, the converter that it passes, and which of its sources it is."""
        place, pattern = rename_source_key(
            name, self.renamings, self.converters, self.prefix, self.parameters
        )
        if place not in self.parameters and name in self.parameters:
            return name, None, 0
        for converter in self.converters:
            if pattern in converter.source_patterns:
                return place, converter, converter.source_patterns.index(pattern)
        return place, None, 0


def _rearranged(source: Source, converter: Any, shape: tuple[int, ...]) -> Source | None:
    """A stack as the model has it. None if its codes cannot be moved that way."""
    for operation in converter.operations:
        kind = type(operation).__name__
        if kind == "Transpose" and {operation.dim0 % 3, operation.dim1 % 3} == {1, 2}:
            stored = source.check().shape if isinstance(source, Matrix) else source.shape
            if not (operation.check_dims and stored == shape):
                is_packed = isinstance(source, Matrix)
                source = source.transposed() if is_packed else source.changed(lambda t: t.mT)  # type: ignore[union-attr]
        elif kind in _OF_FLOATS and not isinstance(source, Matrix):
            source = source.changed(partial(converted, converter, operation))
        else:
            return None
    return source


def locate(model: Any, sources: Sources, key_mapping: Any) -> tuple[Places, Sources]:
    """The places, and the sources again with the experts' stacks in the model's order."""
    finder = Finder(model, get_model_conversion_mapping(model, key_mapping))
    find, arranged = cache(finder.find), dict(sources)
    places: Places = defaultdict(dict)
    for name, source in sources.items():
        match = OF_ONE_EXPERT.fullmatch(name)
        place, converter, part = find(f"{match[1]}.0.{match[3]}.weight" if match else name)
        kinds = [type(each).__name__ for each in converter.operations] if converter else []
        if kinds in _JOINS and place.endswith(".gate_up_proj"):
            place = place.removesuffix("gate_up_proj") + ("gate_proj", "up_proj")[part]
        elif match and not converter:  # as quantisers write families whose own files have stacks
            module = find(f"{match[1]}.down_proj")[0].removesuffix("down_proj")
            place = module + _OTHER_NAMES.get(match[3], match[3])
        elif converter and kinds != ["MergeModulelist"]:
            is_stack = place in finder.parameters and finder.parameters[place].ndim == 3
            if match or not (is_stack and ".experts." in place):
                continue
            moved = _rearranged(source, converter, tuple(finder.parameters[place].shape))
            if moved is None:
                continue
            arranged[name] = moved
        places[place][int(match[2]) if match else None] = name
    return places, arranged
