"""In PEFT's B, all experts' values alternate, so a token that reads a few reads most of it.
Transposed strides keep each expert's together. Only an adapter that does not train can have them:
FSDP2 refuses them, and fused optimisers on a CPU misread a state that was saved without them."""

from __future__ import annotations

from typing import Any

import torch

_TRANSPOSED = "_moekit_transposed"
"""The names of a wrapper's adapters that have been laid out for decoding."""


def lay_out_for_decoding(wrapper: Any, name: str) -> None:
    weight = wrapper.lora_B[name].weight
    weight.data = weight.data.mT.contiguous().mT
    setattr(wrapper, _TRANSPOSED, (*getattr(wrapper, _TRANSPOSED, ()), name))


@torch.compiler.disable(reason="an adapter that was opened for inference must first train eagerly")  # type: ignore[untyped-decorator]
def _make_contiguous(weight: torch.nn.Parameter) -> None:
    weight.data = weight.data.contiguous()


def lay_out_for_training(wrapper: Any) -> None:
    """Before a pass that gives gradients. `requires_grad` alone says little, as PEFT sets it
    whenever it switches adapters."""
    for name in getattr(wrapper, _TRANSPOSED, ()):
        weight = wrapper.lora_B[name].weight if name in wrapper.lora_B else None
        if not isinstance(weight, torch.nn.Parameter):
            continue
        if weight.requires_grad and not weight.is_contiguous():
            _make_contiguous(weight)
