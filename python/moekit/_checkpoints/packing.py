"""Putting packed matrices in place of the parameters of a model's experts, before it is loaded."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from dis import get_instructions
from functools import cache, partial
from inspect import isfunction, unwrap
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping

from moekit._checkpoints.files import Lazy, Stored
from moekit._checkpoints.matrices import Matrix, Source, Sources
from moekit._checkpoints.places import OF_ONE_EXPERT, Finder, Places, locate
from moekit._ops.weights import Format, QuantizedWeights, quantize_weights
from moekit._transformers import linear
from moekit._transformers.layers import is_experts
from moekit._transformers.packed import Packed, parts_of
from moekit._transformers.saving.matrices import halves_of

_FINAL = "int4", "mxfp4", "nvfp4"  # rounding these again would add error and save nothing


@dataclass(frozen=True)
class Rounding:
    """The arguments of `quantize_weights`."""

    format: Format
    group: Any = None
    zero_points: bool = False

    def __call__(self, matrices: Tensor) -> QuantizedWeights:
        return quantize_weights(matrices, self.format, self.group, zero_points=self.zero_points)

    def keeps(self, source: Source) -> bool:
        return isinstance(source, Matrix) and self == Rounding(source.format)


@dataclass
class _Stack:
    """All experts' matrices of one kind, which are read when the first of their parts is wanted."""

    like: QuantizedWeights  # meta tensors
    transposed: bool
    pieces: list[Callable[[], QuantizedWeights]]  # one for each expert, or one in all
    floats: Sequence[Callable[[], Tensor]] = ()  # what they round, if they do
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
        part = self.waiting.pop(name)  # even if contiguous, a last size of 1 may have any stride
        return part.contiguous().flatten().view(torch.uint8).view(*part.shape[:-1], -1)


def _repeated(one: QuantizedWeights, count: int) -> QuantizedWeights:
    parts: dict[str, Any] = {
        n: part.new_empty(count * len(part), *part.shape[1:]) for n, part in parts_of(one).items()
    }
    return replace(one, **parts)


def _copied(weights: QuantizedWeights) -> QuantizedWeights:
    parts: dict[str, Any] = {name: part.clone() for name, part in parts_of(weights).items()}
    return replace(weights, **parts)


def _as_stored(matrices: list[Matrix], transposed: bool) -> _Stack:
    first = matrices[0]
    like = _repeated(first.check(), len(matrices))
    for other in matrices:
        if other.signature != first.signature:
            raise ValueError(
                f"{other.name}: expected the shapes and types of {first.name} and its scales, "
                f"{first.signature}, got {other.signature}"
            )
    return _Stack(like, transposed and not first.is_upright, [each.get for each in matrices])


def _floats(source: Source, transposed: bool, dtype: torch.dtype, meta: bool = False) -> Any:
    """As [E, N, K]."""
    if isinstance(source, Matrix):
        matrices = (source.check() if meta else source.get()).dequantize(dtype)
        return matrices.mT if transposed and not source.is_upright else matrices
    matrices = source.get(meta).reshape(-1, *source.shape[-2:])
    matrices = matrices.to(dtype) if source.encoding else matrices
    return matrices.mT if transposed else matrices


def _quantizing(
    found: list[Source], transposed: bool, rounding: Rounding, dtype: torch.dtype
) -> _Stack:
    def quantize(source: Source, meta: bool = False) -> QuantizedWeights:
        return rounding(_floats(source, transposed, dtype, meta))

    def signature(source: Source) -> Any:
        return source.signature if isinstance(source, Matrix) else (source.shape, source.dtype)

    first = found[0]
    if isinstance(first, Matrix) and first.format in _FINAL:
        raise ValueError(f"quantize: {first.name} is already in {first.format}")
    for other in found:
        if signature(other) != signature(first):
            raise ValueError(f"{other.name}: expected the shape and type of {first.name}")
    try:
        like = _repeated(quantize(first, meta=True), len(found))
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{first.name}: cannot be quantised as {rounding.format} ({error})"
        ) from error
    floats = [partial(_floats, source, transposed, dtype) for source in found]
    return _Stack(like, False, [partial(quantize, source) for source in found], floats)


def _share_global_scales(gates: _Stack, ups: _Stack, rounding: Rounding) -> None:
    """Has each gate rounded together with its up, as other tools read one global scale for both."""

    def quantize(gate: Callable[[], Tensor], up: Callable[[], Tensor]) -> QuantizedWeights:
        return rounding(torch.cat([gate(), up()], 1))

    def piece(side: int, index: int) -> QuantizedWeights:
        if (side, index) not in waiting:
            pair = halves_of(quantize(gates.floats[index], ups.floats[index]))
            waiting[0, index], waiting[1, index] = map(_copied, pair)
        return waiting.pop((side, index))

    waiting: dict[tuple[int, int], QuantizedWeights] = {}
    if gates.floats and len(gates.floats) == len(ups.floats):
        for side, stack in enumerate((gates, ups)):
            stack.pieces = [partial(piece, side, index) for index in range(len(stack.floats))]


def _make_stack(
    found: list[Any],
    shape: tuple[int, ...],
    transposed: bool,
    rounding: Rounding | None,
    dtype: torch.dtype,
) -> _Stack:
    """`shape` is the model's, as [E, N, K]. `transposed` says how floats would be stored."""
    if rounding is not None and not all(map(rounding.keeps, found)):
        stack = _quantizing(found, transposed, rounding, dtype)
    elif other := next((source for source in found if isinstance(source, Stored)), None):
        expected = "a format that the kernels have" if other.encoding else "codes"
        raise ValueError(
            f"{other.name}: expected {expected}"
            f"{'' if other.encoding else ', as in the rest of its layer'}, "
            f"got {other.encoding or 'floats'}; `quantize` can round the experts to one format"
        )
    else:
        stack = _as_stored(found, transposed)
    expected_shape = [shape[0], shape[2], shape[1]] if stack.transposed else list(shape)
    if list(stack.like.shape) != expected_shape:
        raise ValueError(
            f"{found[0].name}: expected weights that make up {expected_shape}, "
            f"got {list(stack.like.shape)}"
        )
    return stack


def _is_transposed(experts: Any) -> bool:
    return getattr(experts, "is_transposed", True)  # Llama 4 has none of these flags


def _plan(path: str, experts: Any, places: Places) -> dict[str, tuple[list[str], Any]]:
    """For each Packed to make, by its path in `experts`: its sources' names and its [E, N, K]."""
    plan = {}
    for name in "gate_up_proj" if getattr(experts, "has_gate", True) else "up_proj", "down_proj":
        count, *sizes = getattr(experts, name).shape
        rows, columns = reversed(sizes) if _is_transposed(experts) else sizes
        stored_as = {name: name}
        is_apart = f"{path}.gate_proj" in places and getattr(experts, "is_concatenated", True)
        if name == "gate_up_proj" and is_apart:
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


def _is_plain(source: Source) -> bool:
    return isinstance(source, Stored) and not source.encoding


def pack_experts(
    model: Any, sources: Sources, rounding: Rounding | None, key_mapping: Any, dtype: torch.dtype
) -> dict[str, Lazy]:
    """Takes the experts' matrices out of `sources`. Returns their part of the state dict."""
    (places, arranged), state = locate(model, sources, key_mapping), {}
    for path, experts in [pair for pair in model.named_modules() if is_experts(pair[1])]:
        plan = _plan(path, experts, places)
        if not rounding and all(_is_plain(sources[n]) for names, _ in plan.values() for n in names):
            for name in filter(None, (places.get(f"{path}.{to}", {}).get(None) for to in plan)):
                if arranged[name] is not sources[name] and name.endswith("_proj"):
                    sources[name] = arranged[name]  # since `Packer` may drop its converter
            continue
        stacks = {}
        for target, (names, shape) in plan.items():
            transposed = _is_transposed(experts) and not OF_ONE_EXPERT.fullmatch(names[0])
            found = [arranged[name] for name in names]
            stacks[target] = _make_stack(found, shape, transposed, rounding, dtype)
            for name in names:
                del sources[name]
        if rounding and rounding.format == "nvfp4" and "gate_up_proj.up" in stacks:
            _share_global_scales(stacks["gate_up_proj"], stacks["gate_up_proj.up"], rounding)
        if len({stack.transposed for stack in stacks.values()}) > 1:
            raise ValueError(f"{path}: expected all of its matrices transposed, or none")
        for target, stack in stacks.items():
            owner, _, name = target.rpartition(".")
            delattr(experts.get_submodule(owner), name)
            experts.get_submodule(owner).add_module(name, Packed(stack.like, stack.transposed))
            for part in parts_of(stack.like):
                state[f"{path}.{target}.{part}"] = Lazy(partial(stack.take, part))
        experts._is_hf_initialized = True  # which would look for the parameters
    return state


def _read_weights(kind: type) -> set[str]:
    """The layers whose weights a class's own code reads, as some attention does with one of its
    projections. Those would be decoded at every pass."""
    classes = [each for each in kind.__mro__ if ".models." in each.__module__]
    methods = (m for each in classes for name, m in vars(each).items() if name != "__init__")
    found = set()
    for method in filter(isfunction, (unwrap(method) for method in methods if callable(method))):
        names = [each.argval for each in get_instructions(method) if each.opname != "EXTENDED_ARG"]
        for layer, name, then in zip(names, names[1:], names[2:], strict=False):
            if name == "weight" and then not in ("device", "dtype", "shape"):
                found.add(str(layer))
    return found


def pack_linears(
    model: Any, sources: Sources, key_mapping: Any, dtype: torch.dtype
) -> dict[str, Lazy]:
    """Likewise for the plain linear layers that are quantised."""
    finder = Finder(model, get_model_conversion_mapping(model, key_mapping))
    state: dict[str, Lazy] = {}
    read_weights: Any = cache(_read_weights)
    tied = {name for pair in model.all_tied_weights_keys.items() for name in pair}
    exact = "|".join([r"\.(gate|router)\.", *model._get_dtype_plan(dtype)])
    for name, source in list(sources.items()):
        if not isinstance(source, Matrix) or source.is_stack:
            continue
        place, converter, _ = finder.find(name)
        if converter or place not in finder.parameters or place in tied or re.search(exact, place):
            continue
        path = place.removesuffix(".weight")
        owner, _, child = path.rpartition(".")
        if path == place or type(model.get_submodule(path)) is not torch.nn.Linear:
            continue
        stack = _as_stored([source], False)
        fits = tuple(stack.like.shape[1:]) == finder.parameters[place].shape
        if fits and child not in read_weights(type(model.get_submodule(owner))):
            linear.pack(model.get_submodule(path), stack.like, dtype)
            model.get_submodule(path)._is_hf_initialized = True
            state |= {f"{place}.{p}": Lazy(partial(stack.take, p)) for p in parts_of(stack.like)}
            del sources[name]
    return state
