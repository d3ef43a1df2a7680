"""Only known steps of a model's code are replaced, and only while all they rest on holds."""

import copy
import gc
import pickle
import sys
from functools import partial
from pathlib import Path
from types import MethodType
from unittest import mock

import pytest
import torch
from small_models import logits_and_gradients, operations_run, random_tokens, small_model
from test_families import SOURCES, blocks_of
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from transformers import AutoModelForCausalLM
from transformers.activations import ACT2FN
from transformers.models.llama4.modeling_llama4 import Llama4TextExperts, Llama4TextMoe
from transformers.models.mixtral.modeling_mixtral import MixtralTopKRouter

import moekit

CLOSE = dict(rtol=2e-4, atol=2e-4)
CAP, LOG = 0.95, []


@pytest.fixture(autouse=True)
def own_products(monkeypatch):
    for user in "experts", "whole_block":
        monkeypatch.setattr(f"moekit._transformers.{user}.own_products_win", lambda *_: True)


def block_of(family, device="cpu", **changes):
    if family not in ("mixtral", "llama4_text"):
        blocks = [each for p in SOURCES if p.parent.name == family for each in blocks_of(p)]
        if not blocks:
            pytest.skip("this transformers lacks the family, or has it outside the interface")
        return blocks[0].to(device)
    layer = small_model(family, device, **changes).model.layers[0]
    return layer.feed_forward if family == "llama4_text" else layer.mlp


def results(block, x):
    """In training, and as a few tokens that decode."""
    x = x.detach().requires_grad_()
    torch.manual_seed(1)
    y = block(x)
    y = y[0] if isinstance(y, tuple) else y
    inputs = [x, *(p for p in block.parameters() if p.requires_grad)]
    gradients = torch.autograd.grad(y.mean(), inputs, materialize_grads=True)
    with torch.no_grad():
        return y, gradients, block(x[:1, :4])


def assert_alike(block, stock, scale=3.0):
    x = scale * torch.randn(2, 24, 32, device=next(stock.parameters()).device)
    assert_close(results(block, x), results(stock, x), **CLOSE)


def ending_in(end, block):
    class Router(MixtralTopKRouter):
        def forward(self, x):
            logits, weights, ids = super().forward(x)
            return logits, end(weights, ids, logits), ids

    block.gate.__class__ = Router
    return block


def without_gradient(weights, *_):
    with torch.no_grad():
        total = weights.square().sum(-1, keepdim=True)
    return weights / total


def through_a_view(weights, *_):
    scaled = 2 * weights
    scaled[:, 0].mul_(0.5)
    return scaled


def logging(weights, *_):
    LOG.append(weights.shape)
    return weights


ENDS = {
    "clamp": (lambda w, *_: w.clamp(max=0.95), "route ("),
    "global": (lambda w, *_: w.clamp(max=CAP), "route ("),
    "clamp, scale": (lambda w, *_: 2 * w.clamp(max=0.95), "route ("),
    "threshold": (lambda w, *_: torch.where(w < 1e-4, 0.5, w), "route ("),
    "one expert": (lambda w, ids, _: w.masked_fill(ids == 7, 0), "route ("),
    "large logits": (lambda w, _, z: w * (z.amax(-1, keepdim=True) < 9), "route ("),
    "rounding": (lambda w, *_: w.to(torch.float8_e5m2).float(), "route ("),
    "batch": (lambda w, *_: w / w.sum(0, keepdim=True), "route ("),
    "view": (through_a_view, "route ("),
    "no_grad": (without_gradient, "stock: it turns gradients off"),
    "state": (lambda w, *_: w if torch.is_grad_enabled() else 2 * w, "stock: it calls is_grad"),
    "chance": (lambda w, *_: w if torch.rand(()) < 0.5 else 2 * w, "stock: it calls rand"),
    "device": (lambda w, *_: w if w.device.type == "cpu" else 2 * w, "branches on the device"),
    "dtype": (lambda w, *_: 2 * w if w.dtype is torch.float32 else w, "branches on an identity"),
    "type": (lambda w, *_: 2 * w if isinstance(w, torch.Tensor) else w, "branches on a type"),
    "log": (logging, "stock: it reads LOG, a list"),
}


@pytest.mark.parametrize("name", ENDS)
def test_what_follows_the_known_steps_stays(name, device):
    end, described = ENDS[name]
    stock = ending_in(end, block_of("mixtral", device))
    block = moekit.patch(copy.deepcopy(stock))
    assert described in moekit.describe(block)
    assert_alike(block, stock)


def test_own_steps_get_weights_of_their_own_type():
    class Router(MixtralTopKRouter):
        def forward(self, x):
            logits = functional.linear(x, self.weight)
            top, ids = logits.topk(2)
            dense = torch.zeros_like(logits).scatter(1, ids, top.softmax(-1))
            return logits, dense.gather(1, ids), ids

    block = block_of("mixtral").bfloat16()
    block.gate.__class__, x = Router, torch.randn(3, 32).bfloat16()
    expected = block.gate(x)
    assert "route (" in moekit.describe(moekit.patch(block))
    assert_close(block.gate(x), expected)


def test_a_zero_does_not_shut_out_a_group_whose_rivals_are_negative():
    stock = block_of("axk2")
    stock.gate.e_score_correction_bias -= 0.6
    block = moekit.patch(copy.deepcopy(stock))
    assert "route (sigmoid, given ids)" in moekit.describe(block)
    assert_alike(block, stock)


def test_a_floor_under_the_sum_is_kept():
    stock = block_of("ernie4_5_moe")
    stock.gate.norm_min = 0.9
    assert_alike(moekit.patch(copy.deepcopy(stock)), stock)


def test_calls_that_the_rule_was_not_read_for():
    stock = block_of("gpt_oss")
    block, x = moekit.patch(copy.deepcopy(stock)), torch.randn(2, 5, 32)
    assert_close(block.router(x), stock.router(x))  # its softmax is over dimension 1
    x = x[0].double()
    assert_close(block.router.double()(x), stock.router.double()(hidden_states=x))
    stock = block_of("minimax_m2")
    block, inputs = moekit.patch(copy.deepcopy(stock)), (torch.randn(5, 32), torch.randn(5, 16))
    assert_close(block.gate(*inputs), stock.gate(*inputs))  # a bias for each token


def doubling(module):
    return module.register_forward_hook(lambda _, __, y: 2 * y)


def with_method(module, name, function):
    setattr(module, name, MethodType(function, module))


def boosting(_, __, results):
    return results[0] + 0.1 * (torch.arange(4, device=results[0].device) == 1), results[1]


CHANGES = {
    "act_fn": ("mixtral", lambda b: setattr(b.experts, "act_fn", nn.GELU())),
    "act_fn's forward": ("mixtral", lambda b: setattr(b.experts.act_fn, "forward", torch.tanh)),
    "act_fn's hook": ("mixtral", lambda b: doubling(b.experts.act_fn)),
    "gate": ("gpt_oss", lambda b: with_method(b.experts, "_apply_gate", lambda _, h: h[:, ::2])),
    "limit": ("gpt_oss", lambda b: setattr(b.experts, "limit", 0.2)),
    "alpha": ("gpt_oss", lambda b: setattr(b.experts, "alpha", 0.2)),
    "soft cap": ("inkling2", lambda b: setattr(b.experts.act_fn.up_softcap, "softcap", 0.3)),
    "score's hook": (
        "inkling2",
        lambda b: b.gate.score_fn.register_forward_hook(lambda *a: a[2] ** 2),
    ),
    "bias's hook": (
        "ernie4_5_moe",
        lambda b: b.gate.moe_statics.register_forward_hook(lambda *a: -a[2]),
    ),
    "method": (
        "longcat_flash",
        lambda b: with_method(b.router, "get_topk_indices", lambda _, s: s.topk(2)[1]),
    ),
    "Llama's k": ("llama4_text", lambda b: setattr(b.router, "top_k", 3)),
    "Llama's router": ("llama4_text", lambda b: b.router.register_forward_hook(boosting)),
    "Llama's act_fn": ("llama4_text", lambda b: doubling(b.experts.act_fn)),
    "Llama's experts": ("llama4_text", lambda b: setattr(b.experts, "forward", torch.tanh)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_patching_takes_effect(name, device):
    family, change = CHANGES[name]
    stock = block_of(family, device)
    block, before = moekit.patch(copy.deepcopy(stock)), copy.deepcopy(stock)
    assert_alike(block, stock, 1.0)
    change(stock), change(block)
    assert_alike(block, stock, 1.0)
    with pytest.raises(AssertionError):
        assert_alike(block, before, 1.0)


def test_a_change_outside_the_module_takes_effect(monkeypatch):
    stock = ending_in(ENDS["global"][0], block_of("mixtral"))
    block = moekit.patch(copy.deepcopy(stock))
    assert_alike(block, stock)
    monkeypatch.setattr(sys.modules[__name__], "CAP", 0.6)
    monkeypatch.setattr(functional, "silu", torch.relu)
    assert_alike(block, stock)


def test_a_copy_with_a_partial_activation_compiles_fused():
    block, graphs = (
        copy.deepcopy(moekit.patch(block_of("mixtral", hidden_act="gelu_pytorch_tanh"))),
        [],
    )
    compiled = torch.compile(block, fullgraph=True, backend=lambda g, _: graphs.append(g.code) or g)
    compiled(torch.randn(1, 20, 32))
    assert "expert_ffn" in graphs[0]


def test_compiled_code_follows_a_change():
    stock = block_of("gpt_oss")
    block, x = moekit.patch(copy.deepcopy(stock)), torch.randn(1, 20, 32)
    compiled = torch.compile(block, fullgraph=True, backend="eager")
    for limit in 7.0, 0.2:
        stock.experts.limit = block.experts.limit = limit
        assert_close(compiled(x), stock(x), **CLOSE)


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward"])
@pytest.mark.parametrize("patch_first", [False, True])
def test_a_hook_on_the_activation_fires(kind, patch_first):
    block, hook, x = block_of("mixtral"), mock.Mock(return_value=None), torch.randn(1, 3, 32)
    block = moekit.patch(block) if patch_first else block
    with getattr(block.experts.act_fn, f"register_{kind}_hook")(hook):
        block = block if patch_first else moekit.patch(block)
        results(block, x)
        assert hook.call_count == (1 if kind == "full_backward" else 2)
        assert "their own gate, as act_fn has a hook" in moekit.describe(block)
    assert "expert_ffn" in moekit.describe(block)
    assert operations_run(lambda: block(x)) == {"route", "expert_ffn"}


@pytest.mark.parametrize(
    ("gate", "described"),
    [
        *((ACT2FN[name], "(geglu_tanh)") for name in ("gelu_new", "gelu_fast", "gelu_python_tanh")),
        (ACT2FN["gelu_python"], "(geglu)"),
        (ACT2FN["quick_gelu"], "(swiglu)"),
        (lambda x: functional.silu(x.clamp(min=-1e4)), "their own gate"),
        (lambda x: functional.silu(x).clamp(max=1e6) + 1e-9, "their own gate"),
        (lambda x: functional.silu(x.half()).float(), "their own gate"),
        (lambda x: torch.where(x == 0, 1.0, functional.silu(x)), "their own gate"),
    ],
)
def test_a_gate_is_its_whole_formula(gate, described):
    stock = block_of("mixtral")
    del stock.experts.act_fn
    stock.experts.act_fn = gate
    block = moekit.patch(copy.deepcopy(stock))
    assert described in moekit.describe(block)
    assert_close(
        *(each(torch.linspace(-1, 1, 96).view(1, 3, 32)) for each in (block, stock)),
        rtol=2e-3,
        atol=2e-3,
    )


@pytest.mark.parametrize(
    ("family", "described"),
    [
        ("step3p7", "swiglu_step, clamped"),
        ("bailing_hybrid", "swiglu_step, clamped"),
        ("inkling2", "situ"),
        ("inkling2_loop", "situ"),
    ],
)
def test_clamps_after_the_curve_and_soft_caps(family, described, device):
    stock = block_of(family, device)
    if described == "situ":
        stock.experts.act_fn.gate_softcap.softcap, stock.experts.act_fn.up_softcap.softcap = 0.4, 2
    else:
        stock.experts.limit = 0.4
    block = moekit.patch(copy.deepcopy(stock))
    assert f"expert_ffn ({described})" in moekit.describe(block)
    assert_alike(block, stock, 1.0)


@pytest.mark.parametrize("part", ["block", "experts"])
def test_a_llama_4_with_other_code_keeps_it(part):
    class Block(Llama4TextMoe):
        def forward(self, x):
            y, logits = super().forward(x)
            return y.clamp(max=0.95), logits

    class Experts(Llama4TextExperts):
        def forward(self, x):
            return super().forward(x).clamp(max=0.95)

    stock = block_of("llama4_text")
    (stock if part == "block" else stock.experts).__class__ = Block if part == "block" else Experts
    block = moekit.patch(copy.deepcopy(stock))
    assert "is not Llama 4's" in moekit.describe(block)
    assert_alike(block, stock)


class Linear(torch.autograd.Function):
    """As ZeRO-3 has it: a function that no trace can enter."""

    @staticmethod
    def forward(ctx, x, weight, bias):
        ctx.save_for_backward(x, weight)
        return x.matmul(weight.t()) if bias is None else torch.addmm(bias, x, weight.t())

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight, grad.T @ x, grad.sum(0) if ctx.needs_input_grad[2] else None


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "llama4_text"])
@pytest.mark.parametrize("patch_first", [False, True])
def test_a_replaced_linear_is_called(family, patch_first, monkeypatch):
    stock = block_of(family)
    block = moekit.patch(copy.deepcopy(stock)) if patch_first else None
    monkeypatch.setattr(
        functional,
        "linear",
        lambda x, w, b=None: Linear.apply(x, w, b) * (-1 if len(w) < 17 else 1),
    )
    block = block or moekit.patch(copy.deepcopy(stock))
    assert "route (" in moekit.describe(block)
    assert_alike(block, stock, 1.0)


def test_the_hooks_of_zero_3_leave_a_gate_fused():
    def fetch(*_):
        pass

    fetch.__module__ = "deepspeed.runtime.zero.parameter_offload"
    block, x = moekit.patch(block_of("mixtral")), torch.randn(1, 3, 32)
    for module in block.modules():
        module.register_forward_pre_hook(fetch)
    with torch.no_grad():  # the router and the experts have shards to fetch, so they are called
        assert operations_run(partial(block, x)) == {"route", "expert_ffn"}


def test_a_replaced_linear_is_batch_invariant_too(monkeypatch):
    block = moekit.patch(block_of("mixtral", hidden_size=136), batch_invariant=True)
    x = torch.randn(1, 67, 136)
    expected = block(x)
    monkeypatch.setattr(functional, "linear", lambda x, w, b=None: Linear.apply(x, w, b))
    assert torch.equal(torch.cat([block(token) for token in x.split(1, 1)], 1), expected)


def test_unpatching_the_last_module_restores_its_class():
    block = ending_in(ENDS["clamp"][0], block_of("mixtral"))
    kind = type(block.gate)
    stock, twin = kind.forward, copy.deepcopy(moekit.patch(block))
    moekit.unpatch(block)
    assert "route" in operations_run(partial(twin, torch.randn(1, 3, 32)))
    gc.collect()
    moekit.unpatch(twin)
    assert kind.forward is stock


@pytest.mark.parametrize("family", ["mixtral", "llama4_text"])
def test_unpatching_forgets_the_name(family):
    config = small_model(family).config
    named, default = (
        AutoModelForCausalLM.from_config(copy.deepcopy(config), experts_implementation=name)
        for name in ("moekit", None)
    )
    assert (
        moekit.unpatch(named).get_experts_implementation() == default.get_experts_implementation()
    )
    assert b"moekit" not in pickle.dumps(named)


@pytest.mark.parametrize("family", ["gpt_oss", "llama4_text"])
def test_what_0_1_0_stored_in_a_whole_model(family):
    """The file has moekit's part of such a model, which is all that lasts across transformers."""
    stored = pickle.loads((Path(__file__).parents[1] / "abi" / "released-patch.pkl").read_bytes())
    stock, tokens = small_model(family), random_tokens()
    model = copy.deepcopy(stock)
    for name, (override, config) in stored[family].items():
        module = model.get_submodule(name)
        if override is not None:
            module._moekit = override
        if config is not None:
            config.shared, module.config = module.config, config
    assert moekit.describe(model) == moekit.describe(moekit.patch(copy.deepcopy(stock)))
    assert_close(logits_and_gradients(model, tokens), logits_and_gradients(stock, tokens), **CLOSE)
