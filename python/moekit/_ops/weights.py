"""Experts' matrices in the formats that checkpoints ship in."""

from __future__ import annotations

import reprlib
import sys
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from moekit._core.kinds import is_torch
from moekit._core.table import Arguments
from moekit._core.types import Array, Shape, dtype_name, split_rows
from moekit._ops import lazy
from moekit._ops.dispatch import run

Format: TypeAlias = Literal["fp8", "mxfp4", "nvfp4", "int4"]
FORMATS = ("fp8", "mxfp4", "nvfp4", "int4")
Matrices: TypeAlias = Any
"""An array, QuantizedWeights, or FP8 as the pair (codes, scales)."""

_PARTS = "format", "scales", "global_scales", "zero_points"
_KEYS = {
    name: {part: f"{name}_{part}" for part in _PARTS}
    for name in ("matrices", "gate_up", "up", "down")
}


@dataclass(frozen=True, eq=False)
class QuantizedWeights:
    """Matrices [E, N, K] as codes, which go wherever float ones do. Nothing is copied.

    FP8 `codes` are [E, N, K]. The 4-bit ones are uint8 [E, N, K/2], with the even input in the low
    nibble. `scales` are [E, N, K/group]; FP8's may also be for 128 x 128 tiles, or [E, 1, 1]. NVFP4
    takes float32 `global_scales` [E], or [E, 2] for gates and ups. INT4 takes uint8 `zero_points`
    shaped like the scales, without which they are 8. Calls check the shapes and types.
    """

    format: Format = field(metadata={"static": True})
    codes: Array
    scales: Array
    global_scales: Array | None = None
    zero_points: Array | None = None

    def __post_init__(self) -> None:
        if self.format not in FORMATS:
            names = ", ".join(map(repr, FORMATS))
            raise ValueError(f"format: expected one of {names}, got {reprlib.repr(self.format)}")
        if not is_torch(self.codes) and sys.modules.get("jax"):
            lazy.run_on_jax  # noqa: B018 (loading it lets this class pass through jit)

    @property
    def shape(self) -> Shape:
        """That of the matrices that it stands for."""
        *leading, length = self.codes.shape
        return (*leading, length if self.format == "fp8" else 2 * length)

    def dequantize(self, dtype: Any = None) -> Array:
        """The matrices as `dtype`: by default bfloat16, or float32 in NumPy."""
        arguments = {part: getattr(self, part) for part in ("codes", *_PARTS)}
        return run("dequantize_weights", arguments | {"dtype": dtype_name(dtype)})[0]


lazy.STRUCTS.append(QuantizedWeights)


def spell_out(arguments: Arguments) -> Arguments:
    """Operations take only arrays and scalars. So quantised matrices `m`, however they are written,
    become the codes `m`, `m_format`, `m_scales` and so on. It changes `arguments` itself."""
    for name, keys in _KEYS.items():
        matrices = arguments.get(name)
        if isinstance(matrices, tuple):
            matrices = QuantizedWeights("fp8", *split_rows(name, matrices))
        if isinstance(matrices, QuantizedWeights):
            arguments[name] = matrices.codes
            for part, key in keys.items():
                arguments[key] = getattr(matrices, part)
    return arguments


def quantize_weights(
    matrix: Array,
    format: Format,
    group: int | Literal["row", "tensor"] | None = None,
    *,
    zero_points: bool = False,
) -> QuantizedWeights:
    """Rounds the float matrices `matrix` [E, N, K] to the nearest codes.

    `group` is how many weights of a row share a scale: a power of two from 16 on, or "row". By
    default FP8 has 128 x 128 tiles, and may also have one scale for an expert's whole "tensor".
    MXFP4's groups are 32 and NVFP4's 16. INT4's are 32 by default, and may have `zero_points`.
    """
    arguments = {"matrix": matrix, "format": format, "zero_points": zero_points}
    arguments["whole" if isinstance(group, str) else "group"] = group
    codes, scales, *more = run("quantize_weights", arguments)
    if zero_points:
        return QuantizedWeights(format, codes, scales, zero_points=more[0])
    return QuantizedWeights(format, codes, scales, *more)
