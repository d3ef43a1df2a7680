"""Whether a model's experts fit the GPU, and how large a cache they get if not. Also whether
it has room for other layers as floats."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from itertools import chain
from typing import Any

import torch
from transformers import modeling_utils

from moekit._ops.cache import count_bytes
from moekit._transformers import cached, linear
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


class Placement:
    """Where a model goes, if its experts are to be cached."""

    def __init__(self, memory: int | str | None, limits: dict[Any, Any] | None = None) -> None:
        self.memory = None if memory is None else count_bytes("expert_memory", memory)
        self.limits, self.note = limits, ""
        self.device: torch.device | None = None

    def choose(self, model: Any, gpus: dict[torch.device, int] | None = None) -> bool:
        """Whether a cache of what is free serves the model, whose tensors may be meta ones."""
        gpus = _free_gpus(self.limits) if gpus is None else gpus
        tied = getattr(model, "all_tied_weights_keys", {})
        tensors = chain(model.named_parameters(), model.named_buffers())
        experts = [part.nbytes for part in cached.expert_parameters(model)]
        rest = sum(t.nbytes for name, t in tensors if name not in tied) - sum(experts)
        if not gpus or not experts:
            return False
        device, free = max(gpus.items(), key=lambda pair: pair[1])
        room = min(_ROOM + free // _ROOM_SHARE, (free - rest) // 2)
        one_expert = max(p.nbytes // len(p) for p in cached.expert_parameters(model))
        if (
            rest + sum(experts) + max(room, 0) <= sum(gpus.values())
            or free - rest - room < 8 * one_expert
            or sum(experts) > _limit(self.limits, "cpu", _free_host_memory()) + self._held(model)
            or _why_not(model)
        ):
            return False
        self.device, self.memory = device, free - rest - room
        self.note = f", which leaves {cached.in_gib(room)} for generating; expert_memory= sets that"
        return True

    @staticmethod
    def _held(model: Any) -> int:
        return sum(part.nbytes for part in cached.expert_parameters(model) if not part.is_meta)

    def place(self, model: Any) -> None:
        """The model is on the CPU, unless there is nothing to do."""
        if self.device is None or self.memory is None:
            return
        if reason := _why_not(model):
            raise ValueError(f"expert_memory: this model's experts cannot be cached, as {reason}")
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
    """On each GPU that the model then fills at most half. What is free counts only as a limit, so
    that the same call gives the same model."""
    if cached.cache_of(model):  # which has taken what was free
        return
    slower = defaultdict(list)
    for weight in filter(linear.is_slower_on_a_gpu, model.modules()):
        slower[weight.device].append(weight)
    for device, weights in slower.items():
        held = sum(part.nbytes for part in model.parameters() if part.device == device)
        more = sum(weight.shape.numel() * weight.dtype.itemsize for weight in weights)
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
    if memory is not None:
        placement.device = _one_device(device_map, placement.limits)
        options = options | {"device_map": {"": "cpu"}}
    token = _choose.set(placement.choose if options.get("device_map") == "auto" else None)
    try:
        model, report = read(options)
    finally:
        _choose.reset(token)
    placement.place(model)
    return model, report
