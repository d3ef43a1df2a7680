"""Experts' matrices that stay quantised inside a model."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from moekit._core.formats import whole_if_it_fits
from moekit._ops.weights import QuantizedWeights

PARTS = "codes", "scales", "global_scales", "zero_points"


def parts_of(weights: QuantizedWeights) -> dict[str, Tensor]:
    return {name: part for name in PARTS if (part := getattr(weights, name)) is not None}


class Packed(torch.nn.Module):
    """Stands where the parameter was. Its buffers are bytes, which `model.to(dtype)` leaves alone.

    `up` has the ups, if a checkpoint stores them apart from the gates.
    """

    up: Packed | None

    def __init__(self, weights: QuantizedWeights, transposed: bool) -> None:
        super().__init__()
        self.format, self.halves, self.transposed = weights.format, weights.halves, transposed
        self.dtypes = {name: part.dtype for name, part in parts_of(weights).items()}
        for name, part in parts_of(weights).items():
            self.register_buffer(name, part.view(torch.uint8))
        self.register_module("up", None)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "halves" not in state:  # 0.1.0 stored none
            scales = self.get_buffer("scales").view(self.dtypes["scales"])
            self.halves = whole_if_it_fits(self.codes, scales)

    def weights(self) -> QuantizedWeights:
        parts = {name: getattr(self, name).view(dtype) for name, dtype in self.dtypes.items()}
        return QuantizedWeights(self.format, **parts, halves=self.halves)

    def expand(self, dtype: torch.dtype, transposed: bool) -> Any:
        """The parameter that this stands for."""
        matrices = self.weights().dequantize(dtype)
        if self.up is not None:
            matrices = torch.cat([matrices, self.up.weights().dequantize(dtype)], 1)
        return matrices if transposed == self.transposed else matrices.mT

    def extra_repr(self) -> str:
        return f"{self.format}, {list(self.weights().shape)}"


def is_packed(experts: Any) -> bool:
    return isinstance(getattr(experts, "down_proj", None), Packed)


@contextmanager
def expanding(model: Any) -> Iterator[None]:
    """Lets transformers' own code run packed experts, by expanding each layer for its call."""

    def expand(experts: Any, *_: Any) -> None:
        for name, child in experts.named_children():
            if isinstance(child, Packed):  # an attribute hides a child of the same name
                vars(experts)[name] = child.expand(model.dtype, experts.is_transposed)

    def drop(experts: Any, *_: Any) -> None:
        for name, _child in experts.named_children():
            vars(experts).pop(name, None)

    with ExitStack() as hooks:
        for experts in filter(is_packed, model.modules()):
            hooks.enter_context(experts.register_forward_pre_hook(expand))
            hooks.enter_context(experts.register_forward_hook(drop, always_call=True))
        yield
