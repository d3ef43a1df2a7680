"""The weight formats that the library has, and what 0.1.0 meant by the ones that it stored."""

from __future__ import annotations

from typing import NamedTuple

from moekit._core import native
from moekit._core.types import Array, dtype_name

_TILE = 128


class Traits(NamedTuple):
    block_weights: int
    block_bytes: int
    has_scales: bool
    can_quantize: bool


FORMATS = {name: Traits(*traits) for name, *traits in native.formats()}
QUANTIZABLE = tuple(name for name, traits in FORMATS.items() if traits.can_quantize)

HALVES = {True: 1, False: -1, None: 0}
"""As operations take it. So None is left for programs that were exported without it."""


def whole_if_it_fits(codes: Array, scales: Array) -> bool | None:
    """`halves`, where tiles are known to be over the whole matrix unless their shape denies it."""
    if getattr(codes, "ndim", 0) != 3 or getattr(scales, "ndim", 0) != 3:
        return None
    (_, rows, length), (_, down, across) = codes.shape, scales.shape
    per_scale = _TILE * (4 if dtype_name(scales.dtype) == "int32" else 1)
    are_tiles = down == (rows + _TILE - 1) // _TILE and across * per_scale >= length
    return False if are_tiles and rows > _TILE else None
