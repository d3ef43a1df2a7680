"""Moving experts' weights to another placement, through the group that holds them.

A rank asks for an expert with some tokens, its lanes. Then every combine brings each lane a row of
that expert's bytes. A byte travels as a number, which the type of any group holds exactly.
"""

from __future__ import annotations

import itertools
import math
from functools import partial

from moekit._core.kinds import NumpyKind, TorchKind, kind_of
from moekit._core.types import Array
from moekit._ep.end import End


class _Move:
    def __init__(self, end: End, array: Array, table: list[list[int]]) -> None:
        kind, options, ranks = kind_of("array", array), end.options, end.engine.ranks
        if not isinstance(kind, (NumpyKind, TorchKind)):
            raise TypeError(f"array: expected NumPy's or PyTorch's, got {type(array).__name__}")
        self.end, self.xp, self.row_type = end, kind.namespace, kind.dtype(end.dtype)
        self.zeros = partial(self.xp.zeros, device=array.device)
        self.integers = partial(self.xp.asarray, dtype=self.xp.int64, device=array.device)
        self.size = math.prod(array.shape[1:]) * array.dtype.itemsize
        flat = kind.contiguous(array).reshape(-1)
        self.held = flat.view(self.xp.uint8).reshape(len(array), self.size)
        self.wanted, self.most_wanted = table[end.engine.rank], max(map(len, table))
        self.result = self.zeros((len(self.wanted), self.size), dtype=self.xp.uint8)
        padding = max(map(len, options.table(ranks))) * (options.align - 1)
        tokens = min(options.max_tokens, (end.rows - padding) // ranks)
        if tokens < 1:
            raise ValueError("max_tokens and max_rows: expected room for a token from each rank")
        self.at_once = min(self.most_wanted, tokens)
        self.lanes = min(tokens // self.at_once, max(1, -(-self.size // options.hidden)))
        self.block = self.zeros((len(array), self.lanes * options.hidden), dtype=self.row_type)

    def ask(self, first: int) -> None:
        options = self.end.options
        asked = self.wanted[first : first + self.at_once]
        slots = [[e] + [-1] * (options.top_k - 1) for e in asked for _ in range(self.lanes)]
        ids = self.integers(slots).reshape(len(slots), options.top_k)
        x = self.zeros((len(ids), options.hidden), dtype=self.row_type)
        self.handle = self.end.dispatch(x, None, ids, None, False, False)[1]
        self.end.on_stream("ep_check")

    def fetch(self, first: int, start: int) -> None:
        step, hidden = self.block.shape[1], self.end.options.hidden
        spans = itertools.pairwise(self.handle.offsets.tolist())
        owners = [local for local, (begin, stop) in enumerate(spans) for _ in range(begin, stop)]
        lanes = self.handle.sources[: len(owners), 1] % self.lanes
        part = self.held[:, start : start + step]
        self.block[:, : part.shape[1]] = part
        rows = self.block.reshape(len(part), self.lanes, hidden)[self.integers(owners), lanes]
        came = self.end.combine(rows, None, self.handle, None, False, False)
        self.end.on_stream("ep_check")
        target = self.result[first : first + self.at_once, start : start + step]
        target[...] = came.reshape(len(target), step)[:, : part.shape[1]]


def fetch_experts(end: End, array: Array, table: list[list[int]]) -> Array:
    move = _Move(end, array, table)
    for first in range(0, move.most_wanted, move.at_once):
        end.run_or_refuse(partial(move.ask, first))
        terms = move.size, table  # compared only once no rank has refused
        if first == 0 and any(theirs != terms for theirs in end.engine.gather(terms)):
            raise ValueError("placement, and an entry's size: expected the same on every rank")
        for start in range(0, move.size, move.block.shape[1]):
            end.run_or_refuse(partial(move.fetch, first, start))
    return move.result.reshape(-1).view(array.dtype).reshape(len(move.wanted), *array.shape[1:])
