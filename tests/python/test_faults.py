"""What the CPU refuses, a GPU cannot without a wait. There it must not pass for a result."""

import pytest
import torch
from ffn_reference import differentiate, problem

import moekit
from moekit.compat import transformer_engine as te


def has_nan(rows):
    """For each row, which must be NaN throughout or nowhere."""
    assert torch.equal(rows.isnan().all(-1), rows.isnan().any(-1))
    return rows.isnan().all(-1).tolist()


def in_steps(x, ids, weights, gate_up, down):
    plan = moekit.plan(moekit.drop(ids, len(down), ids.numel()), len(down))
    rows = moekit.experts(moekit.permute(x, plan), plan.offsets, gate_up, down)
    return moekit.combine(rows, plan, weights)


@pytest.mark.parametrize("function", [moekit.expert_ffn, in_steps])
@pytest.mark.parametrize("tokens", [1, 40])
def test_an_id_out_of_range_is_refused_or_makes_its_token_nan(device, function, tokens):
    given = problem(device, tokens, 64, 32, torch.bfloat16)
    given["ids"][-1, 1] = -1
    good = differentiate(function, given)
    given["ids"][-1, 1] = 6
    if device == "cpu":
        with pytest.raises(ValueError, match="ids: expected ids from -1 to 5, got 6"):
            function(**given)
        return
    bad = differentiate(function, given)
    assert has_nan(function(**given))[-1] and bad["weights"][-1, 1].isnan()
    assert has_nan(bad["y"])[-1] and has_nan(bad["x"])[-1]
    assert all(torch.equal(bad[name][:-1], good[name][:-1]) for name in ("y", "x", "weights"))


def test_a_bad_entry_of_the_map_makes_the_tokens_that_use_it_nan(gpu):
    given = problem(gpu, 40, 64, 32, torch.bfloat16)
    y = moekit.expert_ffn(**given, expert_map=torch.tensor([0, -1, 77, 3, 4], device=gpu))
    assert has_nan(y) == (given["ids"] == 2).any(-1).tolist()


def test_an_id_out_of_range_reaches_the_weights_the_loss_and_the_bias(gpu):
    logits = torch.randn(3, 8, device=gpu, requires_grad=True)
    given = torch.tensor([[0, 1], [2, 9], [4, 5]], device=gpu)
    ids, weights = moekit.route(logits, 2, ids=given)
    (grad,) = torch.autograd.grad(weights, logits, torch.ones_like(weights))
    assert has_nan(weights) == has_nan(grad) == [False, True, False]
    assert moekit.balance_loss(logits, ids).isnan()
    of_two_ranks = 2 * moekit.count(ids, 8)
    assert moekit.balance_bias(torch.zeros(8, device=gpu), of_two_ranks).isnan().all()


def test_offsets_that_fall_make_every_output_nan(gpu):
    given = problem(gpu, 40, 64, 32, torch.bfloat16)
    offsets = torch.tensor([0, 10, 30, 20, 40, 40], device=gpu)
    arguments = {"rows": given["x"], "gate_up": given["gate_up"], "down": given["down"]}
    for name, found in differentiate(moekit.experts, arguments | {"offsets": offsets}).items():
        assert found.isnan().all(), name


def test_too_few_rows_for_a_mask_lose_tokens_loudly(gpu):
    x, mask = torch.ones(3, 8, device=gpu), torch.eye(3, dtype=torch.int32, device=gpu)
    y = te.moe_unpermute(*te.moe_permute(x, mask, 2))
    assert has_nan(y) == [False, False, True] and torch.equal(y[:2], x[:2])


def test_too_few_rows_for_indices_drop_slots(device):
    x, ids = torch.ones(3, 8, device=device), torch.arange(3, device=device).int()[:, None]
    rows, row_id_map = te.moe_permute(x, ids, 2, map_type="index")
    y = te.moe_unpermute(rows, row_id_map, torch.ones(3, 1, device=device), map_type="index")
    assert y[:, 0].tolist() == [1, 1, 0]
