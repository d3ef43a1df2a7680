"""A model whose experts' matrices stay in host memory, while the rest of it is on a device."""

from __future__ import annotations

import mmap
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moekit._ops.cache import ExpertCache
from moekit._transformers.layers import is_experts
from moekit._transformers.packed import Packed

_ATTRIBUTE = "_moekit_cached"
_MATRICES = "gate_up_proj", "up_proj", "down_proj"
_HUGE_PAGE = 2 << 20


class Cached(NamedTuple):
    cache: ExpertCache
    matrices: tuple[Any, ...]
    """As the cache has them. A compiled graph takes these, as it would copy to change a type."""


def cached_of(experts: Any) -> Cached | None:
    return getattr(experts, _ATTRIBUTE, None)


def cache_of(model: Any) -> ExpertCache | None:
    return next((found.cache for part in model.modules() if (found := cached_of(part))), None)


def _matrices_in(experts: Any) -> dict[str, Tensor | Packed]:
    return {name: m for name in _MATRICES if (m := getattr(experts, name, None)) is not None}


def expert_parameters(model: Any) -> list[Tensor]:
    return [
        part
        for experts in filter(is_experts, model.modules())
        for m in _matrices_in(experts).values()
        for part in (m.parameters() if isinstance(m, Packed) else [m])
    ]


def _as_layer(experts: Any) -> tuple[Any, ...]:
    first, down = _matrices_in(experts).values()
    each = first, getattr(first, "up", None), down
    return tuple(m.weights() if isinstance(m, Packed) else m for m in each if m is not None)


def _apply_to_the_rest(
    reference: weakref.ref[Any], change: Callable[[Tensor], Tensor], recurse: bool = True
) -> Any:
    experts: Any = reference()
    kept = set(map(id, expert_parameters(experts)))
    return torch.nn.Module._apply(experts, lambda t: t if id(t) in kept else change(t), recurse)


def empty_in_huge_pages(like: Tensor) -> Tensor:
    """Host memory that is pinned ten times as fast."""
    memory = mmap.mmap(-1, like.nbytes, mmap.MAP_PRIVATE)
    with suppress(OSError):  # Linux was built without them
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=like.dtype).view(like.shape)


def in_huge_pages(part: Tensor) -> Tensor:
    """A copy, which pinning would make of a file's pages anyway."""
    if part.nbytes < _HUGE_PAGE or not part.is_contiguous():
        return part
    return empty_in_huge_pages(part).copy_(part)


def keep_in_host_memory(model: Any, device: torch.device, memory: int) -> ExpertCache:
    """Moves all else of a model on the CPU to `device`. `Module.to` then passes the matrices over,
    as trainers call it whatever the model."""
    all_experts = list(filter(is_experts, model.modules()))
    for part in expert_parameters(model):
        part.requires_grad_(False).data = in_huge_pages(part.data)
    for experts in all_experts:
        experts._apply = partial(_apply_to_the_rest, weakref.ref(experts))
    model.to(device)
    layers = list(map(_as_layer, all_experts))
    cache = ExpertCache(layers, memory, device)
    for experts, layer in zip(all_experts, layers, strict=True):
        vars(experts)[_ATTRIBUTE] = Cached(cache, layer)
    return cache


def in_gib(size: float) -> str:
    return f"{size / 2**30:.3g} GiB" if size >= 2**30 else f"{size / 2**20:.3g} MiB"


def summary(model: Any, cache: ExpertCache) -> str:
    size = sum(part.nbytes for part in expert_parameters(model))
    return (
        f"{in_gib(size)} of experts stay in host memory, and {in_gib(min(cache.memory, size))} "
        f"of them ({min(cache.memory / size, 1):.0%}) are cached on {cache.device}"
    )


def hits(cache: ExpertCache) -> str:
    found, missed, uploads = cache.counts()
    if not found + missed:
        return "no slots so far"
    return f"{found / (found + missed):.1%} hits of {found + missed} slots, and {uploads} uploads"


@contextmanager
def visiting_the_device(model: Any) -> Iterator[None]:
    """Lets transformers' own code run cached experts, by copying each layer for its call. It goes
    inside `expanding`."""

    def fetch(experts: Any, inputs: tuple[Tensor, ...]) -> None:
        vars(experts).update({n: m.to(inputs[0].device) for n, m in _matrices_in(experts).items()})

    def drop(experts: Any, *_: Any) -> None:
        for name in _MATRICES:
            vars(experts).pop(name, None)

    with ExitStack() as hooks:
        for experts in filter(cached_of, filter(is_experts, model.modules())):
            hooks.enter_context(experts.register_forward_pre_hook(fetch))
            hooks.enter_context(experts.register_forward_hook(drop, always_call=True))
        yield
