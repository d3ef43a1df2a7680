"""Rows of tokens, and keys that name a token by all that precedes it. Everything is on the CPU."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

UNKNOWN = -1
"""A token that came as an embedding, or lay in a cache before we looked."""
PADDING, TOKEN, START = 0, 1, 2
HAS_SEQUEL = 1
"""In a key: `generate` returned one more token after this one, and never ran it."""
_IS_REAL = 2
_TELLING_FEATURES = 32


class Origins(NamedTuple):
    """Whose ids these are. Files hold them, so the making of keys must not change."""

    keys: Tensor
    """int64 [rows, columns, 1], and 0 for padding."""
    tokens: Tensor

    @classmethod
    def side_by_side(cls, parts: list[Origins]) -> Origins:
        rows = max(len(part.keys) for part in parts)
        padded = [[pad(each, (0, 0, 0, 0, 0, rows - len(each))) for each in part] for part in parts]
        return cls(*(torch.cat(each, 1) for each in zip(*padded, strict=True)))


class Sequences(NamedTuple):
    tokens: Tensor
    """int64 [rows, columns]"""
    marks: Tensor
    """int8, likewise. A row's first token starts a sequence whatever its mark."""

    @classmethod
    def unknown(cls, rows: int, columns: int) -> Sequences:
        tokens = torch.full((rows, columns), UNKNOWN, device="cpu")
        return cls(tokens, torch.full_like(tokens, TOKEN, dtype=torch.int8))

    @property
    def width(self) -> int:
        return self.tokens.shape[1]

    def from_column(self, first: int) -> Sequences:
        return Sequences(self.tokens[:, first:], self.marks[:, first:])

    def positions_and_keys(self) -> tuple[Tensor, Tensor]:
        """Padding and packing change neither."""
        is_real = self.marks != PADDING
        starts = (columns(self.width) * (self.marks == START)).cummax(1).values

        def sum_so_far(terms: Tensor) -> Tensor:
            sums = (terms * is_real).cumsum(1)
            return sums - pad(sums, (1, 0)).gather(1, starts)

        positions = sum_so_far(is_real) - 1
        keys = sum_so_far((self.tokens + 2) * scramble(positions))
        return positions, (keys & ~HAS_SEQUEL | _IS_REAL) * is_real

    def origins(self, has_sequel: bool, first_column: int = 0) -> Origins:
        keys = self.positions_and_keys()[1]
        keys[:, -1:] |= (keys[:, -1:] != 0) * has_sequel * HAS_SEQUEL
        return Origins(*(part[:, first_column:, None].clone() for part in (keys, self.tokens)))

    def keys_by_column(self) -> Tensor:
        return ((self.tokens + 2) * scramble(columns(self.width))).cumsum(1)


def columns(count: int) -> Tensor:
    return torch.arange(count, device="cpu")


def scramble(numbers: Tensor) -> Tensor:
    """Odd, random-looking multipliers. Sums over two different sequences then agree, modulo 2^64,
    with a chance of at most the vocabulary's size in 2^63."""
    mixed = (numbers + 1) * 0x2545F4914F6CDD1D
    for shift in 31, 27:
        mixed = (mixed ^ (mixed >> shift)) * 0x5851F42D4C957F2D
    return (mixed >> 1) | 1


def look_up(keys: Tensor, wanted: Tensor) -> Tensor:
    """The first place of each wanted key, or -1."""
    if not len(keys):
        return torch.full_like(wanted, -1)
    ordered, places = keys.sort(stable=True)
    nearest = torch.searchsorted(ordered, wanted.contiguous()).clamp(max=len(keys) - 1)
    return places[nearest].masked_fill(ordered[nearest] != wanted, -1)


def tokens_of(embeddings: Tensor, table: Tensor) -> Tensor:
    """The row of `table` that each embedding is, or UNKNOWN."""

    def keys(vectors: Tensor) -> Tensor:
        bits = (
            vectors.detach()[..., :_TELLING_FEATURES].cpu().float().contiguous().view(torch.int32)
        )
        return (bits * scramble(columns(bits.shape[-1]))).sum(-1)

    return look_up(
        keys(table.detach()[:, :_TELLING_FEATURES].to(embeddings.dtype)), keys(embeddings)
    )
