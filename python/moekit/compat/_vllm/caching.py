"""A model's experts in host memory, behind one `ExpertCache` on each rank."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import torch
from vllm.logger import init_logger

import moekit
from moekit._transformers.cached import empty_in_huge_pages
from moekit.compat._vllm import MEMORY

logger = init_logger("vllm.moekit")
_caches: WeakSet[moekit.ExpertCache] = WeakSet()


def _then_clear(write: Callable[..., Any], caches: Callable[[], Any]) -> Callable[..., Any]:
    @functools.wraps(write)
    def write_and_clear(*arguments: Any, **options: Any) -> Any:
        try:
            return write(*arguments, **options)
        finally:
            for cache in caches():
                cache.clear()

    return write_and_clear


class HostExperts:
    """The layers of one model. Their cache is made once the last of them is loaded."""

    def __init__(self, config: Any) -> None:
        self.layers: list[Any] = []
        self.cache: moekit.ExpertCache | None = None
        parallel = config.parallel_config
        ranks = max(parallel.world_size_across_dp // parallel.nnodes, 1)
        self.threads = None if ranks == 1 else max(len(os.sched_getaffinity(0)) // ranks - 1, 1)

    def add(self, layer: Any, matrices: set[str]) -> None:
        """Moves the parameters of those names, which are still to be loaded."""
        self.layers.append(layer)
        for parameter in map(layer.get_parameter, matrices):
            parameter.data = empty_in_huge_pages(parameter)
            # Trainers call a model's `load_weights` themselves.
            parameter.weight_loader = _then_clear(parameter.weight_loader, self._made)

    def _made(self) -> list[moekit.ExpertCache]:
        return [] if self.cache is None else [self.cache]

    def finish(self, layer: Any) -> None:
        if self.cache is None and layer is self.layers[-1]:
            matrices = [each.quant_method.matrices(each) for each in self.layers]
            memory, device = os.environ[MEMORY], torch.device(layer.moe_config.device)
            if device.type == "cuda":
                torch.cuda.empty_cache()  # the pool is not PyTorch's
            self.cache = moekit.ExpertCache(matrices, memory, device=device, threads=self.threads)
            _caches.add(self.cache)
            logger.info(
                "moekit keeps %d layers' experts in host memory, and %s of them on %s",
                *(len(matrices), memory, device),
            )


def _host_of(layer: Any) -> HostExperts | None:
    return getattr(getattr(layer, "quant_method", None), "host", None)


def host_for(config: Any) -> HostExperts | None:
    """For the layer that is being built. A draft comes once the model is loaded, and gets none."""
    if not os.environ.get(MEMORY):
        return None
    _hook()
    earlier = config.compilation_config.static_forward_context.values()
    hosts = (_host_of(getattr(each, "routed_experts", None)) for each in earlier)
    host = next(filter(None, hosts), None) or HostExperts(config)
    return host if host.cache is None else None


@functools.cache
def _hook() -> None:
    from vllm.model_executor.model_loader import utils
    from vllm.v1.worker.gpu_worker import Worker

    to_device_and_back = utils.device_loading_context

    def context_for(module: Any, device: torch.device) -> Any:
        """The cache pins the matrices where they lie."""
        return contextlib.nullcontext() if _host_of(module) else to_device_and_back(module, device)

    utils.device_loading_context = context_for
    for name in "reload_weights", "update_weights", "finish_weight_update":
        setattr(Worker, name, _then_clear(getattr(Worker, name), lambda: _caches))
