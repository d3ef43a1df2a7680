"""Megatron-Core's own functions, fused through moekit and unfused."""

import importlib.util
import sys

import pytest
import torch

from moekit.compat import megatron

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("megatron"), reason="needs the test-compat extra"
)


@pytest.fixture(scope="module")
def moe():
    with pytest.MonkeyPatch.context() as patcher:
        # Megatron-Core 0.16 names this on import, and PyTorch 2.16 no longer has it.
        patcher.setattr(torch.jit, "script", lambda function: function, raising=False)
        megatron.patch()
    assert "transformer_engine" not in sys.modules
    return sys.modules["megatron.core.transformer.moe.moe_utils"]


def check_both_ways(function, *leaves):
    results = []
    for fused in True, False:
        inputs = [leaf.detach().requires_grad_() for leaf in leaves]
        outputs = function(fused, *inputs)
        loss = sum(output.sin().sum() for output in outputs if output.is_floating_point())
        results.append([*outputs, *torch.autograd.grad(loss, inputs)])
    torch.testing.assert_close(*results, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("groups", [{}, {"num_groups": 4, "group_topk": 2}])
@pytest.mark.parametrize(
    "options",
    [{}, {"use_pre_softmax": True}, {"score_function": "sigmoid", "scaling_factor": 2.5}],
    ids=str,
)
def test_a_layer(moe, device, options, groups):
    bias = (
        {"expert_bias": 0.1 * torch.randn(32, device=device)} if "score_function" in options else {}
    )

    def layer(fused, x, logits):
        probs, mask = moe.topk_routing_with_score_function(
            logits, 6, fused=fused, **options, **groups, **bias
        )
        rows, row_probs, order = moe.permute(x, mask, probs, 6 * len(x), fused)[:3]
        plain, _, plain_order = moe.permute(x, mask, None, mask.sum(), fused)[:3]
        return (
            probs,
            mask,
            rows,
            row_probs,
            moe.unpermute(rows.tanh() * row_probs[:, None], order, x.shape, fused=fused),
            moe.unpermute(plain.tanh(), plain_order, x.shape, probs, mask, fused),
        )

    check_both_ways(layer, torch.randn(20, 12, device=device), torch.randn(20, 32, device=device))


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_auxiliary_loss(moe, device, score):
    def loss(fused, logits):
        mask, scores = moe.compute_routing_scores_for_aux_loss(logits, 2, score, fused)
        return (
            mask,
            scores,
            moe.switch_load_balancing_loss_func(scores, mask.sum(0), 20, 2, 8, 0.1, fused),
        )

    check_both_ways(loss, torch.randn(20, 8, device=device))


def test_chunks(moe, device):
    sizes, order = (
        torch.tensor([3, 0, 4, 2], device=device),
        torch.tensor([2, 0, 3, 1], device=device),
    )
    check_both_ways(
        lambda fused, x, probs: (
            *moe.sort_chunks_by_idxs(x, sizes, order, probs, fused),
            moe.sort_chunks_by_idxs(x, sizes, order, None, fused)[0],
        ),
        torch.randn(9, 4, device=device),
        torch.rand(9, device=device),
    )


def test_the_options_are_accepted(moe):
    config = moe.TransformerConfig(
        num_layers=1,
        hidden_size=8,
        num_attention_heads=1,
        num_moe_experts=4,
        moe_permute_fusion=True,
        moe_router_fusion=True,
    )
    assert config.moe_permute_fusion
