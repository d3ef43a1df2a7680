"""Making the rest of a block, such as its router's product and shared experts, batch-invariant."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from moekit._ops.activation import activate
from moekit._ops.ffn import grouped_mm
from moekit._ops.routing import route
from moekit._transformers.overrides import Override


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    rows = input.reshape(-1, input.shape[-1])
    bias = None if bias is None else bias[None]
    result = grouped_mm(rows, weight[None], None, bias=bias, batch_invariant=True)
    return result.view(*input.shape[:-1], weight.shape[0])


def _matmul(input: Tensor, other: Tensor) -> Any:
    is_layer = other.ndim == 2 and input.ndim > 1 and input.is_floating_point()
    return _linear(input, other.mT.contiguous()) if is_layer else torch.matmul(input, other)


def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor) -> Any:
    is_bias = input.shape == mat2.shape[1:]
    return _linear(mat1, mat2.mT.contiguous(), input) if is_bias else input + _matmul(mat1, mat2)


# By name, as ZeRO-3 replaces `functional.linear` with code that calls the others.
_PRODUCTS: dict[str, Callable[..., Any]] = {
    "linear": _linear,
    "addmm": _addmm,
    "matmul": _matmul,
    "__matmul__": _matmul,
    "mm": _matmul,
}


def _silu(input: Tensor, inplace: bool = False) -> Any:
    return input.copy_(activate(input.clone(), "silu")) if inplace else activate(input, "silu")


def _gelu(input: Tensor, approximate: str = "none") -> Any:
    return activate(input, "gelu_tanh" if approximate == "tanh" else "gelu")


def _sigmoid(input: Tensor) -> Any:
    _, scores = route(input.unsqueeze(-1), 1, "sigmoid", normalize=False)
    return scores.squeeze(-1).to(input.dtype)


# On a CPU, PyTorch has another exponential for the elements that do not fill a vector.
_ON_CPU: dict[Any, Callable[..., Any]] = {
    functional.silu: _silu,
    functional.gelu: _gelu,
    torch.sigmoid: _sigmoid,
    Tensor.sigmoid: _sigmoid,
}


class _Invariant(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in _PRODUCTS and (name == "linear" or not kwargs):
            func = _PRODUCTS[name]
        elif func in _ON_CPU and args and args[0].is_cpu and args[0].ndim > 1:
            func = _ON_CPU[func]
        return func(*args, **kwargs or {})


class Block(Override):
    """Runs the block's own code, unless a subclass has other."""

    SAVED: tuple[str, ...] = ("batch_invariant",)

    def __init__(self, block: Any, batch_invariant: bool) -> None:
        super().__init__(block)
        self.batch_invariant = batch_invariant

    def body(self, stock: Callable[..., Any], block: Any, /, *args: Any, **kwargs: Any) -> Any:
        return stock(block, *args, **kwargs)

    def run(self, stock: Callable[..., Any], block: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self.batch_invariant:
            return self.body(stock, block, *args, **kwargs)
        with _Invariant():
            return self.body(stock, block, *args, **kwargs)
