"""A linear layer whose weight stays quantised, on the experts' product with one expert."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from moekit._core.types import Shape
from moekit._ops.ffn import grouped_mm
from moekit._ops.weights import QuantizedWeights
from moekit._torch.gate import autocast_dtype
from moekit._transformers.choice import own_products_win
from moekit._transformers.packed import Packed

_ROWS_WORTH_DECODING_FP8 = 512  # with AVX-512 BF16, where its product nearly keeps up


class Weight(Packed):
    """Other code takes a layer's weight for a tensor. What reads this one gets a decoded copy, and
    what may write to it, as merging an adapter does, leaves the layer with floats."""

    requires_grad, ndim = False, 2

    def __init__(self, weights: QuantizedWeights, layer: PackedLinear, dtype: torch.dtype) -> None:
        super().__init__(weights, transposed=False)
        vars(self).update(layer=layer, dtype=dtype)  # so that the layer is not its child

    @property
    def shape(self) -> Shape:
        return torch.Size(super().shape[1:])

    @property
    def device(self) -> torch.device:
        return self.codes.device

    def decoded(self, dtype: torch.dtype | None = None) -> Any:
        return self.weights().dequantize(dtype or self.dtype)[0]

    def unpacked(self) -> Any:
        if self.layer.weight is self:
            self.layer.weight = torch.nn.Parameter(self.decoded(), requires_grad=False)
        return self.layer.weight

    @property
    def data(self) -> Any:
        return self.unpacked().data

    @data.setter
    def data(self, value: Tensor) -> None:
        self.unpacked().data = value

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        vars(self)["dtype"] = fn(torch.empty(0, dtype=self.dtype)).dtype
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            return super().__getattr__(name)
        return getattr(self.unpacked() if name.endswith("_") else self.decoded(), name)

    def __getitem__(self, index: Any) -> Any:
        return self.decoded()[index]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name.endswith("_") and not name.endswith("__"):  # it writes to its first argument
            first = {"tensor": kwargs["tensor"]} if "tensor" in (kwargs or ()) else {}
            head, first = tree_map_only(Weight, Weight.unpacked, (args[:1], first))
            args, kwargs = (*head, *args[1:]), (kwargs or {}) | first
        args, kwargs = tree_map_only(Weight, Weight.decoded, (args, kwargs or {}))
        return func(*args, **kwargs)


def _reads_codes(rows: Tensor, weight: Weight, quantize_tokens: bool) -> bool:
    """Or else the layer is decoded for this call, and PyTorch multiplies."""
    if quantize_tokens and rows.is_cpu and weight.format != "fp8":
        return True
    if rows.element_size() > 2:  # which on a GPU would not reach the tensor cores
        return rows.is_cpu and own_products_win(rows, len(rows), weight.codes)
    if rows.is_cpu and weight.format == "fp8" and len(rows) <= _ROWS_WORTH_DECODING_FP8:
        return True
    # Where PyTorch leads in 16 bits, it leads by more than one decoding costs.
    return own_products_win(rows, len(rows), rows.new_empty(1))


class PackedLinear(torch.nn.Linear):
    weight: Any
    batch_invariant = quantize_tokens = False

    def forward(self, input: Tensor) -> Any:
        weight = self.weight
        if not isinstance(weight, Weight):
            return functional.linear(input, weight, self.bias)
        rows = input.reshape(-1, self.in_features).to(autocast_dtype(input) or input.dtype)
        if not (self.batch_invariant or _reads_codes(rows, weight, self.quantize_tokens)):
            return functional.linear(input, weight.decoded(rows.dtype), self.bias)
        bias = None if self.bias is None else self.bias[None]
        options = {"batch_invariant": self.batch_invariant, "quantize_tokens": self.quantize_tokens}
        result = grouped_mm(rows, weight.weights(), None, bias=bias, **options)
        return result.view(*input.shape[:-1], self.out_features)


def pack(layer: Any, weights: QuantizedWeights, dtype: torch.dtype) -> None:
    """Makes a `torch.nn.Linear` hold `weights` [1, N, K]."""
    del layer.weight
    layer.__class__ = PackedLinear
    layer.weight = Weight(weights, layer, dtype)


@contextmanager
def decoding(model: Any) -> Iterator[None]:
    """Gives the layers the results of PyTorch's product over their decoded weights."""

    def by_torch(layer: Any, args: Any, _: Any) -> Tensor:
        return functional.linear(args[0], layer.weight, layer.bias)

    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, PackedLinear):
                hooks.enter_context(layer.register_forward_hook(by_torch))
        yield


def set_options(module: Any, **options: bool) -> None:
    """Of `grouped_mm`, for the packed layers in it."""
    for layer in module.modules():
        if isinstance(layer, PackedLinear):
            vars(layer).update(options)
