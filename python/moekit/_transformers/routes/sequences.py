"""Rows of tokens, and keys that name a token by all that precedes it. Everything is on the CPU."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

UNKNOWN = -1
"""A token that came as an embedding, or lay in a cache before we looked."""
PADDING, TOKEN, START = 0, 1, 2


class Sequences(NamedTuple):
    tokens: Tensor
    """int64 [rows, columns]"""
    marks: Tensor
    """int8, likewise. A row's first token starts a sequence whatever its mark."""

    @classmethod
    def unknown(cls, rows: int, columns: int) -> Sequences:
        tokens = torch.full((rows, columns), UNKNOWN, device="cpu")
        return cls(tokens, torch.full_like(tokens, TOKEN, dtype=torch.int8))

    @classmethod
    def side_by_side(cls, parts: list[Sequences]) -> Sequences:
        rows = max(len(part.tokens) for part in parts)
        tokens, marks = [], []
        for part in parts:
            below, is_real = (0, 0, 0, rows - len(part.tokens)), part.marks != PADDING
            tokens.append(pad(part.tokens, below, value=UNKNOWN))
            marks.append(
                pad(part.marks.masked_fill(is_real & (is_real.cumsum(1) == 1), START), below)
            )
        return cls(torch.cat(tokens, 1), torch.cat(marks, 1))

    @property
    def width(self) -> int:
        return self.tokens.shape[1]

    def from_column(self, first: int) -> Sequences:
        return Sequences(self.tokens[:, first:], self.marks[:, first:])

    def positions_and_keys(self) -> tuple[Tensor, Tensor]:
        """Padding and packing change neither, and a key is 0 if it rests on an unknown token."""
        is_real = self.marks != PADDING
        starts = (columns(self.width) * (self.marks == START)).cummax(1).values

        def sum_so_far(terms: Tensor) -> Tensor:
            sums = (terms * is_real).cumsum(1)
            return sums - pad(sums, (1, 0)).gather(1, starts)

        positions = sum_so_far(is_real) - 1
        keys = sum_so_far((self.tokens + 2) * scramble(positions))
        return positions, keys * (sum_so_far(self.tokens == UNKNOWN) == 0)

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
