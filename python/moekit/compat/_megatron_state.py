"""Keeps the flat state of Megatron's distributed optimiser with the kind of experts that saved it.

Such state names no parameters, and stacks lie in its buffers in another order than experts that
are apart. So ours is marked, within the sizes that Megatron itself checks as it loads.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

IS_STACK = "stacks_experts"
"""An attribute of the parameters that hold several experts."""

_MARK = "saved with moekit's experts, and for them alone"
_ADVICE = (
    "Flat optimiser state (dp_reshardable, dp_zero) does not carry over between moekit's experts "
    "and others: save it as fully_reshardable, or load the model alone"
)


def _stacks(optimizer: Any) -> list[Tensor]:
    parameters = (each for buffer in optimizer.buffers for each in buffer.param_index_map)
    return [each for each in parameters if getattr(each, IS_STACK, False)]


def _sizes(state: dict[Any, Any] | None) -> Iterator[tuple[dict[Any, Any], str]]:
    """Where the state has those sizes. In dp_zero, only the first rank has any."""
    if state and "per_bucket_numel_unpadded" in state:
        yield state, "per_bucket_numel_unpadded"
    elif state:
        for buffer in (value for key, value in state.items() if isinstance(key, int)):
            yield from ((each, "numel_unpadded") for each in buffer.values())


def _copied(state: Any) -> Any:
    return {k: _copied(v) for k, v in state.items()} if isinstance(state, dict) else state


def _marking(save: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(save)
    def marked(optimizer: Any, *arguments: Any, **options: Any) -> Any:
        state = save(optimizer, *arguments, **options)
        for holder, key in _sizes(state) if _stacks(optimizer) else ():
            holder[key] = holder[key], _MARK
        return state

    return marked


def _checking(load: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(load)
    def checked(optimizer: Any, state: Any, **options: Any) -> Any:
        stacks, state = _stacks(optimizer), _copied(state)
        # 0.1.0 left no mark. Its state is judged by `check_master_weights`, where there are any.
        has_masters = not optimizer.config.use_precision_aware_optimizer and all(
            stack.dtype != torch.float32 for stack in stacks
        )
        for holder, key in _sizes(state):
            if isinstance(holder.get(key), tuple) and _MARK in holder[key]:
                if not stacks:
                    raise ValueError(f"moekit's experts saved this optimiser state. {_ADVICE}")
                holder[key] = holder[key][0]
            elif stacks and not has_masters:
                raise ValueError(f"other experts saved this optimiser state. {_ADVICE}")
        return load(optimizer, state, **options)

    return checked


@functools.cache
def guard_flat_state() -> None:
    """It changes nothing for an optimiser without stacks, unless that is given our state."""
    kind = importlib.import_module("megatron.core.optimizer.distrib_optimizer").DistributedOptimizer
    for form in "dp_reshardable", "dp_zero":
        save, load = f"get_parameter_state_{form}", f"load_parameter_state_from_{form}"
        setattr(kind, save, _marking(getattr(kind, save)))
        setattr(kind, load, _checking(getattr(kind, load)))


def check_master_weights(*stacks: Tensor) -> None:
    """Before the first step after loading, which would copy them to the model."""
    for stack in stacks:
        master = getattr(stack, "main_param", None)
        if master is not None and master.numel() and not _is_stretch_of(stack, master):
            raise ValueError(
                "the optimiser's copy of moekit's experts differs from what the model loaded. "
                f"{_ADVICE} and call reload_model_params()"
            )


def _is_stretch_of(whole: Tensor, part: Tensor, samples: int = 32) -> bool:
    """A rank has a stretch of the flattened stack, and only the optimiser knows where it starts."""
    whole, part = whole.detach().flatten(), part.detach().flatten()
    starts = torch.ones(len(whole) - len(part) + 1, dtype=torch.bool, device=whole.device)
    for sample in range(samples):
        at = sample * (len(part) - 1) // (samples - 1)
        starts &= whole[at : at + len(starts)] == part[at].to(whole)
    return bool(starts.any())
