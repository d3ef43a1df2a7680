"""What a checkpoint that moekit saved has beyond the layouts of other tools."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count, takewhile
from typing import Any

import torch

from moekit._checkpoints.files import Stored
from moekit._checkpoints.matrices import Matrix, Sources
from moekit._core.formats import FORMATS, whole_if_it_fits
from moekit._ops.weights import QuantizedWeights
from moekit._transformers.packed import MEANING, PARTS, meaning_of, parts_of
from moekit._transformers.saving.matrices import JOINED


@dataclass(frozen=True, kw_only=True)
class _Made(Matrix):
    make: Callable[[bool], QuantizedWeights]
    is_stack: bool = field(default=True)

    def get(self, meta: bool = False) -> QuantizedWeights:
        return self.make(meta)


def _from_bytes(meaning: dict[str, Any], stored: dict[str, Stored], meta: bool) -> QuantizedWeights:
    types = {"scales": getattr(torch, meaning["scales"] or "uint8"), "global_scales": torch.float32}
    parts: dict[str, Any] = {
        name: part.get(meta).view(types.get(name, torch.uint8)) for name, part in stored.items()
    }
    halves = meaning["halves"] or whole_if_it_fits(parts["codes"], parts.get("scales"))
    return QuantizedWeights(meaning["format"], **parts, halves=halves)


def take_state(tensors: dict[str, Stored]) -> Sources:
    """Takes out the matrices that are stored as a packed model's `state_dict` has them."""
    paths = [name.removesuffix(f".{MEANING}") for name in tensors if name.endswith(f".{MEANING}")]
    sources: Sources = {}
    for path in paths:
        meaning = meaning_of(tensors.pop(f"{path}.{MEANING}").read())
        if meaning["format"] not in FORMATS:
            raise ValueError(f"{path}: expected a known format, got {meaning['format']!r}")
        tensors.pop(path, None)
        if lacking := [p for p in meaning["parts"] if f"{path}.{p}" not in tensors]:
            raise ValueError(f"{path}.{lacking[0]}: the checkpoint lacks this tensor")
        stored = {part: tensors.pop(f"{path}.{part}") for part in PARTS if part in meaning["parts"]}
        name = path.replace("gate_up_proj.up", "up_proj")
        sources[name.replace("gate_up_proj", "gate_proj") if f"{path}.up" in paths else name] = (
            _Made(
                meaning["format"],
                stored,
                is_upright=not meaning["transposed"],
                make=partial(_from_bytes, meaning, stored),
                is_stack=not path.endswith(".weight"),
            )
        )
    return sources


def _joined(pairs: list[list[Matrix]], meta: bool) -> QuantizedWeights:
    weights = [[half.get(meta) for half in pair] for pair in pairs]
    parts: dict[str, Any] = {}
    for name in parts_of(weights[0][0]):
        gates, ups = (torch.cat([getattr(pair[i], name) for pair in weights]) for i in (0, 1))
        if name != "global_scales":
            parts[name] = torch.cat([gates, ups], 1)
        elif meta or gates.view(torch.int32).equal(ups.view(torch.int32)):
            parts[name] = gates
        else:
            raise ValueError(f"{pairs[0][1].name}: expected the global scales of the gates")
    halves = whole_if_it_fits(parts["codes"], parts["scales"])
    return replace(weights[0][0], **parts, halves=halves)


def join_again(sources: Sources, config: Any) -> None:
    """Makes one stack again of gates and ups that were saved apart, as the config lists them."""
    if "moekit" in vars(config).get("transformers_weights", ""):  # which is there to stop others
        del config.transformers_weights
    for stack, halves in vars(config).pop(JOINED, {}).items():
        every = ([half.format(expert) for half in halves] for expert in count())
        names = list(takewhile(lambda pair: all(name in sources for name in pair), every))
        found = [sources[name] for pair in names for name in pair]
        matrices = [each for each in found if isinstance(each, Matrix)]
        alike = [each for each in matrices if each.signature == matrices[0].signature]
        if not 0 < len(alike) == len(found):
            continue  # they are packed apart, or refused by name
        pairs: list[Any] = [[sources.pop(name) for name in pair] for pair in names]
        first, make = matrices[0], partial(_joined, pairs)
        sources[stack] = _Made(first.format, first.tensors, is_upright=True, make=make)
