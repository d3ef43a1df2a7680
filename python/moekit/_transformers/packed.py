"""Matrices that stay quantised inside a model."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from moekit._core.formats import whole_if_it_fits
from moekit._core.types import Shape, dtype_name
from moekit._ops.weights import QuantizedWeights

PARTS = "codes", "scales", "global_scales", "zero_points"
MEANING = "meaning"
"""Beside the parts in a state dict: their format and types, as JSON in bytes."""


def parts_of(weights: QuantizedWeights) -> dict[str, Tensor]:
    return {name: part for name in PARTS if (part := getattr(weights, name)) is not None}


def meaning_of(note: Tensor) -> Any:
    return json.loads(bytes(note.tolist()))


def _frozen(part: Tensor) -> torch.nn.Parameter:
    return torch.nn.Parameter(part.detach().view(torch.uint8), requires_grad=False)


def _bytes(part: Tensor) -> Tensor:
    """`Module.type` casts integers too, as some mixed-precision policies do. A byte survives it."""
    return part if part.dtype == torch.uint8 else part.to(torch.uint8)


class Packed(torch.nn.Module):
    """Stands where the parameter was. Its own are frozen bytes, which no cast of floats touches.

    `up` has the ups, if a checkpoint stores them apart from the gates. Their format may differ.
    """

    up: Packed | None
    codes: Tensor

    def __init__(self, weights: QuantizedWeights, transposed: bool) -> None:
        super().__init__()
        self.format, self.halves, self.transposed = weights.format, weights.halves, transposed
        self.dtypes = {name: part.dtype for name, part in parts_of(weights).items()}
        for name, part in parts_of(weights).items():
            self.register_parameter(name, _frozen(part))
        self.register_module("up", None)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """0.1.0 stored buffers, and no `halves`."""
        super().__setstate__(state)
        for name in list(self._buffers):
            setattr(self, name, _frozen(getattr(self, name)))
        if "halves" not in state:
            scales = self.get_parameter("scales").view(self.dtypes["scales"])
            self.halves = whole_if_it_fits(self.codes, scales)

    @property
    def shape(self) -> Shape:
        """That of the matrices that it stands for, without the ups."""
        return QuantizedWeights(self.format, self.codes).shape

    def typed(self, parts: Mapping[str, Any]) -> QuantizedWeights:
        """The weights that bytes like its own stand for."""
        views = {name: _bytes(parts[name]).view(dtype) for name, dtype in self.dtypes.items()}
        return QuantizedWeights(self.format, **views, halves=self.halves)

    def forward(self) -> QuantizedWeights:
        return self.typed({name: getattr(self, name) for name in self.dtypes})

    def weights(self) -> QuantizedWeights:
        """accelerate wraps `forward`, to fetch what it has offloaded."""
        return self.forward()

    def expand(self, dtype: torch.dtype, transposed: bool) -> Any:
        """The parameter that this stands for."""
        matrices = self.weights().dequantize(dtype)
        if self.up is not None:
            matrices = torch.cat([matrices, self.up.weights().dequantize(dtype)], 1)
        return matrices if transposed == self.transposed else matrices.mT

    def stand_in(self, dtype: torch.dtype, transposed: bool) -> Tensor:
        """With the shape and the device of `expand`'s result, and without its memory."""
        count, lines, length = self.shape
        shape = count, lines * (1 if self.up is None else 2), length
        zeros = torch.zeros((), dtype=dtype, device=self.codes.device).expand(shape)
        return zeros if transposed == self.transposed else zeros.mT

    @property
    def meaning(self) -> dict[str, Any]:
        """What its bytes' shapes do not say, spelled alike for weights that decode alike."""
        scales = self.dtypes.get("scales")
        scales = torch.uint8 if scales == torch.float8_e8m0fnu else scales
        traits = {"format": self.format, "parts": list(self.dtypes), "scales": dtype_name(scales)}
        return traits | {"halves": bool(self.halves), "transposed": self.transposed}

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Bytes alone could be taken for another format's, so their meaning goes with them. The
        float parameter's name gets a tensor that cannot fit: transformers would make up one that
        is missing. Loaders take a meta model's entries for parameters, so that has neither."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not self.codes.is_meta:
            destination.update(self.notes(prefix, self.codes.device))

    def notes(self, prefix: str, device: torch.device) -> dict[str, Tensor]:
        text = list(json.dumps(self.meaning).encode())
        notes = {prefix + MEANING: text} | ({prefix[:-1]: [0]} if prefix else {})
        return {key: torch.tensor(v, dtype=torch.uint8, device=device) for key, v in notes.items()}

    def _load_from_state_dict(  # type: ignore[override]
        self,
        state: dict[str, Any],
        prefix: str,
        metadata: Any,
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        if (note := state.pop(prefix + MEANING, None)) is not None:  # 0.1.0 stored none
            if prefix[:-1] in unexpected:
                unexpected.remove(prefix[:-1])
            if (given := meaning_of(note)) != self.meaning:
                errors.append(f"{prefix[:-1]}: expected {self.meaning}, got {given}")
                return
        elif (name := f"{prefix}global_scales") in state and state[name].shape[1:] == (4,):
            state[name] = state[name].flatten()  # it held those of a checkpoint as [E, 1]
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, unexpected, errors)

    def extra_repr(self) -> str:
        return f"{self.format}, {list(self.shape)}"


def packed_in(model: Any) -> dict[str, Packed]:
    """By the names of the parameters that they stand for, so without their ups."""
    found = {name: part for name, part in model.named_modules() if isinstance(part, Packed)}
    return {name: part for name, part in found.items() if name.rpartition(".")[0] not in found}


def is_packed(experts: Any) -> bool:
    return isinstance(getattr(experts, "down_proj", None), Packed)


@contextmanager
def expanding(model: Any) -> Iterator[None]:
    """Lets transformers' own code run packed experts, by expanding each layer for its call."""

    def expand(experts: Any, *_: Any) -> None:
        for name, child in experts.named_children():
            if isinstance(child, Packed):  # an attribute hides a child of the same name
                transposed = getattr(experts, "is_transposed", True)  # Llama 4's do not say
                vars(experts)[name] = child.expand(model.dtype, transposed)

    def drop(experts: Any, *_: Any) -> None:
        for name, _child in experts.named_children():
            vars(experts).pop(name, None)

    with ExitStack() as hooks:
        for experts in filter(is_packed, model.modules()):
            hooks.enter_context(experts.register_forward_pre_hook(expand))
            hooks.enter_context(experts.register_forward_hook(drop, always_call=True))
        yield
