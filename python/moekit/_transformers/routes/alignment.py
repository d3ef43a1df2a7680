"""Finding the tokens of a forward pass among recorded ones."""

from __future__ import annotations

import torch
from torch import Tensor

from moekit._transformers.routes.runs import Run
from moekit._transformers.routes.sequences import PADDING, UNKNOWN, Sequences, columns, look_up


class Aligner:
    """For routes of one shape that were recorded over the same sequences, if those are known."""

    def __init__(self, shape: torch.Size, recorded: Sequences | None) -> None:
        self.shape, self.recorded = shape, recorded
        self._run: Run | None = None
        self._start = 0
        if recorded is not None:
            self._positions, self._keys = recorded.positions_and_keys()
            self._real_places = (recorded.marks != PADDING).flatten().nonzero()[:, 0]

    def _next_places(self, run: Run) -> Tensor | None:
        """Each run takes the columns after those of the one before, and then they start over."""
        rows, width = self.shape[:2]
        if self._run is not None and run is not self._run:
            self._start = (self._start + self._run.sequences.width) % max(width, 1)
        self._run, wanted = run, run.sequences
        if len(wanted.tokens) != rows or self._start + wanted.width > width:
            return None
        return columns(rows)[:, None] * width + self._start + columns(wanted.width)

    def _by_tokens(self, positions: Tensor, keys: Tensor) -> Tensor:
        """Each sequence takes the places of the first recorded one that starts with it, or -1."""
        is_first = positions == 0
        is_last = is_first.roll(-1)
        ends = look_up(self._keys.flatten()[self._real_places], keys[is_last])
        ends.masked_fill_(keys[is_last] == 0, -1)
        owners = is_first.cumsum(0) - 1
        found = (ends - positions[is_last])[owners] + positions
        places = torch.cat([self._real_places, torch.tensor([-1], device="cpu")])
        return places[found.masked_fill(ends[owners] < 0, -1)]

    def places(self, run: Run, name: str) -> Tensor:
        """For each of the run's tokens, its place in the flattened routes, or -1 for padding."""
        wanted, in_turn = run.sequences, self._next_places(run)
        problem = (
            f"expected a batch of {len(wanted.tokens)} with {wanted.width} positions "
            f"from {self._start} on, got shape {list(self.shape)}"
        )
        if self.recorded is None:
            if in_turn is None:
                raise ValueError(f"routes[{name!r}]: {problem}")
            return in_turn

        is_real = wanted.marks != PADDING
        positions, keys = (each[is_real] for each in wanted.positions_and_keys())
        tokens = wanted.tokens[is_real]
        if in_turn is not None:
            here = in_turn[is_real]
            has_same_positions = torch.equal(self._positions.take(here), positions)
            has_same_tokens = torch.equal(self.recorded.tokens.take(here), tokens)
            if has_same_positions and has_same_tokens:
                return in_turn
        found = self._by_tokens(positions, keys)
        if (found >= 0).all():
            return torch.full_like(wanted.tokens, -1).masked_scatter(is_real, found)
        if in_turn is not None:
            is_in_place = (found < 0) | (self._keys.take(here) == keys)
            is_only_unmasked = has_same_tokens and not (tokens == UNKNOWN).any()
            if is_only_unmasked or (has_same_positions and is_in_place.all()):
                return in_turn
            problem = "the others, or its padding, lie elsewhere than when they were"
        row = int(is_real.nonzero()[(found < 0).nonzero()[0, 0], 0])
        raise ValueError(
            f"routes[{name!r}]: a sequence in row {row} was not recorded, and {problem}"
        )
