"""Generation on a GPU, where Python takes longer than the kernels: `route` and `expert_ffn` for
plain tensors without gradients, straight to the extension."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, float32, int32, is_autocast_enabled, is_grad_enabled
from torch._C import _len_torch_dispatch_stack  # type: ignore[attr-defined]
from torch.compiler import is_dynamo_compiling

import moekit
from moekit import _native
from moekit._torch import HOST, empty_on_current_gpu
from moekit._transformers.choice import own_products_win

_MOST_TOKENS = 4  # beyond that, the kernels hide Python's time


def applies(x: Tensor) -> bool:
    return not (is_dynamo_compiling() or is_grad_enabled() or _len_torch_dispatch_stack()) and (
        type(x) is Tensor
        and x.is_cuda
        and x.ndim == 2
        and x.get_device() == torch._C._cuda_getDevice()
    )


def route(
    logits: Tensor,
    top_k: int,
    score: Any = "softmax",
    normalize: bool = True,
    bias: Tensor | None = None,
    scale: float = 1.0,
    groups: int = 1,
    top_groups: int = 1,
    group_score: str = "top2",
    ids: Tensor | None = None,
    epsilon: float = 0.0,
) -> tuple[Tensor, Tensor]:
    shape, strides = (logits.shape[0], top_k), (top_k, 1)
    chosen = empty_on_current_gpu(shape, strides, int32)
    weights = empty_on_current_gpu(shape, strides, float32)
    try:
        _native.route(
            HOST,
            logits,
            top_k,
            score,
            normalize,
            scale,
            epsilon,
            None,
            bias,
            groups,
            top_groups,
            group_score,
            ids,
            weights,
            chosen,
        )
    except _native.LayoutError:
        return moekit.route(
            logits,
            top_k,
            score,
            normalize,
            bias,
            scale,
            groups,
            top_groups,
            group_score,
            ids,
            epsilon=epsilon,
        )
    return chosen, weights


def prepare(module: Any) -> tuple[Any, ...] | None:
    """The names of the parameters that `expert_ffn` takes, then its options, in its order."""
    options = module._moekit_whole
    if options is None:
        return None
    first = "gate_up_proj" if module.has_gate else "up_proj"
    scales = [
        f"{name}_scale_inv" if module.down_proj.element_size() == 1 else None
        for name in (first, "down_proj")
    ]
    biases = [f"{name}_bias" if module.has_bias else None for name in (first, "down_proj")]
    return (
        (first, "down_proj", *scales, *biases),
        None,
        options["transposed"],
        options["activation"],
        options["interleaved"],
        options.get("limit"),
        options.get("alpha", 1.0),
        options.get("up_offset", 0.0),
        False,
    )


def experts(module: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor | None:
    """None if the general path must do it."""
    prepared = module.__dict__.get("_moekit_decode") if applies(x) else None
    if prepared is None or is_autocast_enabled("cuda") or (shape := x.shape)[0] > _MOST_TOKENS:
        return None
    try:  # a parametrisation takes its parameter's place, and a sharded one has another type
        parameters = [name and module._parameters[name] for name in prepared[0]]
    except KeyError:
        return None
    down = parameters[1]
    if type(down) is not torch.nn.Parameter or not own_products_win(x, shape[0], down, prepared[2]):
        return None
    y = empty_on_current_gpu((shape[0], shape[1]), (shape[1], 1), x.dtype)
    try:
        _native.expert_ffn(HOST, x, ids, weights, *parameters, *prepared[1:], y)
    except (_native.LayoutError, TypeError):
        return None
    return y
