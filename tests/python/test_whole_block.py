"""A patched block that decodes is one call of `layer`, unless something could tell."""

import copy
import pickle

import pytest
import torch
from small_models import FAMILIES, operations_run, random_tokens, small_model
from torch.testing import assert_close

import moekit

PLAIN = {"mixtral", "qwen3_moe", "gpt_oss", "olmoe", "granitemoe"}


@pytest.fixture(autouse=True)
def decoding(monkeypatch):
    monkeypatch.setattr("moekit._transformers.whole_block.own_products_win", lambda *_: True)
    with torch.no_grad():
        yield


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_stock(family, device):
    model, tokens = small_model(family, device).eval(), random_tokens(device, 2, 3)
    expected = model(tokens).logits
    moekit.patch(model.train()).eval()
    assert_close(model(tokens).logits, expected, rtol=1e-4, atol=1e-5)
    names = operations_run(lambda: model(tokens))
    assert names == {"layer"} if family in PLAIN else "layer" not in names


@pytest.mark.parametrize("family", sorted(PLAIN))
@pytest.mark.parametrize("invariant", [False, True])
def test_a_training_pass_gives_the_same_logits(family, invariant):
    """Without `batch_invariant`, PyTorch makes its router's product, in another order."""
    model = moekit.patch(small_model(family).eval(), batch_invariant=invariant)
    tokens = random_tokens("cpu", 1, 1)
    with torch.enable_grad():
        expected = model(tokens).logits
    assert_close(model(tokens).logits, expected, rtol=0, atol=0 if invariant else 1e-6)


def test_a_block_that_returns_its_weights():
    block = small_model("gpt_oss").eval().model.layers[0].mlp
    x = torch.randn(2, 3, 32)
    y, weights = block(x)
    moekit.patch(block)
    assert operations_run(lambda: block(x)) == {"layer"}
    assert_close(block(x), (y, weights))


def doubled(module, args, result):
    return 2 * result if hasattr(module, "down_proj") else None


def with_jitter(block):
    block.jitter_noise = 0.5
    block.train()


def with_own_forward(block):
    stock = block.experts.forward
    block.experts.forward = lambda *args: 2 * stock(*args)


class Doubled(torch.nn.Module):
    def forward(self, weight):
        return 2 * weight


CHANGES = {
    "hook": lambda block: block.experts.register_forward_hook(doubled),
    "hook ahead": lambda block: block.gate.register_forward_pre_hook(lambda _, args: -args[0]),
    "top_k": lambda block: setattr(block.gate, "top_k", 3),
    "jitter": with_jitter,
    "own forward": with_own_forward,
    "parametrised": lambda block: torch.nn.utils.parametrize.register_parametrization(
        block.gate, "weight", Doubled()
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_later_changes_take_effect(change):
    stock = small_model("mixtral").eval().model.layers[0].mlp
    patched, x = moekit.patch(copy.deepcopy(stock)), torch.randn(1, 4, 32)
    before, results = patched(x), []
    for block in stock, patched:
        CHANGES[change](block)
        torch.manual_seed(1)
        results.append(block(x.clone()))
    assert not torch.allclose(results[0], before)
    assert_close(*results)


def test_a_global_hook_sees_the_experts():
    block, x = (
        moekit.patch(small_model("mixtral").eval().model.layers[0].mlp),
        torch.randn(1, 4, 32),
    )
    before = block(x)
    with torch.nn.modules.module.register_module_forward_hook(doubled):
        assert_close(block(x), 2 * before)


def test_router_logits_and_routes_are_still_recorded():
    model, tokens = small_model("qwen3_moe").eval(), random_tokens("cpu", 1, 3)
    expected = copy.deepcopy(model)(tokens, output_router_logits=True).router_logits
    moekit.patch(model)
    with moekit.record(model) as routes:
        model(tokens)
    assert len(routes) == 2
    assert_close(model(tokens, output_router_logits=True).router_logits, expected)


def test_copies_and_unpatching():
    block, x = moekit.patch(small_model("olmoe").eval().model.layers[0].mlp), torch.randn(1, 1, 32)
    twin, expected = copy.deepcopy(block), block(x)
    assert_close(pickle.loads(pickle.dumps(block))(x), expected)
    twin.experts.down_proj.mul_(2)
    assert operations_run(lambda: twin(x)) == {"layer"}
    assert_close(twin(x), 2 * expected)
    assert not operations_run(lambda: moekit.unpatch(block)(x))
