"""Merging adapters into packed experts: into floats, or on request back into their format."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moekit._core.formats import QUANTIZABLE
from moekit._ops.weights import QuantizedWeights, quantize_weights
from moekit._transformers import overrides
from moekit._transformers.adapters.factors import (
    OPTIONS,
    active_factors,
    is_over_packed,
    take_factors,
)
from moekit._transformers.layers import is_llama4
from moekit._transformers.packed import Packed, parts_of
from moekit._transformers.settings import settings_of

_PUT_ASIDE = "_moekit_put_aside"
"""While adapters are merged: the packed matrices, and the names of those that hold one."""


def _replace(experts: Any, matrices: dict[str, Any]) -> None:
    for name, each in matrices.items():
        delattr(experts, name)
        setattr(experts, name, each)
    settings = (
        overrides.override_of(experts).settings if is_llama4(experts) else settings_of(experts)
    )
    if settings is not None:
        settings.finding = None
        settings.form(experts)


def before_merge(wrapper: Any) -> None:
    """Gives packed experts the floats that PEFT adds to."""
    experts, name = wrapper.get_base_layer(), wrapper.parameter_name
    if is_over_packed(wrapper):
        packed = {n: part for n, part in experts.named_children() if isinstance(part, Packed)}
        how = wrapper.like_floats.dtype, getattr(experts, "is_transposed", True)
        floats = {n: part.expand(*how).contiguous() for n, part in packed.items()}
        _replace(
            experts, {n: torch.nn.Parameter(w, requires_grad=False) for n, w in floats.items()}
        )
        vars(experts)[_PUT_ASIDE] = packed, set()
    elif name in OPTIONS and wrapper.get_param().element_size() == 1 and take_factors(experts):
        raise ValueError(
            f"{name}: an adapter cannot be added to transformers' FP8 codes; open the model with "
            "moekit.load to merge it"
        )
    if _PUT_ASIDE in vars(experts) and name in OPTIONS:
        vars(experts)[_PUT_ASIDE][1].add(name)


def after_unmerge(wrapper: Any) -> None:
    """The last adapter to leave brings the packed matrices back, bit for bit."""
    experts = wrapper.get_base_layer()
    packed, merged = vars(experts).get(_PUT_ASIDE, ({}, set()))
    merged.discard(wrapper.parameter_name)
    if packed and not merged:
        _replace(experts, {n: p.to(getattr(experts, n).device) for n, p in packed.items()})
        after_unload(experts)


def after_unload(experts: Any) -> None:
    vars(experts).pop(_PUT_ASIDE, None)


@contextmanager
def adding_to_expanded(model: Any) -> Iterator[None]:
    """Inside `expanding`: adapters over packed experts join each call's floats, as PEFT's B A."""

    def add(wrapper: Any, experts: Any, *_: Any) -> None:
        for name in wrapper.active_adapters:
            if name in wrapper.lora_A:
                vars(experts)[wrapper.parameter_name] += wrapper.get_delta_weight(name)

    with ExitStack() as undo:
        for wrapper in model.modules():
            if "parameter_name" in vars(wrapper) and is_over_packed(wrapper):
                experts = wrapper.get_base_layer()
                undo.enter_context(experts.register_forward_pre_hook(partial(add, wrapper)))
                vars(wrapper)["forward"] = wrapper.base_layer
                undo.callback(vars(wrapper).pop, "forward")
        yield


def _group_of(like: QuantizedWeights) -> Any:
    """As `quantize_weights` takes it."""
    if like.format not in ("fp8", "int4"):
        return None
    (_, lines, length), (_, scale_lines, groups) = like.shape, like.scales.shape
    if scale_lines != lines:
        is_one = scale_lines == groups == 1 and max(lines, length) > 128
        return "tensor" if is_one else None
    return "row" if groups == 1 else 2 ** math.ceil(math.log2(length / groups))


def _joined(parts: list[QuantizedWeights], dim: int, halves: bool | None) -> QuantizedWeights:
    each = [parts_of(part) for part in parts]
    if dim:
        each = [{n: t[:, None] if t.ndim == 1 else t for n, t in part.items()} for part in each]
    joined = {name: torch.cat([part[name] for part in each], dim) for name in each[0]}
    return QuantizedWeights(parts[0].format, **joined, halves=halves)


def _rounded_like(like: QuantizedWeights, matrix: Tensor) -> QuantizedWeights:
    has_two_scales = like.global_scales is not None and like.global_scales.shape[1:] == (2,)
    options = {"group": _group_of(like), "zero_points": like.zero_points is not None}
    parts = matrix.chunk(2 if like.halves or has_two_scales else 1, 1)
    rounded = [quantize_weights(part, like.format, **options) for part in parts]
    return _joined(rounded, 1, like.halves) if len(parts) > 1 else rounded[0]


def _repacked(packed: Packed, a: Tensor, b: Tensor, squares: list[float]) -> Packed:
    """One expert at a time. It adds the squares of the change, and of its error, to `squares`."""
    weights, results = packed.weights(), []
    for index in range(len(a)):
        own = {name: part[index : index + 1] for name, part in parts_of(weights).items()}
        old = QuantizedWeights(weights.format, **own, halves=weights.halves)
        change = (b[index] @ a[index]).to(packed.codes.device)[None]
        wanted = old.dequantize(torch.float32) + (change.mT if packed.transposed else change)
        results.append(new := _rounded_like(old, wanted))
        squares[0] += float(change.square().sum())
        squares[1] += float((new.dequantize(torch.float32) - wanted).square().sum())
    return Packed(_joined(results, 0, weights.halves), packed.transposed)


@torch.no_grad()
def merge_packed(model: Any) -> tuple[Any, float]:
    if not hasattr(model, "merge_and_unload"):
        raise TypeError(f"model: expected a PEFT model with LoRA, got {type(model).__name__}")
    wrappers = {p: m for p, m in model.named_modules() if "parameter_name" in vars(m)}
    if any(_PUT_ASIDE in vars(wrapper.get_base_layer()) for wrapper in wrappers.values()):
        raise ValueError("model: its adapters are merged into floats; call unmerge_adapter first")
    found = {p: m for p, m in wrappers.items() if is_over_packed(m) and active_factors(m)}
    if not found:
        raise ValueError("model: expected an active adapter on packed experts, got none")
    for path, wrapper in found.items():
        for part in getattr(wrapper.get_base_layer(), wrapper.parameter_name).modules():
            if part.format not in QUANTIZABLE:
                raise ValueError(
                    f"{path}: expected a format that moekit can round to, got {part.format}"
                )
    squares, repacked = [0.0, 0.0], []
    for path, wrapper in found.items():
        old = getattr(wrapper.get_base_layer(), wrapper.parameter_name)
        ((a, b, scale),) = active_factors(wrapper).values()
        a, b = a.float() * scale, b.float()
        if not (a.isfinite().all() and b.isfinite().all()):
            raise ValueError(f"{path}: expected finite factors")
        halves = b.chunk(1 if old.up is None else 2, 1)
        new = _repacked(old, a, halves[0], squares)
        new.up = None if old.up is None else _repacked(old.up, a, halves[1], squares)
        repacked.append((wrapper, new))
    for wrapper, new in repacked:
        _replace(wrapper.get_base_layer(), {wrapper.parameter_name: new})
        wrapper.lora_A.clear()  # which leaves PEFT nothing to merge here
    change, error = squares
    return model.merge_and_unload(), max(1 - math.sqrt(error / change), 0.0) if change else 1.0
