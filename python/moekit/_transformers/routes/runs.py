"""Following one batch of sequences through the forward passes that continue it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moekit._transformers.routes.sequences import START, Sequences, columns


@dataclass
class Generation:
    """A call of `generate`."""

    prompts: int | None
    tokens: Tensor | None = None
    """What it holds of the next pass's sequences, after any reordering of beams."""
    mask: Any = None
    has_begun: bool = False


class Inputs(NamedTuple):
    """What a model is called with."""

    rows: int
    length: int
    cached: int = 0
    tokens: Tensor | None = None
    mask: Any = None
    positions: Any = None
    generation: Generation | None = None
    has_media: bool = False
    """Whether images or sound stand behind some of the tokens."""


def _has_shape(value: Any, *shape: int) -> bool:
    return isinstance(value, Tensor) and value.shape == shape


def _read(inputs: Inputs, earlier: Sequences | None) -> Sequences:
    """The whole rows of a pass, with the part that lies in its cache."""
    rows, length, cached = inputs.rows, inputs.length, inputs.cached
    tokens, marks = seen = Sequences.unknown(rows, cached + length)
    if earlier is not None and len(earlier.tokens) == rows and earlier.width >= cached:
        tokens[:, :cached], marks[:, :cached] = (part[:, :cached] for part in earlier)
    if inputs.tokens is not None:
        tokens[:, cached:] = inputs.tokens
    mask, positions = inputs.mask, inputs.positions
    if generation := inputs.generation:
        held: Any = generation.tokens
        tokens[:, max(seen.width - held.shape[1], 0) :] = held[:, : seen.width]
        mask, positions = generation.mask, None
    if _has_shape(positions, 4, rows, length):  # the text's, and three of images
        positions = positions[0]
    if _has_shape(positions, rows, length) or _has_shape(positions, 1, length):
        marks[:, cached:].masked_fill_(positions.cpu() == 0, START)
    if _has_shape(mask, rows, seen.width):
        marks *= mask.cpu() != 0
    return seen


class Run:
    """Sequences that grow from pass to pass."""

    def __init__(self, inputs: Inputs) -> None:
        self.whole = _read(inputs, None)
        self.generation: Generation | None = None
        self.has_media, self.has_sequel = inputs.has_media, False
        self.groups = inputs.rows
        """Rows trade places only within a group: the beams of one prompt."""
        self._note_generation(inputs)
        self.first_column = min(inputs.cached, self._unheld) if self.generation else inputs.cached
        """What lay in a cache before the run, with tokens unknown, is left out."""

    @property
    def sequences(self) -> Sequences:
        return self.whole.from_column(self.first_column)

    def _note_generation(self, inputs: Inputs) -> None:
        generation: Any = inputs.generation
        if generation is not None and generation is not self.generation:
            self.generation, self.groups = generation, generation.prompts or self.groups
            self._unheld: int = max(self.whole.width - generation.tokens.shape[1], 0)

    def _is_continued_by(self, inputs: Inputs) -> bool:
        if inputs.generation is not None and inputs.generation is self.generation:
            return True
        tokens, width = self.whole.tokens, self.whole.width
        if inputs.rows != len(tokens):
            return False
        if inputs.cached:
            return inputs.cached == width
        is_longer = inputs.tokens is not None and inputs.length > width and not inputs.generation
        return is_longer and torch.equal(inputs.tokens[:, :width].cpu(), tokens)  # type: ignore[index]

    def take(self, inputs: Inputs) -> bool:
        """False if the pass is over other sequences."""
        if not self._is_continued_by(inputs):
            return False
        self.whole, self.has_sequel = _read(inputs, self.whole), False
        self.has_media |= inputs.has_media
        self._note_generation(inputs)
        return True

    def finish(self, returned: Tensor) -> None:
        """Keeps the sequences that `generate` kept. It never runs their last tokens."""
        rows, unheld = len(returned), self._unheld
        kin = columns(rows) * self.groups // rows * (len(self.whole.tokens) // self.groups)
        tokens, marks = final = Sequences.unknown(rows, unheld + returned.shape[1] - 1)
        known = min(final.width, self.whole.width)
        marks[:, :known] = self.whole.marks[kin, :known]
        tokens[:, :known] = self.whole.tokens[kin, :known]
        tokens[:, unheld:] = returned[:, :-1]
        self.whole, self.has_sequel = final, True
