"""Experts that stay in host memory, and a pool on the device that holds the useful ones."""

from __future__ import annotations

import operator
import re
import reprlib
import sys
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from moekit._core import native
from moekit._core.kinds import is_torch
from moekit._ops import lazy
from moekit._ops.dispatch import kind_and_host
from moekit._ops.weights import Matrices, spell_out

_DEVICE_TYPES = {"cpu": 1, "cuda": 2}
_NO_THREADS = -1
_PARTS = "", "_scales", "_global_scales", "_zero_points"


class CacheCounts(NamedTuple):
    """Of forward passes: slots whose expert was on the device, slots whose expert was not, and
    experts that were brought in to stay."""

    hits: int
    misses: int
    uploads: int


def count_bytes(name: str, size: int | str) -> int:
    if isinstance(size, str):
        if found := re.fullmatch(r"\s*(\d+\.?\d*)\s*(?:([KMGT])(I?))?B\s*", size.upper()):
            number, prefix, binary = found.groups()
            power = " KMGT".index(prefix or " ")
            return int(float(number) * (1024 if binary else 1000) ** power)
    elif not isinstance(size, bool) and hasattr(size, "__index__") and 0 <= size < 1 << 63:
        return operator.index(size)
    error = ValueError if isinstance(size, (int, str)) else TypeError
    raise error(f'{name}: expected bytes, or a size such as "12GiB", got {reprlib.repr(size)}')


def _read_device(device: Any) -> tuple[str, int]:
    found = re.fullmatch(r"(cpu|cuda)(?::(\d{1,3}))?", str(device))
    if not found:
        raise ValueError(f'device: expected "cuda", "cuda:N" or "cpu", got {reprlib.repr(device)}')
    kind, index = found.groups()
    if index is None and kind == "cuda" and "torch" in sys.modules:
        index = lazy.torch.cuda.current_device() if lazy.torch.cuda.is_initialized() else 0
    return kind, int(index or 0)


def _spell_out_layer(layer: Sequence[Matrices], for_gpu: bool) -> tuple[tuple[Any, ...], ...]:
    """An alias of a tensor keeps its memory, even if the parameter is then given other data."""
    if not isinstance(layer, (tuple, list)) or len(layer) not in (2, 3):
        raise TypeError("layers: expected (gate_up, down) or (gate, up, down) for each")
    gate_up, *ups, down = layer
    spelled = spell_out({"gate_up": gate_up, "up": ups[0] if ups else None, "down": down})
    if for_gpu:  # else torch.compile's CUDA graphs would work on copies
        for tensor in filter(is_torch, spelled.values()):
            lazy.torch._dynamo.mark_static_address(tensor)
    spelled = {name: a.detach() if is_torch(a) else a for name, a in spelled.items()}
    return tuple(
        (name, spelled.get(f"{name}_format"), *(spelled.get(name + part) for part in _PARTS))
        for name in ("gate_up", "up", "down")
    )


class _Watch:
    """Holds the matrices, and clears the cache when PyTorch has written to a call's."""

    def __init__(self, layers: list[tuple[tuple[Any, ...], ...]]) -> None:
        self.layers, self.number = layers, 0
        self.tensors: dict[int, list[Any]] = {}
        for layer in layers:
            if is_torch(gate_up := layer[0][2]):
                parts = (part for matrix in layer for part in matrix if is_torch(part))
                known = self.tensors.setdefault(gate_up.data_ptr(), [])
                known += [part for part in parts if not part.is_inference()]
        self.versions = self._all_versions()

    def _all_versions(self) -> dict[int, list[int]]:
        return {address: [t._version for t in each] for address, each in self.tensors.items()}

    def clear(self) -> None:
        native.cache_clear(self.number)
        self.versions = self._all_versions()

    def __call__(self, address: int) -> None:
        tensors = self.tensors.get(address)
        if tensors and [t._version for t in tensors] != self.versions[address]:
            self.clear()


class ExpertCache:
    """Lets `expert_ffn` and `layer` run experts that lie in host memory, for tokens on `device`.

    `layers` has each layer's (gate_up, down) or (gate, up, down), in the order of a forward pass
    and in any format. They are pinned where they lie. A pool of `memory` bytes, or a size such as
    "12GiB", holds the most used on the device. `threads` compute some of the misses while the
    others are fetched: by default most of the cores do, and with 0 every miss is fetched. A call
    that waits for them longer than `timeout` seconds gives NaN, and the next raises TimeoutError.

    It is a context manager, and is also closed when it is collected.
    """

    def __init__(
        self,
        layers: Iterable[Sequence[Matrices]],
        memory: int | str,
        device: Any = "cuda",
        threads: int | None = None,
        *,
        timeout: float = 10.0,
    ) -> None:
        self.memory, (kind, index) = count_bytes("memory", memory), _read_device(device)
        self.device = "cpu" if kind == "cpu" else f"cuda:{index}"
        if threads is not None and (not hasattr(threads, "__index__") or threads < 0):
            raise ValueError(f"threads: expected None or at least 0, got {reprlib.repr(threads)}")
        if not isinstance(timeout, (int, float)) or not timeout > 0:
            raise ValueError(f"timeout: expected seconds above 0, got {reprlib.repr(timeout)}")
        spelled = [_spell_out_layer(layer, kind == "cuda") for layer in layers]
        if not spelled:
            raise ValueError("layers: expected at least one, got none")
        host = kind_and_host("gate_up", spelled[0][0][2])[1]
        watch, count = _Watch(spelled), 0 if threads is None else threads or _NO_THREADS
        self._number = watch.number = native.cache_create(
            host, spelled, self.memory, _DEVICE_TYPES[kind], index, count, timeout, watch
        )
        self._watch = weakref.ref(watch)
        self._close = weakref.finalize(self, native.cache_close, self._number)

    def counts(self) -> CacheCounts:
        """Since the cache was made or cleared. It waits for the device."""
        return CacheCounts(*native.cache_counts(self._number))

    def clear(self) -> None:
        """Makes the cache as new, which it needs after its matrices were written to. A call does
        that itself where PyTorch counts the write, but the replay of a CUDA graph cannot."""
        watch = self._watch()
        watch.clear() if watch else native.cache_clear(self._number)

    def close(self) -> None:
        """Ends the threads, frees the pool and unpins the matrices. CUDA graphs that use the cache
        may not be replayed afterwards."""
        self._close()

    def __enter__(self) -> ExpertCache:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("ExpertCache: cannot be copied or pickled; make another from the matrices")


def number_of(cache: ExpertCache | None) -> int | None:
    """What operations take in its place."""
    if cache is None:
        return None
    if not isinstance(cache, ExpertCache):
        raise TypeError(f"cache: expected an ExpertCache or None, got {type(cache).__name__}")
    return cache._number
