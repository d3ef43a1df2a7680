"""A checkpoint's tensors, listed from their files' headers and read one at a time."""

from __future__ import annotations

import codecs
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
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
_OPEN_FILES = 4


@dataclass(frozen=True)
class Stored:
    name: str
    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it
    read: Callable[[], Tensor]
    encoding: str = ""
    """What `read` decodes, if the file holds codes that moekit's kernels cannot run."""

    def changed(self, change: Callable[[Tensor], Tensor]) -> Stored:
        shape = tuple(change(self.get(meta=True)).shape)
        return replace(self, shape=shape, read=lambda: change(self.read()).contiguous())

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


def _find(name: str, parts: tuple[str | None, ...], hub: dict[str, Any]) -> str | None:
    file = ".".join(filter(None, parts))
    return cached_file(name, file, _raise_exceptions_for_missing_entries=False, **hub)


def _index(name: str, variant: str | None, hub: dict[str, Any]) -> str | None:
    return _find(name, ("model.safetensors.index", variant, "json"), hub)


def has_byte_order_mark(name: str, variant: str | None, hub: dict[str, Any]) -> bool:
    """Some editors put one in an index, which transformers then cannot read."""
    index = _index(name, variant, hub)
    return index is not None and Path(index).read_bytes().startswith(codecs.BOM_UTF8)


def _find_files(name: str, variant: str | None, hub: dict[str, Any]) -> list[str]:
    if single := _find(name, ("model", variant, "safetensors"), hub):
        return [single]
    if not (index := _index(name, variant, hub)):
        return []
    try:
        shards = sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values()))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{index}: expected JSON with a weight_map ({error!r})") from error
    return cached_files(name, shards, **hub) or []


def _open(path: str) -> Any:
    try:  # without a mapping, whose pages would count as the process's until the end
        return safe_open(path, framework="pt", backend="pread")
    except SafetensorError as error:
        raise ValueError(f"{path}: {error}") from error


def list_tensors(name: str, variant: str | None, hub: dict[str, Any]) -> dict[str, Stored]:
    """Empty if the checkpoint is not in safetensors."""
    opened = lru_cache(_OPEN_FILES)(_open)  # there may be more shards than file descriptors

    def stored(path: str, key: str) -> Stored:
        header = opened(path).get_slice(key)
        shape = tuple(header.get_shape())
        return Stored(key, shape, header.get_dtype(), lambda: opened(path).get_tensor(key))

    return {
        key: stored(path, key)
        for path in _find_files(name, variant, hub)
        for key in opened(path).keys()  # noqa: SIM118 (not a dict)
    }
