"""Experts' matrices in the formats that checkpoints ship in."""

from __future__ import annotations

import reprlib
import sys
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from moekit._core.formats import FORMATS, HALVES, whole_if_it_fits
from moekit._core.kinds import is_torch
from moekit._core.table import Arguments
from moekit._core.types import Array, Shape, dtype_name, split_rows
from moekit._ops import lazy
from moekit._ops.dispatch import run

Format: TypeAlias = str
"""The name of a weight format, such as "fp8", "int4" or "q4_k"."""
Matrices: TypeAlias = Any
"""An array, QuantizedWeights, or FP8 as the pair (codes, scales)."""

_PARTS = "format", "scales", "global_scales", "zero_points", "halves"
_KEYS = [
    (name, [f"{name}_{part}" for part in _PARTS]) for name in ("matrices", "gate_up", "up", "down")
]


@dataclass(frozen=True, eq=False)
class QuantizedWeights:
    """Matrices [E, N, K] as codes, which go wherever float ones do. Nothing is copied.

    FP8 `codes` are [E, N, K]. The 4-bit ones are uint8 [E, N, K/2], with the even input in the low
    nibble. `scales` are [E, N, K/group]; FP8's may also be for 128 x 128 tiles, or [E, 1, 1]. NVFP4
    takes float32 `global_scales` [E], or [E, 2] for gates and ups. INT4 takes uint8 `zero_points`
    shaped like the scales, without which they are 8. GGUF's types, such as "q4_k", are the file's
    blocks as uint8 [E, N, bytes], without `scales`.

    `halves` says whether these are gates and ups that were quantised apart and then joined. It
    must be stated where FP8's tiles fit either way. Calls check the shapes and types.
    """

    format: Format = field(metadata={"static": True})
    codes: Array
    scales: Array = None
    global_scales: Array | None = None
    zero_points: Array | None = None
    halves: bool | None = field(default=None, metadata={"static": True})

    def __post_init__(self) -> None:
        if not isinstance(self.format, str) or self.format not in FORMATS:
            names = ", ".join(map(repr, FORMATS))
            raise ValueError(f"format: expected one of {names}, got {reprlib.repr(self.format)}")
        if not (self.halves is None or isinstance(self.halves, bool)):
            raise TypeError(
                f"halves: expected True, False or None, got {reprlib.repr(self.halves)}"
            )
        if not is_torch(self.codes) and sys.modules.get("jax"):
            lazy.run_on_jax  # noqa: B018 (loading it lets this class pass through jit)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """0.1.0 stored no `halves`."""
        vars(self).update({"halves": whole_if_it_fits(state["codes"], state["scales"])} | state)

    @property
    def shape(self) -> Shape:
        """That of the matrices that it stands for."""
        traits, (*leading, length) = FORMATS[self.format], self.codes.shape
        return (*leading, length // traits.block_bytes * traits.block_weights)

    def dequantize(self, dtype: Any = None) -> Array:
        """The matrices as `dtype`: by default bfloat16, or float32 in NumPy."""
        arguments = {part: getattr(self, part) for part in ("codes", *_PARTS)}
        arguments |= {"halves": HALVES[self.halves], "dtype": dtype_name(dtype)}
        return run("dequantize_weights", arguments)[0]


lazy.STRUCTS.append(QuantizedWeights)

Lora: TypeAlias = tuple[Array, Array, float]
"""A low-rank adapter: a [E, r, K], b [E, N, r] and a scale."""
_ADAPTER_KEYS = [(f"{m}_lora", f"{m}_a", f"{m}_b", f"{m}_lora_scale") for m in ("gate_up", "down")]


def spell_out(arguments: Arguments) -> Arguments:
    """Operations take only arrays and scalars. So quantised matrices `m`, however they are written,
    become the codes `m`, `m_format`, `m_scales` and so on, and an adapter its three
    parts. It changes `arguments` itself."""
    for name, keys in _KEYS:
        m = arguments.get(name)
        if m is None:
            continue
        if isinstance(m, tuple):
            m = QuantizedWeights("fp8", *split_rows(name, m))
        if isinstance(m, QuantizedWeights):
            if m.scales is None and FORMATS[m.format].has_scales:
                raise TypeError(f"{name}'s scales: expected an array with {m.format}, got None")
            format, scales, global_scales, zero_points, halves = keys
            arguments[name], arguments[format], arguments[scales] = m.codes, m.format, m.scales
            arguments[global_scales], arguments[zero_points] = m.global_scales, m.zero_points
            arguments[halves] = HALVES[m.halves]
    for name, a, b, scale in _ADAPTER_KEYS:
        if (lora := arguments.pop(name, None)) is not None:
            if (
                not isinstance(lora, (tuple, list))
                or len(lora) != 3
                or any(p is None for p in lora)
            ):
                raise TypeError(f"{name}: expected (a, b, scale)")
            if getattr(lora[2], "requires_grad", False):
                raise TypeError(f"{name}'s scale: expected a number, as it gets no gradient")
            arguments[a], arguments[b], arguments[scale] = lora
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
    Of GGUF's types it makes "q4_k", "q6_k" and "q8_0", whose rows must be whole blocks.
    """
    arguments = {"matrix": matrix, "format": format, "zero_points": zero_points}
    arguments["whole" if isinstance(group, str) else "group"] = group
    names = "codes", "scales", "zero_points" if zero_points else "global_scales"
    parts = dict(zip(names, run("quantize_weights", arguments), strict=False))
    return QuantizedWeights(format, **parts, halves=False)
