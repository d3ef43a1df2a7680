"""Every activation against its formula in float64, alone and between the experts' products."""

import math
import re
from typing import get_args

import pytest
import torch
from torch.nn import functional

import moekit
from moekit._ops.activation import GATED, Activation


def cap(v, c):
    return c * (v / c).tanh()


FORMULAS = {
    "step": (
        dict(activation="swiglu_step", limit=1.5),
        lambda g, u: functional.silu(g).clamp(max=1.5) * u.clamp(-1.5, 1.5),
    ),
    "situ": (
        dict(activation="situ", limit=1.5, up_limit=4.0),
        lambda g, u: cap(g, 1.5) * g.sigmoid() * cap(u, 4),
    ),
    "situ with free ups": (
        dict(activation="situ", limit=1.5, up_limit=math.inf),
        lambda g, u: cap(g, 1.5) * g.sigmoid() * u,
    ),
    "only ups clamped": (dict(up_limit=1.5), lambda g, u: functional.silu(g) * u.clamp(-1.5, 1.5)),
}


def normal(device, *shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(device).requires_grad_() for shape in shapes]


def assert_same_with_gradients(ours, reference, inputs):
    wide = [x.detach().double().requires_grad_() for x in inputs]
    y, expected = ours(*inputs), reference(*wide)
    grads = torch.autograd.grad(y.square().sum(), inputs)
    expected_grads = torch.autograd.grad(expected.square().sum(), wide)
    for a, b in zip((y, *grads), (expected, *expected_grads), strict=True):
        torch.testing.assert_close(a.double(), b, rtol=0, atol=1e-5 * b.abs().max().item())


@pytest.mark.parametrize("name", FORMULAS)
def test_activate(device, name):
    options, formula = FORMULAS[name]
    assert_same_with_gradients(
        lambda x: moekit.activate(3 * x, **options),
        lambda x: formula(*(3 * x).chunk(2, -1)),
        normal(device, (9, 2 * 37)),
    )


@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize("call", ["experts", "expert_ffn", "layer"])
def test_fused(device, name, call):
    options, formula = FORMULAS[name]
    ids, router = (
        torch.zeros(5, 1, dtype=torch.int32, device=device),
        torch.ones(1, 8, device=device),
    )

    def ours(x, gate_up, down):
        if call == "experts":
            return moekit.experts(x, None, gate_up, down, **options)
        if call == "expert_ffn":
            return moekit.expert_ffn(x, ids, None, gate_up, down, **options)
        return (
            moekit.layer(x, router, gate_up, down, 1, shared_expert=(gate_up, down), **options) / 2
        )

    def reference(x, gate_up, down):
        return formula(*(x @ gate_up[0].T).chunk(2, -1)) @ down[0].T

    assert_same_with_gradients(ours, reference, normal(device, (5, 8), (1, 24, 8), (1, 8, 12)))


def test_soft_caps_keep_their_precision_at_every_size(device):
    sizes = torch.logspace(-30, 30, 4001, device=device)
    up = torch.cat([-sizes, sizes, sizes.new_tensor([0, math.inf, -math.inf])])[:, None]
    x = torch.cat([torch.full_like(up, math.inf), up], -1)
    y = moekit.activate(x, "situ", limit=1.0, up_limit=25.0)
    torch.testing.assert_close(y.double(), cap(up.double(), 25), rtol=4e-7, atol=0)


def test_a_value_at_its_limit_passes_its_gradient(device):
    x = torch.tensor([[2.0, 2.0, 3.0, 2.0, -2.0, 3.0]], device=device)
    grad_y = torch.ones(1, 3, device=device)
    clamped, free = (moekit.activate_backward(grad_y, x, limit=c)[0] for c in (2.0, None))
    assert torch.equal(clamped, free * (x.abs() <= 2))


@pytest.mark.parametrize("name", ["swiglu_step", "situ"])
def test_a_capped_activation_needs_its_limit(name):
    with pytest.raises(ValueError, match=f"limit: expected a positive number for {name}"):
        moekit.activate(torch.ones(1, 2), name)


def test_the_annotations_name_what_the_library_has():
    with pytest.raises(ValueError, match="activation") as refusal:
        moekit.activate(torch.ones(1, 2), "?")
    assert set(re.findall(r"['\"](\w+)['\"]", str(refusal.value))) == set(get_args(Activation))
    for name in get_args(Activation):
        assert moekit.activate(torch.ones(1, 2), name, limit=1.0).numel() == 2 - (name in GATED)
