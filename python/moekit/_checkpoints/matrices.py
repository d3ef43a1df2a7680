"""A quantised matrix in a checkpoint, and how its tensors become `QuantizedWeights`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import gcd
from typing import Any, TypeAlias

import torch
from torch import Tensor

from moekit._checkpoints.files import Stored
from moekit._checkpoints.schemes import TILE, Block
from moekit._core.formats import FORMATS, whole_if_it_fits
from moekit._ops.weights import Format, QuantizedWeights

Parts: TypeAlias = dict[str, Tensor]
SMALLEST_GROUP = 16


def spread(scales: Tensor, block: Block, shape: Block, group: int = 1) -> Tensor:
    """One of `scales` for each row and `group` of inputs, in matrices of `shape`."""
    bands = torch.arange(shape[0], device=scales.device) // block[0]
    columns = torch.arange(0, shape[1], group, device=scales.device) // block[1]
    bits = scales.view(torch.uint8) if scales.element_size() == 1 else scales
    return bits[..., bands[:, None], columns].view(scales.dtype)


def common_group(block: Block, length: int) -> int:
    """The largest power of two that divides both a row and its blocks."""
    common = gcd(block[1], length)
    return common & -common


@dataclass(frozen=True)
class Matrix:
    """One matrix [N, K], or a stack [E, N, K]."""

    format: Format
    tensors: dict[str, Stored]
    block: Block | None = None
    """As the checkpoint states it. None leaves it to the scales' shape."""
    unpack: Callable[[Parts], Parts] = dict
    """From the tensors as they are stored to the library's layout."""
    is_upright: bool = False
    """Whether it is [E, N, K] even where the model's parameter is transposed."""

    @property
    def name(self) -> str:
        return self.tensors["codes"].name

    @property
    def is_stack(self) -> bool:
        return len(self.tensors["codes"].shape) > 2

    @property
    def signature(self) -> dict[str, Any]:
        shapes = {role: (stored.shape, stored.dtype) for role, stored in self.tensors.items()}
        return shapes | {"format": self.format, "block": self.block}

    def transposed(self) -> Matrix:
        if self.format != "fp8" or self.block not in (None, TILE):
            raise ValueError(f"{self.name}: expected [experts, outputs, inputs], got it transposed")
        tensors = {
            role: stored.changed(lambda tensor: tensor.mT) if len(stored.shape) > 2 else stored
            for role, stored in self.tensors.items()
        }
        return replace(self, tensors=tensors)

    def _per_group(self, values: Tensor, experts: int, shape: Block) -> Tensor:
        """Scales or zero points, in a shape that the library reads as the checkpoint meant it."""
        if values.ndim < 2 + self.is_stack:  # for the matrix, or for each row
            return values.reshape(experts, -1, 1)
        values = values if values.ndim == 3 else values[None]
        if self.block is None or (self.format, self.block) == ("fp8", TILE):
            return values
        (height, width), length = self.block, shape[1]
        is_ragged_fp8 = (self.format, width) == ("fp8", TILE[1])
        group = width if width >= length or is_ragged_fp8 else common_group(self.block, length)
        return values if (height, width) == (1, group) else spread(values, self.block, shape, group)

    def get(self, meta: bool = False) -> QuantizedWeights:
        parts = self.unpack({role: stored.get(meta) for role, stored in self.tensors.items()})
        codes = parts["codes"].view(torch.uint8)
        codes = codes if self.is_stack else codes[None]
        traits = FORMATS[self.format]
        if not traits.has_scales:
            return QuantizedWeights(self.format, codes)
        experts, rows, size = codes.shape
        shape = rows, size // traits.block_bytes * traits.block_weights
        scales = self._per_group(parts["scales"], experts, shape)
        if self.format == "fp8" and scales.element_size() == 2:
            scales = scales.float()
        global_scales = zero_points = None
        if "global" in parts or "inverse_global" in parts:
            given = parts["global"] if "global" in parts else 1 / parts["inverse_global"].float()
            global_scales = given.float().reshape(experts, -1).squeeze(1)
        if "zero_points" in parts:
            zero_points = self._per_group(parts["zero_points"], experts, shape)
        halves = whole_if_it_fits(codes, scales)  # a file's tiles are those of its tensor
        return QuantizedWeights(self.format, codes, scales, global_scales, zero_points, halves)

    def check(self) -> QuantizedWeights:
        """The weights as meta tensors, once the library has accepted their shapes and types."""
        try:
            weights = self.get(meta=True)
            weights.dequantize()
        except (RuntimeError, TypeError, ValueError) as error:
            raise misfit(self.tensors, self.format, error) from error
        return weights

    def expand(self, dtype: torch.dtype) -> Any:
        matrices = self.get().dequantize(dtype)
        return matrices if self.is_stack else matrices[0]


def misfit(tensors: dict[str, Stored], format: str, why: Any) -> ValueError:
    codes = tensors["codes"]
    scales = tensors.get("scales", codes)
    return ValueError(
        f"{scales.name}: {list(scales.shape)} in {scales.dtype} does not fit "
        f"{codes.name} as {format} ({why})"
    )


Source: TypeAlias = Matrix | Stored
Sources: TypeAlias = dict[str, Source]
"""By the names that they have, or would have as floats."""
