"""Finding the tokens of a forward pass among those of the routes. Where in doubt, it refuses."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from moekit._transformers.routes.runs import Run
from moekit._transformers.routes.sequences import (
    HAS_SEQUEL,
    PADDING,
    UNKNOWN,
    Origins,
    columns,
    look_up,
)

_STATE_IT = "`replay` takes the tokens that ids belong to as `input_ids`"


class MisplacedError(Exception):
    """Why the routes do not serve a pass."""


def _grid(shape: torch.Size, first: int, width: int) -> Tensor:
    """The places of `width` columns, with -1 beyond the last."""
    wanted = first + columns(width)
    return (columns(shape[0])[:, None] * shape[1] + wanted).where(wanted < shape[1], -1)


class ByPosition:
    """For ids without tokens, which are those of one batch, row by row and from its start."""

    def __init__(self, shape: torch.Size) -> None:
        self.shape = shape
        self._run: Run | None = None
        self._seen = torch.empty(shape[0], 0, dtype=torch.int64, device="cpu")

    def _check_is_the_same_batch(self, tokens: Tensor) -> None:
        shared = min(tokens.shape[1], self._seen.shape[1])
        is_partial = 0 < shared < self.shape[1] and bool((tokens == UNKNOWN).all())
        if is_partial or not torch.equal(tokens[:, :shared], self._seen[:, :shared]):
            raise MisplacedError(f"ids without tokens serve one batch, not a second; {_STATE_IT}")

    def places(self, run: Run) -> Tensor:
        """For each of the run's tokens, its place in the flattened routes, or -1 for none."""
        tokens = run.sequences.tokens
        rows, width = tokens.shape
        if rows != self.shape[0] or width > self.shape[1]:
            raise MisplacedError(
                f"expected a batch of {rows} with {width} positions, "
                f"got shape {list(self.shape)}; {_STATE_IT}"
            )
        if run is not self._run:
            if run.first_column and self.shape[1] >= run.whole.width:
                raise MisplacedError(f"the ids may or may not cover the cache; {_STATE_IT}")
            self._check_is_the_same_batch(tokens)
        self._run, self._seen = run, torch.cat([tokens, self._seen[:, width:]], 1)
        return _grid(self.shape, 0, width)


class ByTokens:
    """A token is known by its key, which rests on all that precedes it in its sequence."""

    def __init__(self, origins: Origins) -> None:
        keys, self.tokens = (part[..., 0] for part in origins)
        self.keys, self.has_sequel = keys & ~HAS_SEQUEL, (keys & HAS_SEQUEL).bool()
        self._real_places = self.keys.flatten().nonzero()[:, 0]
        self._real_keys = self.keys.flatten()[self._real_places]

    def _without_last_tokens(self, positions: Tensor, keys: Tensor) -> Tensor:
        """False for the token that ends what `generate` returned, which it never ran."""
        lasts = ((positions == 0).roll(-1) & (positions > 0)).nonzero()[:, 0]
        is_new = ~torch.isin(keys[lasts], self._real_keys)
        is_sequel = torch.isin(keys[lasts - 1], self.keys[self.has_sequel])
        return torch.ones_like(keys, dtype=torch.bool).index_fill(0, lasts[is_new & is_sequel], 0)

    def _anywhere(self, positions: Tensor, keys: Tensor) -> Tensor:
        """Each sequence takes the places of the first recorded one that starts with it, or -1."""
        if not len(self._real_keys):
            return torch.full_like(keys, -1)
        is_first = positions != positions.roll(1) + 1
        is_last = is_first.roll(-1)
        starts = look_up(self._real_keys, keys[is_last]) - positions[is_last]
        found = (starts[is_first.cumsum(0) - 1] + positions).clamp(min=0)
        is_apart = self._real_keys[found] != keys  # as when slices were joined in another order
        found[is_apart] = look_up(self._real_keys, keys[is_apart])
        return self._real_places[found].where(found >= 0, -1)

    def _by_columns(self, run: Run) -> Tensor | None:
        """For the same tokens in the same places, under another mask or after another cache."""
        tokens, (rows, recorded) = run.sequences.tokens, self.tokens.shape
        if len(tokens) != rows or (tokens == UNKNOWN).any():
            return None
        reach = recorded + bool(recorded and self.has_sequel[:, -1].all() and tokens.shape[1] > 1)
        fits = [
            _grid(self.tokens.shape, first, tokens.shape[1])
            for first in {0, run.first_column}
            if first + tokens.shape[1] <= reach
            and torch.equal(
                self.tokens[:, first : first + tokens.shape[1]], tokens[:, : recorded - first]
            )
        ]
        return fits[0] if len(fits) == 1 else None

    def places(self, run: Run) -> Tensor:
        """For each of the run's tokens, its place in the flattened routes, or -1 for none."""
        positions, keys = (each[:, run.first_column :] for each in run.whole.positions_and_keys())
        is_real = run.sequences.marks != PADDING
        has_run = self._without_last_tokens(positions[is_real], keys[is_real])
        is_needed = is_real.masked_scatter(is_real, has_run)
        is_opaque = bool((run.whole.tokens[run.whole.marks != PADDING] == UNKNOWN).any())

        beside = pad(self.keys, (0, keys.shape[1] - self.keys.shape[1]))
        if len(beside) == len(keys) and torch.equal(beside[is_needed], keys[is_needed]):
            later = self.keys[:, keys.shape[1] :]
            if is_opaque and ((later == keys[:, -1:]) & (later != 0)).any():
                raise MisplacedError("several passes were recorded without tokens, and any may fit")
            return _grid(self.keys.shape, 0, keys.shape[1]).where(is_needed | ~is_real, -1)

        found = self._anywhere(positions[is_needed], keys[is_needed])
        if not is_opaque and (found >= 0).all():
            lasts = keys[is_needed][(positions[is_needed] == 0).roll(-1)].unique()
            if run.has_media and torch.isin(self._real_keys, lasts).sum() > len(lasts):
                raise MisplacedError("the same tokens were recorded twice, maybe with other images")
            return torch.full_like(keys, -1).masked_scatter(is_needed, found)
        if (places := self._by_columns(run)) is not None:
            return places
        if is_opaque:
            raise MisplacedError("this pass does not show its tokens, and is not the recorded one")
        row = int(is_needed.nonzero()[(found < 0).nonzero()[0, 0], 0])
        raise MisplacedError(f"a sequence in row {row} was not recorded; {_STATE_IT}")
