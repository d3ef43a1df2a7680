"""The experts in ggml, with the graph and the repacked buffers that llama.cpp gives them."""

from __future__ import annotations

import ctypes
import itertools
import weakref
from collections.abc import Iterator
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moekit import QuantizedWeights
from moekit._cli.bench.timing import Call

_FLOAT32, _INT32, _CPU = 0, 26, 0
TYPES = {"int4": 2, "mxfp4": 39}
"""ggml's Q4_0 and MXFP4, which hold these formats' values exactly."""


class _Setup(ctypes.Structure):
    _fields_ = (("bytes", c_size_t), ("memory", c_void_p), ("without_data", c_bool))


class _Feature(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("value", c_char_p))


def _blocks(weights: QuantizedWeights) -> Tensor:
    """A block is its scale and 16 bytes, of which byte j has the codes j and j + 16."""
    pairs = weights.codes.reshape(-1, 2, 8)
    early, late = pairs[:, 0], pairs[:, 1]
    codes = torch.stack([early & 15 | late << 4, early >> 4 | late & 240], -1).flatten(1)
    scales = weights.scales if weights.format == "mxfp4" else weights.scales.half()
    return torch.cat([scales.reshape(-1, 1).view(torch.uint8), codes], 1)


class Library:
    def __init__(self, path: Path, threads: int) -> None:
        self._library = ctypes.CDLL(str(path))
        # Some builds keep a CPU back end for each instruction set beside the library.
        self("backend_load_all_from_path", bytes(path.parent))
        self.device = self("backend_dev_by_type", _CPU)
        if not self.device:
            raise FileNotFoundError(f"{path}: there is no CPU back end of ggml beside it")
        self.backend = self("backend_dev_init", self.device, None)
        self._extension("set_n_threads", None, c_void_p, c_int)(self.backend, threads)

    def __call__(self, name: str, *arguments: Any, gives: Any = c_void_p) -> Any:
        """Integers go as 64 bits, which serves for pointers, sizes and enums."""
        function = self._library[f"ggml_{name}"]
        function.restype = gives
        return function(*(c_int64(a) if isinstance(a, int) else a for a in arguments))

    def _extension(self, name: str, *signature: Any) -> Any:
        registry = self("backend_dev_backend_reg", self.device)
        address = self("backend_reg_get_proc_address", registry, f"ggml_backend_{name}".encode())
        return ctypes.CFUNCTYPE(*signature)(address)

    def describe(self) -> str:
        """With its instruction sets, as packaged builds may have been made without AVX2."""
        features = self._extension("get_features", POINTER(_Feature), c_void_p)(None)
        listed = itertools.takewhile(lambda feature: feature.name, features)
        names = " ".join(feature.name.decode() for feature in listed)
        return f"ggml {self('version', gives=c_char_p).decode()} with {names}"

    def buffer_types(self) -> Iterator[int]:
        """Those that repack weights come first."""
        extra = self._extension("dev_get_extra_bufts", POINTER(c_void_p), c_void_p)(self.device)
        yield from itertools.takewhile(bool, extra)
        yield self("backend_dev_buffer_type", self.device)

    def context(self, owner: object) -> Any:
        context = self("init", _Setup(1 << 20, None, True))
        weakref.finalize(owner, self, "free", context)
        return context

    def allocate(self, owner: object, context: int, buffer_type: int) -> None:
        buffer = self("backend_alloc_ctx_tensors_from_buft", context, buffer_type)
        if not buffer:
            raise RuntimeError("ggml: out of memory")
        weakref.finalize(owner, self, "backend_buffer_free", buffer)

    def fill(self, tensor: int, data: Tensor) -> None:
        data = data.contiguous()
        self("backend_tensor_set", tensor, data.data_ptr(), 0, data.nbytes)


class Matrices:
    """In the first kind of buffer from which ggml can multiply them."""

    def __init__(self, ggml: Library, weights: QuantizedWeights) -> None:
        self.ggml, self.shape = ggml, weights.shape
        for buffer_type in ggml.buffer_types():
            context, trial = ggml.context(self), ggml.context(self)
            self.tensor = ggml("new_tensor_3d", context, TYPES[weights.format], *self.shape[::-1])
            ggml.allocate(self, context, buffer_type)
            x = ggml("new_tensor_3d", trial, _FLOAT32, self.shape[2], 1, 512)
            ids = ggml("new_tensor_2d", trial, _INT32, 1, 512)
            product = ggml("mul_mat_id", trial, self.tensor, x, ids)
            if ggml("backend_dev_supports_op", ggml.device, product, gives=c_bool):
                break
        ggml.fill(self.tensor, _blocks(weights))


def expert_ffn(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Matrices, down: Matrices) -> Call:
    ggml, (tokens, hidden), top_k = down.ggml, x.shape, ids.shape[1]

    def call(_kept: object = (gate_up, down)) -> Tensor:
        y = torch.empty(tokens, hidden)
        if status := ggml("backend_graph_compute", ggml.backend, graph, gives=c_int):
            raise RuntimeError(f"ggml: its graph failed with status {status}")
        ggml("backend_tensor_get", total, y.data_ptr(), 0, y.nbytes)
        return y

    context = ggml.context(call)
    given_x = ggml("new_tensor_3d", context, _FLOAT32, hidden, 1, tokens)
    given_ids = ggml("new_tensor_2d", context, _INT32, top_k, tokens)
    given_weights = ggml("new_tensor_3d", context, _FLOAT32, 1, top_k, tokens)
    rows = ggml("swiglu", context, ggml("mul_mat_id", context, gate_up.tensor, given_x, given_ids))
    rows = ggml("mul_mat_id", context, down.tensor, rows, given_ids)
    rows = ggml("mul_inplace", context, rows, given_weights)
    total, *others = (
        ggml("view_2d", context, rows, hidden, tokens, 4 * hidden * top_k, 4 * hidden * slot)
        for slot in range(top_k)
    )
    for slot_rows in others:
        total = ggml("add", context, total, slot_rows)
    graph = ggml("new_graph", context)
    ggml("build_forward_expand", graph, total)
    ggml.allocate(call, context, ggml("backend_dev_buffer_type", ggml.device))
    ggml.fill(given_x, x.float())
    ggml.fill(given_ids, ids.int())
    ggml.fill(given_weights, weights.float())
    return call
