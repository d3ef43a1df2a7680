"""Putting packed matrices in place of the parameters of a model's experts, before it is loaded."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, TypeAlias

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from moekit._checkpoints.files import Lazy, Stored
from moekit._checkpoints.matrices import Matrix
from moekit._ops.weights import Format, QuantizedWeights, quantize_weights
from moekit._transformers.layers import is_experts, uses_interface
from moekit._transformers.packed import Packed, parts_of

Sources: TypeAlias = dict[str, Matrix | Stored]
"""By the names that they have, or would have as floats."""

_OF_ONE_EXPERT = re.compile(r"(.*experts)\.(\d+)\.(\w+)\.weight")
_OTHER_NAMES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


def _locate(model: Any, sources: Sources, key_mapping: Any) -> dict[str, dict[int | None, str]]:
    """For each place in the model, the names of its sources: by expert, or under None a stack."""
    transforms = get_model_conversion_mapping(model, key_mapping)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    parameters = model.state_dict()

    @cache
    def place_of(name: str) -> str:
        """Empty if transformers would also rearrange the tensor."""
        found = rename_source_key(name, renamings, converters, model.base_model_prefix, parameters)
        return "" if found[1] else found[0]

    places: defaultdict[str, dict[int | None, str]] = defaultdict(dict)
    for name in sources:
        if match := _OF_ONE_EXPERT.fullmatch(name):
            module = place_of(f"{match[1]}.down_proj").removesuffix("down_proj")
            places[module + _OTHER_NAMES.get(match[3], match[3])][int(match[2])] = name
        else:
            places[place_of(name)][None] = name
    return places


@dataclass
class _Stack:
    """All experts' matrices of one kind, which are read when the first of their parts is wanted."""

    like: QuantizedWeights  # meta tensors
    transposed: bool
    pieces: list[Callable[[], QuantizedWeights]]  # one for each expert, or one in all
    waiting: dict[str, Tensor] | None = None

    def _read(self) -> dict[str, Tensor]:
        if len(self.pieces) == 1:
            return parts_of(self.pieces[0]())
        parts = {n: torch.empty_like(part, device="cpu") for n, part in parts_of(self.like).items()}
        for expert, piece in enumerate(self.pieces):
            for name, part in parts_of(piece()).items():
                parts[name][expert] = part[0]
        return parts

    def take(self, name: str) -> Tensor:
        self.waiting = self.waiting or self._read()
        return self.waiting.pop(name).contiguous().view(torch.uint8)


def _repeated(one: QuantizedWeights, count: int) -> QuantizedWeights:
    parts: dict[str, Any] = {
        n: part.new_empty(count * len(part), *part.shape[1:]) for n, part in parts_of(one).items()
    }
    return replace(one, **parts)


def _as_stored(matrices: list[Matrix], transposed: bool) -> _Stack:
    first = matrices[0]
    like = _repeated(first.check(), len(matrices))
    for other in matrices:
        if other.signature != first.signature:
            raise ValueError(
                f"{other.name}: expected the shapes and types of {first.name} and its scales, "
                f"{first.signature}, got {other.signature}"
            )
    return _Stack(like, transposed and not first.is_in_blocks, [each.get for each in matrices])


def _quantizing(tensors: list[Stored], transposed: bool, format: Format) -> _Stack:
    def quantize(stored: Stored, meta: bool = False) -> QuantizedWeights:
        matrices = stored.get(meta).reshape(-1, *stored.shape[-2:])
        return quantize_weights(matrices.mT if transposed else matrices, format)

    first = tensors[0]
    for other in tensors:
        if (other.shape, other.dtype) != (first.shape, first.dtype):
            raise ValueError(f"{other.name}: expected the shape and type of {first.name}")
    try:
        like = _repeated(quantize(first, meta=True), len(tensors))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{first.name}: cannot be quantised as {format} ({error})") from error
    return _Stack(like, False, [partial(quantize, stored) for stored in tensors])


def _make_stack(
    found: list[Any], shape: tuple[int, ...], transposed: bool, quantize: Format | None
) -> _Stack:
    """`shape` is the model's, as [E, N, K]. `transposed` says how floats would be stored."""
    floats = [source for source in found if isinstance(source, Stored)]
    if floats and (quantize is None or len(floats) < len(found)):
        raise ValueError(
            f"{floats[0].name}: expected codes, as in the rest of its layer, got floats"
        )
    if quantize is not None and floats:
        stack = _quantizing(floats, transposed, quantize)
    else:
        stack = _as_stored(found, transposed)
    if quantize not in (None, stack.like.format):
        raise ValueError(f"quantize: {found[0].name} is already in {stack.like.format}")
    expected = [shape[0], shape[2], shape[1]] if stack.transposed else list(shape)
    if list(stack.like.shape) != expected:
        raise ValueError(
            f"{found[0].name}: expected weights that make up {expected}, "
            f"got {list(stack.like.shape)}"
        )
    return stack


def _plan(path: str, experts: Any, places: dict[str, Any]) -> dict[str, tuple[list[str], Any]]:
    """For each Packed to make, by its path in `experts`: its sources' names and its [E, N, K]."""
    plan = {}
    for name in "gate_up_proj" if experts.has_gate else "up_proj", "down_proj":
        count, *sizes = getattr(experts, name).shape
        rows, columns = reversed(sizes) if experts.is_transposed else sizes
        stored_as = {name: name}
        if name == "gate_up_proj" and f"{path}.gate_proj" in places and experts.is_concatenated:
            stored_as, rows = {name: "gate_proj", f"{name}.up": "up_proj"}, rows // 2
        for target, source in stored_as.items():
            found = places.get(f"{path}.{source}", {})
            wanted = [None] if None in found else range(count)
            if (lacking := next((e for e in wanted if e not in found), -1)) != -1:
                raise ValueError(
                    f"{path}.{source}: the checkpoint has no matrix for expert {lacking}, "
                    "in any layout that moekit can pack"
                )
            plan[target] = [found[expert] for expert in wanted], (count, rows, columns)
    return plan


def pack_experts(
    model: Any, sources: Sources, quantize: Format | None, key_mapping: Any
) -> dict[str, Lazy]:
    """Takes the experts' matrices out of `sources`. Returns their part of the state dict."""
    places, state = _locate(model, sources, key_mapping), {}
    for path, experts in [pair for pair in model.named_modules() if is_experts(pair[1])]:
        if not uses_interface(experts):
            raise ValueError(f"{path}: moekit cannot pack a {type(experts).__name__}")
        plan = _plan(path, experts, places)
        names = [name for found, _ in plan.values() for name in found]
        if quantize is None and all(isinstance(sources[name], Stored) for name in names):
            continue
        for target, (found, shape) in plan.items():
            transposed = experts.is_transposed and not _OF_ONE_EXPERT.fullmatch(found[0])
            stack = _make_stack([sources.pop(name) for name in found], shape, transposed, quantize)
            owner, _, name = target.rpartition(".")
            delattr(experts.get_submodule(owner), name)
            experts.get_submodule(owner).add_module(name, Packed(stack.like, stack.transposed))
            for part in parts_of(stack.like):
                state[f"{path}.{target}.{part}"] = Lazy(partial(stack.take, part))
        experts._is_hf_initialized = True  # which would look for the parameters
    return state
