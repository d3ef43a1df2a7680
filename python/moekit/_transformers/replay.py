"""Recording a patched model's ids, and forcing them in a later pass."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from moekit._transformers.model import routers


def _patched_routers(model: Any) -> list[tuple[str, Any, Any]]:
    found = list(routers(model))
    if not found:
        raise ValueError("model: has no router that moekit.patch has replaced")
    return found


def _batch_shape(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[int, int]:
    """Routers see flat tokens; the block around them still knows (batch, positions)."""
    shape = (*args, *kwargs.values())[0].shape
    return shape[:-2].numel(), shape[-2]


def _is_recomputing() -> bool:
    """Activation checkpointing repeats forward passes during the backward pass."""
    return bool(ModuleTracker().is_bw)


class _Recorder:
    def __init__(self, name: str) -> None:
        self.name = name
        self.shape = (0, 0)
        self.passes: list[Tensor] = []

    def before_block(self, block: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.shape = _batch_shape(args, kwargs)
        if self.passes and len(self.passes[0]) != self.shape[0]:
            raise ValueError(
                f"{self.name}: expected a batch of {len(self.passes[0])}, "
                f"as in the first recorded pass, got {self.shape[0]}"
            )

    def after_router(self, router: Any, args: Any, results: tuple[Tensor, ...]) -> None:
        if not _is_recomputing():
            ids = results[router._moekit_routing.family.order.index(2)]
            self.passes.append(ids.view(*self.shape, ids.shape[-1]))


@contextmanager
def record(model: Any) -> Iterator[dict[str, Tensor]]:
    routes: dict[str, Tensor] = {}
    recorders = []
    with ExitStack() as hooks:
        for name, block, router in _patched_routers(model):
            recorders.append(recorder := _Recorder(name))
            hooks.enter_context(
                block.register_forward_pre_hook(recorder.before_block, with_kwargs=True)
            )
            # First, so that it sees the ids before an expert-parallel hook renumbers them.
            hooks.enter_context(router.register_forward_hook(recorder.after_router, prepend=True))
        yield routes
    routes.update({each.name: torch.cat(each.passes, 1) for each in recorders if each.passes})


class _Player:
    def __init__(self, name: str, router: Any, ids: Tensor) -> None:
        if ids.dim() != 3 or ids.shape[2] != router.top_k:
            raise ValueError(
                f"routes[{name!r}]: expected shape [batch, positions, {router.top_k}], "
                f"got {list(ids.shape)}"
            )
        self.name, self.routing, self.ids = name, router._moekit_routing, ids
        self.position = 0

    def before_block(self, block: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        batch, length = _batch_shape(args, kwargs)
        if _is_recomputing():
            return
        ids = self.ids[:, self.position : self.position + length]
        if ids.shape[:2] != (batch, length):
            raise ValueError(
                f"routes[{self.name!r}]: expected a batch of {batch} with {length} positions "
                f"from {self.position} on, got shape {list(self.ids.shape)}"
            )
        self.routing.forced_ids = ids.flatten(0, 1)
        self.position = (self.position + length) % max(self.ids.shape[1], 1)


@contextmanager
def replay(model: Any, routes: Mapping[str, Any]) -> Iterator[None]:
    found = _patched_routers(model)
    if unmatched := sorted({name for name, _, _ in found} ^ set(routes)):
        raise ValueError(
            f"routes: expected the names of the model's routers; {unmatched[0]!r} is not in both"
        )
    with ExitStack() as hooks:
        for name, block, router in found:
            player = _Player(name, router, torch.as_tensor(routes[name]))
            hooks.enter_context(
                block.register_forward_pre_hook(player.before_block, with_kwargs=True)
            )
            hooks.callback(setattr, player.routing, "forced_ids", None)
        yield
