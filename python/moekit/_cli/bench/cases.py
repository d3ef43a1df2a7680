"""One measurement's inputs, and each contender's call on them."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

import moekit
from moekit._cli.bench import ggml, stock
from moekit._cli.bench.experts import Experts
from moekit._cli.bench.shapes import Preset
from moekit._cli.bench.timing import Call

# Rounding both products' inputs moves a result by about 1% in blocks of int8. In FP8, each of the
# gate, the up and the second product moves it by 2.7%, which makes 4.7% together.
_INT8_ERROR, _FP8_ERROR = 3e-2, 6e-2


def agree(got: Any, expected: Any, tolerance: float = 1e-2) -> bool:
    if isinstance(expected, tuple):
        return all(agree(*pair) for pair in zip(got, expected, strict=True))
    if not expected.is_floating_point():
        return torch.equal(got.long(), expected.long())
    # Stock PyTorch rounds to 16 bits between its steps.
    return bool((got.float() - expected.float()).norm() <= tolerance * expected.float().norm())


def _routes_agree(got: Any, expected: Any) -> bool:
    """Two sigmoids may differ in the last bit, which reorders about one token in ten thousand."""
    same = (got[0] == expected[0]).all(1)
    few_differ = bool((~same).sum() <= len(same) // 500)
    return few_differ and got[1][same].allclose(expected[1][same], 1e-5)


def _plans_agree(plan: moekit.Plan, expected: Any) -> bool:
    return agree((plan.counts, plan.slots), expected)


@dataclass
class Case:
    ours: Call
    stock: Callable[..., Any]
    stock_arguments: tuple[Any, ...]
    bytes: int
    """The fewest that the operation must read and write."""
    agrees: Callable[[Any, Any], bool] = agree
    """Whether our result is the stock one."""
    stock_out: Tensor | None = None
    others: dict[str, Call] = field(default_factory=dict)
    rounding: dict[str, Call] = field(default_factory=dict)
    """Contenders that round tokens to 8 bits."""
    rounding_error: float = _INT8_ERROR
    bind: Callable[..., Call] = partial
    """Makes a call of the stock function, plain or compiled, and its arguments."""


def _both_ways(layer: Callable[..., Tensor], x: Tensor, *others: Any) -> Call:
    """Gives the gradient of x, and computes those of all other arguments that need one."""
    leaves = [each for each in (x, *others) if getattr(each, "requires_grad", False)]

    def call() -> Tensor:
        with torch.enable_grad():
            return torch.autograd.grad(layer(x, *others), leaves, x.detach())[0]

    return call


def _liger(module: str, x: Tensor) -> Any:
    """A module of Liger's Triton kernels, if they are installed and can run."""
    if not x.is_cuda or not importlib.util.find_spec("liger_kernel"):
        return None
    return importlib.import_module(f"liger_kernel.ops.{module}")


@dataclass
class Inputs:
    """One set of random inputs. It has a method for each of shapes.OPERATIONS."""

    preset: Preset
    tokens: int
    device: str
    logits_dtype: torch.dtype
    skew: bool
    experts: Experts
    """All sets of inputs share these, and choose different ones among them."""

    def normal(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=dtype)

    @cached_property
    def logits(self) -> Tensor:
        # Distinct even in bfloat16, since PyTorch's order among ties is unspecified.
        order = self.normal(
            1 if self.skew else self.tokens, self.preset.experts, dtype=torch.float32
        ).argsort()
        step = order // 2 * max(1, 1024 // self.preset.experts)
        values = (0x4020 - step - 0x8000 * (order % 2)).to(torch.int16).view(torch.bfloat16)
        return values.to(self.logits_dtype).expand(self.tokens, -1).contiguous()

    @cached_property
    def bias(self) -> Tensor:
        return 0.02 * self.normal(self.preset.experts, dtype=torch.float32)

    @cached_property
    def options(self) -> dict[str, Any]:
        if not self.preset.sigmoid:
            return {}
        return dict(
            score="sigmoid",
            bias=self.bias,
            scale=stock.SCALE,
            groups=self.preset.groups,
            top_groups=self.preset.top_groups,
        )

    @cached_property
    def routed(self) -> tuple[Tensor, Tensor, moekit.Plan]:
        ids, weights = moekit.route(self.logits, self.preset.top_k, **self.options)
        return ids, weights, moekit.plan(ids, self.preset.experts)

    @property
    def slots(self) -> int:
        return self.tokens * self.preset.top_k

    @property
    def routing_bytes(self) -> int:
        return self.logits.nbytes + 8 * self.slots

    def row_bytes(self, passes: int = 1) -> int:
        return 2 * self.preset.hidden * (self.tokens + passes * self.slots)

    def route(self) -> Case:
        ours = partial(moekit.route, self.logits, self.preset.top_k, **self.options)
        return Case(
            ours,
            partial(stock.route, self.preset),
            (self.logits, self.bias),
            self.routing_bytes,
            _routes_agree,
        )

    def route_backward(self) -> Case:
        ids, weights, _ = self.routed
        grad = torch.randn_like(weights)
        ours = partial(moekit.route_backward, grad, self.logits, ids, **self.options)
        return Case(
            ours,
            partial(stock.route_backward, self.preset),
            (grad, self.logits, ids.long()),
            self.routing_bytes,
        )

    def plan(self) -> Case:
        ids = self.routed[0]
        ours = partial(moekit.plan, ids, self.preset.experts)
        return Case(
            ours,
            partial(stock.plan, self.preset),
            (ids,),
            12 * self.slots,
            _plans_agree,
        )

    def permute(self) -> Case:
        x, plan = self.normal(self.tokens, self.preset.hidden), self.routed[2]
        out = x.new_empty(self.slots, self.preset.hidden)
        ours = partial(moekit.permute, x, plan, out=out)
        return Case(
            ours,
            stock.permute,
            (x, plan.slots.long() // self.preset.top_k),
            self.row_bytes(),
            stock_out=out,
        )

    def route_permute(self) -> Case:
        x = self.normal(self.tokens, self.preset.hidden)
        ours = partial(moekit.route_permute, x, self.logits, self.preset.top_k, **self.options)
        case = Case(
            ours,
            partial(stock.route_permute, self.preset),
            (x, self.logits, self.bias),
            self.row_bytes() + self.routing_bytes,
        )

        def agrees(got: Any, expected: Any) -> bool:
            counts, slots = stock.plan(self.preset, got[0])
            moved = torch.equal(got[3], stock.permute(x, slots // self.preset.top_k))
            return _routes_agree(got, expected) and _plans_agree(got[2], (counts, slots)) and moved

        case.agrees = agrees
        if not x.is_cuda:
            case.others["moekit out="] = partial(ours, out=ours())
        return case

    def activate(self) -> Case:
        x = self.normal(self.slots, 2 * self.preset.expert_width)
        case = Case(partial(moekit.activate, x), stock.activate, (x,), x.nbytes * 3 // 2)
        if fused := getattr(_liger("swiglu", x), "LigerFusedGateUpSiLUMulFunction", None):
            case.others["Liger"] = partial(fused.apply, x)
        return case

    def combine(self) -> Case:
        _, weights, plan = self.routed
        rows = self.normal(self.slots, self.preset.hidden)
        case = Case(
            partial(moekit.combine, rows, plan, weights),
            stock.combine,
            (rows, plan.rows.long(), weights.bfloat16()),
            self.row_bytes(),
        )
        if gather := getattr(_liger("fused_moe", rows), "_token_aggregation", None):
            case.others["Liger"] = partial(
                gather,
                rows,
                weights.flatten(),
                plan.rows.flatten(),
                *weights.shape,
                self.preset.hidden,
            )
        return case

    def combine_backward(self) -> Case:
        _, weights, plan = self.routed
        grad, rows = (self.normal(count, self.preset.hidden) for count in (self.tokens, self.slots))
        ours = partial(moekit.combine_backward, grad, rows, plan, weights)
        return Case(
            ours,
            stock.combine_backward,
            (grad, rows, plan.rows.long(), plan.slots.long(), weights.bfloat16()),
            self.row_bytes(2),
        )

    def quantize(self) -> Case:
        x = self.normal(self.tokens, self.preset.hidden)
        return Case(partial(moekit.quantize, x), stock.quantize, (x,), 3 * x.numel())

    def dequantize(self) -> Case:
        pair = moekit.quantize(self.normal(self.tokens, self.preset.hidden))
        return Case(partial(moekit.dequantize, *pair), stock.dequantize, pair, 3 * pair[0].numel())

    def expert_ffn(self) -> Case:
        ids, weights, plan = self.routed
        x = self.normal(self.tokens, self.preset.hidden)
        experts = self.experts
        layer = partial(moekit.expert_ffn, x, ids, weights)
        case = Case(
            partial(layer, *experts.stored, transposed=experts.form == "transposed"),
            stock.expert_ffn,
            (x, ids.long(), weights.bfloat16(), *experts.plain),
            int(plan.counts.count_nonzero()) * experts.bytes_of_one + 2 * x.nbytes,
        )
        if experts.form != "bfloat16":
            case.others["moekit bfloat16"] = partial(layer, *experts.plain)
        if not isinstance(experts.stored[0], Tensor) and (experts.form != "fp8" or x.is_cuda):
            case.rounding["moekit 8-bit"] = partial(layer, *experts.stored, quantize_tokens=True)
        if experts.in_ggml:
            case.rounding["ggml"] = ggml.expert_ffn(x, ids, weights, *experts.in_ggml)
        if experts.form == "fp8" or x.is_cuda:
            case.rounding_error = _FP8_ERROR
        for name, peer in experts.in_gpu_peers.items():
            calls = case.rounding if peer.rounds else case.others
            calls[name] = partial(peer.layer, x, ids, weights, *peer.matrices)
        return case

    def expert_ffn_both_ways(self) -> Case:
        """Quantised matrices get no gradients, and so neither do stock's in their place."""
        case, (ids, weights, _) = self.expert_ffn(), self.routed
        x, long_ids, short_weights, *plain = case.stock_arguments
        learns, stored = isinstance(self.experts.stored[0], Tensor), self.experts.stored
        stored = [m.detach().requires_grad_() for m in stored] if learns else stored
        plain = [m.detach().requires_grad_(learns) for m in plain]
        layer = partial(moekit.expert_ffn, transposed=self.experts.form == "transposed")
        case = Case(
            _both_ways(layer, x.requires_grad_(), ids, weights.requires_grad_(), *stored),
            case.stock,
            (x, long_ids, short_weights.requires_grad_(), *plain),
            (3 if learns else 2) * case.bytes,
            partial(agree, tolerance=2e-2),  # stock rounds twice as often
            bind=_both_ways,
        )
        for name, peer in self.experts.in_gpu_peers.items():
            matrices = [m.detach().requires_grad_() for m in peer.matrices]
            case.others[name] = _both_ways(peer.layer, x, ids, weights, *matrices)
        return case
