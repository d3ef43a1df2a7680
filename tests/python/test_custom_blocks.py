"""Routers, gates and experts that are no family's own."""

import copy

import pytest
import torch
from small_models import (
    logits_and_gradients,
    operations_run,
    random_tokens,
    small_model,
)
from torch import nn
from torch.testing import assert_close
from transformers import MixtralConfig
from transformers.integrations.moe import use_experts_implementation

import moekit


class Router(nn.Module):
    """Its name says nothing, and `rule` is its whole difference from Mixtral's."""

    def __init__(self, rule):
        super().__init__()
        self.weight, self.rule = nn.Parameter(torch.randn(8, 32) / 4), rule
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x, mask=None):
        logits = x @ self.weight.T
        return logits, *self.rule(self, logits, mask)


def counting(router, logits, mask):
    router.seen.add_(logits.shape[0])
    return logits.softmax(-1).topk(2)


def keeping(router, logits, mask):
    router.last = logits
    return logits.softmax(-1).topk(2)


def straight_through(router, logits, mask):
    weights, ids = logits.softmax(-1).topk(2)
    return weights / weights.sum(-1, keepdim=True).detach(), ids


def muting_one(router, logits, mask):
    weights, ids = logits.softmax(-1).topk(2)
    return weights * (ids != 5), ids


def masking(router, logits, mask):
    weights, ids = (logits if mask is None else logits + mask).softmax(-1).topk(2)
    return weights, ids


def unpacked(rule):
    def results(router, logits, mask):
        chosen = rule(router, logits, mask)
        return chosen[0], chosen[1]

    return results


@pytest.mark.parametrize(
    ("rule", "described"),
    [
        (
            lambda _, logits, __: (20 * (logits / 20).tanh()).sigmoid().topk(3),
            "route (sigmoid, top 3)",
        ),
        (counting, "route (softmax, top 2)"),
        (muting_one, "route (softmax, top 2)"),
        (masking, "route (softmax, top 2)"),
        (straight_through, "route (softmax, top 2)"),
        (keeping, "stock: it keeps state"),
        (lambda _, logits, __: logits.relu().topk(2), "stock: `route` cannot express"),
        (lambda _, logits, __: logits.softmax(-1).topk(2, largest=False), "stock: `route` cannot"),
        (lambda _, logits, __: logits.topk(2 if logits.any() else 1), "stock: its code branches"),
    ],
)
def test_a_router_is_known_by_what_it_computes(rule, described):
    stock, tokens = small_model("mixtral"), random_tokens()
    for layer in stock.model.layers:
        layer.mlp.gate = Router(unpacked(rule))
    model = moekit.patch(copy.deepcopy(stock))
    assert moekit.describe(model).count(described) == 2
    results = [(logits_and_gradients(m, tokens), m.state_dict()) for m in (model, stock)]
    assert_close(*results, rtol=1e-4, atol=1e-5)


def test_a_forward_that_someone_has_replaced_is_left_alone():
    model, tokens = small_model("mixtral"), random_tokens()
    other = copy.deepcopy(model.model.layers[1].mlp.gate)
    model.model.layers[0].mlp.gate.forward = other.forward
    expected = model(tokens).logits
    assert_close(moekit.patch(model)(tokens).logits, expected)
    assert moekit.describe(model).count("stock: its forward method has been replaced") == 1


@pytest.mark.parametrize(
    ("gate", "described"),
    [
        (nn.functional.silu, "expert_ffn (swiglu)"),
        (lambda x: x * (1.5 * x).sigmoid(), "expert_ffn (swiglu)"),
        (lambda x: x * 0.5 * (1 + (x / 2**0.5).erf()), "expert_ffn (geglu)"),
        (nn.GELU("tanh"), "expert_ffn (geglu_tanh)"),
        (lambda x: x * x.sigmoid().detach(), "their own gate"),
        (lambda x: nn.functional.silu(x).clamp(max=0.5), "expert_ffn (swiglu_step, clamped)"),
        (nn.Mish(), "their own gate"),
    ],
)
def test_a_gate_is_known_by_what_it_computes(gate, described):
    model, tokens = small_model("mixtral"), random_tokens()
    for layer in model.model.layers:
        del layer.mlp.experts.act_fn
        layer.mlp.experts.act_fn = gate
    expected = logits_and_gradients(model, tokens)
    assert moekit.describe(moekit.patch(model)).count(described) == 2
    assert_close(logits_and_gradients(model, tokens), expected, rtol=1e-4, atol=1e-5)


def custom_experts(width, own_gate, **flags):
    @use_experts_implementation(**flags)
    class Experts(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn = 4, nn.PReLU() if own_gate else nn.SiLU()
            self.first = "gate_up_proj" if flags["has_gate"] else "up_proj"
            for name, outputs, inputs in (
                (self.first, width * (1 + flags["has_gate"]), 16),
                ("down_proj", 16, width),
            ):
                shape = (inputs, outputs) if flags["is_transposed"] else (outputs, inputs)
                setattr(self, name, nn.Parameter(torch.randn(4, *shape) / 4))
                setattr(
                    self,
                    f"{name}_bias",
                    nn.Parameter(torch.randn(4, outputs)) if flags["has_bias"] else None,
                )

        def project(self, name, expert, x):
            weight = getattr(self, name)[expert]
            y = x @ (weight if self.is_transposed else weight.T)
            return y + getattr(self, f"{name}_bias")[expert] if self.has_bias else y

        def forward(self, x, ids, weights):
            y = torch.zeros_like(x)
            for expert in range(4):
                h = self.project(self.first, expert, x)
                gate, up = h.chunk(2, -1) if self.is_concatenated else (h[:, 0::2], h[:, 1::2])
                h = (
                    self.act_fn(h)
                    if not self.has_gate
                    else self._apply_gate(h)
                    if own_gate
                    else self.act_fn(gate) * up
                )
                y = y + (weights * (ids == expert)).sum(1, keepdim=True) * self.project(
                    "down_proj", expert, h
                )
            return y

    if own_gate:
        Experts._apply_gate = lambda self, h: self.act_fn(h[:, :width]) - h[:, width:].tanh()
    return Experts(MixtralConfig(experts_implementation="eager"))


@pytest.mark.parametrize("width", [8, 6])
@pytest.mark.parametrize(
    "variant", ["plain", "is_transposed", "has_bias", "interleaved", "ungated", "own_gate"]
)
def test_variants_of_the_experts_interface_with_id_e(device, variant, width, own_products):
    flags = dict(
        is_transposed=variant == "is_transposed",
        has_bias=variant in ("has_bias", "own_gate"),
        is_concatenated=variant != "interleaved",
        has_gate=variant != "ungated",
    )
    experts = custom_experts(width, variant == "own_gate", **flags).to(device)
    x, weights = (torch.randn(11, n, device=device, requires_grad=True) for n in (16, 3))
    ids = torch.tensor([0, 1, 3, 4], device=device)[torch.randint(4, (11, 3))]

    def results():
        y = experts(x, ids, weights)
        return y, torch.autograd.grad(y.square().sum(), [x, weights, *experts.parameters()])

    expected = results()
    moekit.patch(experts)
    assert_close(results(), expected, rtol=1e-4, atol=1e-3)
    products = {"grouped_mm" if variant == "own_gate" else "expert_ffn"} if own_products else set()
    assert operations_run(results) & {"grouped_mm", "expert_ffn"} == products
