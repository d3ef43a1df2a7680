"""What the extension is told about an array library. extension/binding.h has the same orders."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

# Why `native.run` gave a number in place of outputs.
UNUSUAL, NEEDS_AUTOCAST, NEEDS_GRADIENT = 1, 2, 3
# The layouts of outputs.
ROW_MAJOR, TURNED, COLUMN_MAJOR = range(3)


class Gate(NamedTuple):
    """What tells a call on plain PyTorch tensors from one that needs PyTorch's machinery."""

    tensor: type
    parameter: type
    probes: tuple[Callable[[], object], ...]  # each is true while something wants to see the call
    forward_ad: dict[str, Any]
    level: str  # the key, in `forward_ad`, of a number that is negative if there are no tangents
    is_grad_enabled: Callable[[], bool]
    is_autocast_enabled: Callable[[str], bool] | None
    mark_written: Callable[[Any], None]


class Allocators(NamedTuple):
    """Each takes sizes, strides and a dtype, and runs no Python."""

    on_cpu: Callable[..., Any]
    on_current_gpu: Callable[..., Any]
    current_gpu: Callable[[], int]
    dtypes: tuple[Any, ...]  # for each of the table's element types


class Host(NamedTuple):
    parallel_for: int  # the address of torch_parallel_for, or 0 for OpenMP
    stream: int | None
    waits: bool  # the library knows nothing of our stream, so the call waits for it
    allocate: Callable[[Any, tuple[int, ...], str, int], Any]
    # None: PyTorch tensors are unusual here. True: Python has dealt with what they mean.
    gate: Gate | bool | None = None
    quick: Allocators | None = None
