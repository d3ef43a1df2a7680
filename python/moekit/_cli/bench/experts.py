"""A layer's random matrices, in one of shapes.WEIGHTS."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

import moekit
from moekit._cli.bench import ggml, gpu_peers
from moekit._cli.bench.shapes import Preset


@dataclass
class Experts:
    """Each property has gate_up and down, and is made when it is first needed."""

    preset: Preset
    device: str
    form: Any
    peer: ggml.Library | None
    trains: bool = False

    @cached_property
    def stored(self) -> list[Any]:
        width, hidden = self.preset.expert_width, self.preset.hidden
        return [self._random(2 * width, hidden), self._random(hidden, width)]

    def _random(self, outputs: int, inputs: int) -> Any:
        shape = (inputs, outputs) if self.form == "transposed" else (outputs, inputs)
        # Drawing every expert's numbers takes longer than the timing, so each is the last, shifted.
        count, size = self.preset.experts, outputs * inputs
        pool = torch.empty(size + count - 1, device=self.device, dtype=torch.bfloat16)
        matrices = pool.normal_(std=inputs**-0.5).unfold(0, size, 1).contiguous().view(-1, *shape)
        is_plain = self.form in ("bfloat16", "transposed")
        return matrices if is_plain else moekit.quantize_weights(matrices, self.form)

    @cached_property
    def plain(self) -> list[Tensor]:
        """The same values as bfloat16 [E, N, K]."""
        if self.form == "transposed":
            return [matrices.mT.contiguous() for matrices in self.stored]
        return self.stored if self.form == "bfloat16" else [m.dequantize() for m in self.stored]

    @cached_property
    def in_ggml(self) -> list[ggml.Matrices]:
        if not self.peer or self.form not in ggml.TYPES:
            return []
        return [ggml.Matrices(self.peer, matrices) for matrices in self.stored]

    @cached_property
    def in_gpu_peers(self) -> dict[str, gpu_peers.Peer]:
        if self.device != "cuda":
            return {}
        if self.form == "transposed":
            return gpu_peers.installed("bfloat16", self.plain, self.trains)
        return gpu_peers.installed(self.form, self.stored, self.trains)

    @property
    def bytes_of_one(self) -> int:
        parts = [(m,) if isinstance(m, Tensor) else (m.codes, m.scales) for m in self.stored]
        return sum(part[0].nbytes for each in parts for part in each if part is not None)
