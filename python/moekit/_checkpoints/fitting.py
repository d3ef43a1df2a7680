"""Whether a model's experts fit the GPU, and how large a cache they get if not. Also whether
it has room for other layers as floats."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from itertools import chain
from math import prod
from typing import Any, NamedTuple

import torch
from transformers import modeling_utils

from moekit._ops.cache import count_bytes
from moekit._transformers import cached, linear
from moekit._transformers.cached import in_gib
from moekit._transformers.layers import is_experts
from moekit._transformers.settings import Settings

# For keys and values, activations and workspace: this much, and a share of the GPU.
_ROOM, _ROOM_SHARE = 3 << 29, 16

_LOG = logging.getLogger("moekit")
_choose: ContextVar[Callable[..., bool] | None] = ContextVar("choose", default=None)
_stock = modeling_utils._get_device_map  # type: ignore[attr-defined]


@wraps(_stock)
def _get_device_map(model: Any, *args: Any, **kwargs: Any) -> Any:
    """The one moment at which transformers has a model's final shapes, and has read nothing."""
    choose = _choose.get()
    return {"": "cpu"} if choose and choose(model) else _stock(model, *args, **kwargs)


modeling_utils._get_device_map = _get_device_map  # type: ignore[attr-defined]


def free_memory(index: int) -> int:
    """What PyTorch could still allocate."""
    free, total = torch.cuda.mem_get_info(index)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(index))
    return min(free + torch.cuda.memory_reserved(index), allowed) - torch.cuda.memory_allocated(
        index
    )


def _free_gpus(limits: dict[Any, Any] | None) -> dict[torch.device, int]:
    """As in transformers, `max_memory` leaves out the GPUs that it does not name."""
    return {
        torch.device("cuda", i): min(free_memory(i), _limit(limits, i, 1 << 62))
        for i in range(torch.cuda.device_count())
        if limits is None or i in limits
    }


def _limit(limits: dict[Any, Any] | None, key: Any, otherwise: int) -> int:
    return count_bytes("max_memory", limits[key]) if limits and key in limits else otherwise


def _free_host_memory() -> int:
    with open("/proc/meminfo") as lines:
        return next(int(line.split()[1]) << 10 for line in lines if "MemAvailable" in line)


def _why_not(model: Any) -> str | None:
    found = list(filter(is_experts, model.modules()))
    for experts in found:
        form = Settings(experts, False, False).form(experts)
        if form.whole is None:
            return form.why_not or "a norm follows each expert"
    return None if found else "it has none"


class _Sizes(NamedTuple):
    experts: int
    rest: int
    one_expert: int
    """The largest."""
    unread: int
    """Of the experts."""


def _measure(model: Any) -> _Sizes:
    """Its tensors may be meta ones."""
    tied, parts = getattr(model, "all_tied_weights_keys", {}), cached.expert_parameters(model)
    tensors = chain(model.named_parameters(), model.named_buffers())
    experts = sum(part.nbytes for part in parts)
    layers = [cached.expert_parameters(each) for each in filter(is_experts, model.modules())]
    return _Sizes(
        experts,
        sum(t.nbytes for name, t in tensors if name not in tied) - experts,
        max((sum(p.nbytes for p in layer) // len(layer[0]) for layer in layers), default=0),
        sum(part.nbytes for part in parts if part.is_meta),
    )


class Placement:
    """Where a model goes, if its experts are to be cached."""

    def __init__(self, memory: int | str | None, limits: dict[Any, Any] | None = None) -> None:
        self.memory = None if memory is None else count_bytes("expert_memory", memory)
        self.limits, self.note = limits, ""
        self.device: torch.device | None = None

    def _fits_host(self, sizes: _Sizes) -> bool:
        return sizes.unread <= _limit(self.limits, "cpu", _free_host_memory())

    def choose(self, model: Any, gpus: dict[torch.device, int] | None = None) -> bool:
        """Whether a cache of what is free serves the model."""
        gpus, sizes = _free_gpus(self.limits) if gpus is None else gpus, _measure(model)
        if not gpus:
            return False
        device, free = max(gpus.items(), key=lambda pair: pair[1])
        room = min(_ROOM + free // _ROOM_SHARE, (free - sizes.rest) // 2)
        memory = free - sizes.rest - room
        fits = sizes.rest + sizes.experts + max(room, 0) <= sum(gpus.values())
        if fits or memory < 2 * sizes.one_expert or not self._fits_host(sizes) or _why_not(model):
            return False
        self.device, self.memory = device, memory
        self.note = f", which leaves {in_gib(room)} for generating; expert_memory= sets that"
        return True

    def check(self, model: Any) -> bool:
        """Refuses a size that was asked for, before any tensor is read."""
        assert self.device is not None and self.memory is not None
        if reason := _why_not(model):
            raise ValueError(f"expert_memory: this model's experts cannot be cached, as {reason}")
        sizes = _measure(model)
        most = 1 << 63
        if self.device.type == "cuda":
            index = torch.cuda.current_device() if self.device.index is None else self.device.index
            most = free_memory(index) - sizes.rest
        if self.memory < 2 * sizes.one_expert or min(self.memory, sizes.experts) > most:
            limit = f" to {in_gib(max(most, 0))}, as the rest takes {in_gib(sizes.rest)}"
            raise ValueError(
                f"expert_memory: expected from {in_gib(2 * sizes.one_expert)}, for two experts"
                f"{limit * (self.device.type == 'cuda')}, got {in_gib(self.memory)}"
            )
        if not self._fits_host(sizes):
            raise ValueError(
                f"expert_memory: the experts take {in_gib(sizes.experts)} of host memory, of which "
                f"{in_gib(_limit(self.limits, 'cpu', _free_host_memory()))} is free"
            )
        return True

    def place(self, model: Any) -> None:
        """The model is on the CPU, unless there is nothing to do."""
        if self.device is None or self.memory is None:
            return
        if self.device.type == "cuda":
            torch.cuda.empty_cache()  # the pool is not PyTorch's
        cache = cached.keep_in_host_memory(model, self.device, self.memory)
        _LOG.warning("moekit: %s%s", cached.summary(model, cache), self.note)


def _capacity(device: torch.device) -> int:
    """It is 0 except on a GPU."""
    if device.type != "cuda":
        return 0
    total = torch.cuda.mem_get_info(device.index)[1]
    return int(total * torch.cuda.get_per_process_memory_fraction(device.index))


def expand_slower_layers(model: Any, limits: dict[Any, Any] | None = None) -> None:
    """cuBLAS beats a packed linear layer at nearly every size, so those become floats on each GPU
    that the model then fills at most half. What is free counts only as a limit, so that the same
    call gives the same model."""
    if cached.cache_of(model):  # which has taken what was free
        return
    slower = defaultdict(list)
    for weight in model.modules():
        if isinstance(weight, linear.Weight):
            slower[weight.device].append(weight)
    for device, weights in slower.items():
        held = sum(part.nbytes for part in model.parameters() if part.device == device)
        more = sum(prod(weight.shape) * weight.dtype.itemsize for weight in weights)
        most = min(_capacity(device), _limit(limits, device.index, 1 << 62))
        if held + more <= most // 2 and more <= free_memory(device.index) // 2:
            for weight in weights:
                weight.unpacked()


def _one_device(device_map: Any, limits: dict[Any, Any] | None) -> torch.device:
    if isinstance(device_map, dict) and device_map.keys() == {""}:
        device_map = device_map[""]
    if device_map is None or device_map == "auto":
        gpus = _free_gpus(limits)
        return max(gpus, key=gpus.__getitem__, default=torch.device("cpu"))
    try:
        return torch.device(device_map)
    except (RuntimeError, TypeError):
        raise ValueError(
            f'device_map: expected "auto" or one device with expert_memory, got {device_map!r}'
        ) from None


def load(
    read: Callable[[dict[str, Any]], tuple[Any, Any]],
    memory: int | str | None,
    options: dict[str, Any],
) -> tuple[Any, Any]:
    """`read` takes `from_pretrained`'s options, and gives a model and its report."""
    placement, device_map = Placement(memory, options.get("max_memory")), options.get("device_map")
    choose: Callable[[Any], bool] | None = placement.choose if device_map == "auto" else None
    if memory is not None:
        placement.device, choose = _one_device(device_map, placement.limits), placement.check
        options = options | {"device_map": {"": "cpu"}}
    token = _choose.set(choose)
    try:
        model, report = read(options)
    finally:
        _choose.reset(token)
    placement.place(model)
    return model, report
