"""A checkpoint's tensors, listed from their files' headers and read one at a time."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.utils.hub import cached_file, cached_files

_DTYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I32": torch.int32,
}


@dataclass(frozen=True)
class Stored:
    name: str
    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it
    read: Callable[[], Tensor]

    def get(self, meta: bool) -> Tensor:
        if not meta:
            return self.read()
        if self.dtype not in _DTYPES:
            raise TypeError(f"{self.name} has the type {self.dtype}")
        return torch.empty(self.shape, dtype=_DTYPES[self.dtype], device="meta")


@dataclass(frozen=True)
class Lazy:
    """A value of a state dict, which transformers reads as it does a slice of a file."""

    read: Callable[[], Tensor]

    def __getitem__(self, index: Any) -> Tensor:
        return self.read()[index]


def _find_files(name: str, variant: str | None, hub: dict[str, Any]) -> list[str]:
    def find(start: str, end: str) -> str | None:
        file = ".".join(filter(None, (start, variant, end)))
        return cached_file(name, file, _raise_exceptions_for_missing_entries=False, **hub)

    if single := find("model", "safetensors"):
        return [single]
    if not (index := find("model.safetensors.index", "json")):
        return []
    shards = sorted(set(json.loads(Path(index).read_text())["weight_map"].values()))
    return cached_files(name, shards, **hub) or []


def _stored(file: Any, name: str) -> Stored:
    header = file.get_slice(name)
    return Stored(
        name, tuple(header.get_shape()), header.get_dtype(), lambda: file.get_tensor(name)
    )


def list_tensors(name: str, variant: str | None, hub: dict[str, Any]) -> dict[str, Stored]:
    """Empty if the checkpoint is not in safetensors."""
    tensors: dict[str, Stored] = {}
    for path in _find_files(name, variant, hub):
        try:  # without a mapping, whose pages would count as the process's until the end
            file = safe_open(path, framework="pt", backend="pread")
        except SafetensorError as error:
            raise ValueError(f"{path}: {error}") from error
        tensors |= {key: _stored(file, key) for key in file.keys()}  # noqa: SIM118 (not a dict)
    return tensors
