"""Trying a model's code on made-up values, to see what it computes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


@contextmanager
def plain_cpu() -> Iterator[None]:
    """Undoes the caller's settings, and leaves its random numbers and saved tensors alone."""
    with (
        torch.device("cpu"),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
        torch.random.fork_rng([]),
    ):
        torch.default_generator.manual_seed(0)
        yield


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float32)


def stand_in(module: Any, fill: Callable[[Tensor], Tensor | None]) -> Any:
    """A copy without hooks or wrappers. The real tensors may be offloaded, sharded or zero."""
    twin = object.__new__(type(module))
    torch.nn.Module.__init__(twin)
    own = vars(module).keys() - vars(twin).keys() - {"forward", "_compiled_call_impl"}
    vars(twin).update({name: vars(module)[name] for name in own}, training=module.training)
    tensors = {name: value for name, value in vars(twin).items() if isinstance(value, Tensor)}
    tensors |= dict(module.named_parameters(recurse=False))
    tensors |= dict(module.named_buffers(recurse=False))
    vars(twin).update({name: fill(tensor) for name, tensor in tensors.items()})
    for name, child in module.named_children():
        twin.add_module(name, stand_in(child, fill))
    return twin
