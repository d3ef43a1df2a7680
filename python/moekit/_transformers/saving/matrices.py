"""A model's packed weights as checkpoints have them: gates apart from ups, expert by expert."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from moekit._ops.weights import QuantizedWeights
from moekit._transformers.layers import is_experts
from moekit._transformers.packed import packed_in, parts_of
from moekit._transformers.saving.names import Names

TILE = 128
JOINED = "moekit_joined"
"""In a saved config: the stacks of gates and ups that the model held as one, and their halves."""


class NoLayoutError(Exception):
    """Other tools have no layout that holds these weights exactly."""


class Stack(NamedTuple):
    name: str
    """That of the matrix as floats. In the experts', {} stands for the number."""
    weights: QuantizedWeights
    is_known: bool = True
    """Whether transformers finds its place by that name."""

    @property
    def is_experts(self) -> bool:
        return "{}" in self.name


def has_tiles(weights: QuantizedWeights) -> bool:
    tiles = tuple(-(-size // TILE) for size in weights.shape[1:])
    return (
        weights.format == "fp8"
        and tuple(weights.scales.shape[1:]) == tiles
        and weights.scales.dtype != torch.int32
    )


def halves_of(joined: QuantizedWeights) -> list[QuantizedWeights]:
    rows = joined.shape[1]
    if has_tiles(joined) and not joined.halves and rows > TILE and rows // 2 % TILE:
        raise NoLayoutError  # a tile lies across the two
    parts = {
        name: part.chunk(2, 1) if part.ndim > 1 and part.shape[1] > 1 else (part, part)
        for name, part in parts_of(joined).items()
    }
    halves: list[Any] = [{name: pair[i] for name, pair in parts.items()} for i in (0, 1)]
    return [replace(joined, **half, halves=False) for half in halves]


def _can_join_again(joined: QuantizedWeights) -> bool:
    """By setting the halves' scales side by side, and keeping one of their global scales."""
    overall = joined.global_scales
    is_shared = overall is None or overall.numel() == len(overall)
    return is_shared and not joined.halves and joined.scales.shape[1] > 1


def stacks_of(
    model: Any, weights: dict[str, QuantizedWeights], names: Names
) -> tuple[list[Stack], dict[str, list[str]]]:
    """The stacks, and what the config has under `JOINED`."""
    stacks, joined = [], {}
    for place, packed in packed_in(model).items():
        path, _, name = place.rpartition(".")
        held = [weights[each] for each in (place, f"{place}.up") if each in weights]
        if packed.transposed or any(each.scales is None for each in held):
            raise NoLayoutError
        if not is_experts(owner := model.get_submodule(path)):
            stacks.append(Stack(names.saved(place), held[0]))
            continue
        roles = ["gate_proj", "up_proj"] if name == "gate_up_proj" else [name]
        saved = [names.of_experts(place, role) for role in roles]
        if "experts.{}" not in saved[0][0]:
            raise NoLayoutError
        if len(held) < len(roles):
            if not getattr(owner, "is_concatenated", True):
                raise NoLayoutError
            if _can_join_again(held[0]):
                joined[names.saved(place)] = [half for half, _ in saved]
            held = halves_of(held[0])
        stacks += [Stack(n, part, known) for (n, known), part in zip(saved, held, strict=True)]
    return stacks, joined
