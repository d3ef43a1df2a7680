"""A GGUF model's metadata and tensors, from one file or several."""

from __future__ import annotations

import re
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor
from transformers.utils.hub import cached_files

from moekit._checkpoints.files import Stored
from moekit._checkpoints.matrices import Matrix, Source
from moekit._core.formats import FORMATS

_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def find(name: str, file: str | None, hub: dict[str, Any]) -> list[str]:
    """The paths of all parts, given any one."""
    if not file or Path(file).is_absolute():
        path = Path(file or name)
        if not path.is_file():
            raise FileNotFoundError(f"{path}: there is no such file; a hub's is named by gguf_file")
        name, file, hub = str(path.absolute().parent), path.name, {}
    files = [file]
    if match := _PART.fullmatch(str(file)):
        files = [f"{match[1]}-{n + 1:05}-of-{match[2]}.gguf" for n in range(int(match[2]))]
    if not Path(name).is_dir():
        return cached_files(name, files, **hub) or []
    return [str(Path(name, hub.get("subfolder") or "", each)) for each in files]


def _read(path: str, tensor: Any, in_place: bool) -> Tensor:
    """Its bytes. A private mapping shares the file's pages, and cannot change the file."""
    offset, count = tensor.data_offset, tensor.n_bytes
    if in_place:
        data: Any = np.memmap(path, np.uint8, "c", offset, count)
    else:
        data = np.fromfile(path, np.uint8, count, offset=offset)
    return torch.from_numpy(data).view(*tensor.data.shape[:-1], -1)


def _source(path: str, tensor: Any) -> Source:
    kind, shape = tensor.tensor_type.name, tuple(map(int, reversed(tensor.shape)))
    format = "gguf_mxfp4" if kind == "MXFP4" else kind.lower()
    is_runnable = format in FORMATS and not FORMATS[format].has_scales and len(shape) > 1
    read = partial(_read, path, tensor, is_runnable and "_exps." in tensor.name)
    if kind in _FLOATS:
        return Stored(tensor.name, shape, kind, lambda: read().view(_FLOATS[kind]))
    if is_runnable:
        codes = Stored(tensor.name, tuple(tensor.data.shape), "U8", read)
        return Matrix(format, {"codes": codes}, is_upright=True)

    def decode() -> Tensor:
        try:
            return torch.from_numpy(gguf.dequantize(read().numpy(), tensor.tensor_type))
        except NotImplementedError as error:
            raise ValueError(f"{tensor.name}: the gguf package cannot decode {kind}") from error

    return Stored(tensor.name, shape, "F32", decode, f"GGUF's {kind}")


def _open(path: str) -> Any:
    try:
        reader = gguf.GGUFReader(path)
    except (IndexError, KeyError, ValueError) as error:
        raise ValueError(f"{path}: expected a whole GGUF file ({error})") from error
    if reader.byte_order == "S":
        raise ValueError(f"{path}: expected this machine's byte order, got the other")
    return reader


class GgufFile:
    def __init__(self, paths: list[str]) -> None:
        self.path = paths[0]
        self.tensors: dict[str, Source] = {}
        self.metadata: dict[str, Any] = {}
        for path in reversed(paths):  # the first has the model's metadata
            reader = _open(path)
            self.tensors |= {each.name: _source(path, each) for each in reader.tensors}
            for key, field in reader.fields.items():
                is_vocabulary = key.startswith("tokenizer.") and len(field.types) > 1
                self.metadata[key] = len(field.data) if is_vocabulary else field.contents()
        if (count := self.metadata.get("split.count") or 1) != len(paths):
            raise ValueError(
                f"{self.path}: expected {count} parts, named *-00001-of-{count:05}.gguf"
            )
        self.architecture: str = self.metadata.get("general.architecture", "")
        prefix = f"{self.architecture}."
        self.settings = {
            key.removeprefix(prefix): value
            for key, value in self.metadata.items()
            if key.startswith(prefix)
        }

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self.tensors:
            raise ValueError(f"{name}: missing from {self.path!r}")
        source = self.tensors[name]
        if isinstance(source, Matrix):
            return tuple(source.check().shape)[not source.is_stack :]
        return source.shape
