"""The references follow TransformerEngine's documented behaviour, in float64 and plain loops."""

import contextlib

import pytest
import torch
from torch.testing import assert_close

from moekit.compat import _te_permutation
from moekit.compat import transformer_engine as te

SCORES = {
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda z: torch.nn.functional.softplus(z).sqrt(),
}


def check(ours, reference, *leaves, **tolerance):
    """Compares the outputs, and the gradients of a random weighting of them."""
    results = []
    for function, dtype in (ours, None), (reference, torch.float64):
        inputs = [leaf.detach().to(dtype).requires_grad_() for leaf in leaves]
        outputs = function(*inputs)
        random = torch.Generator().manual_seed(1)
        loss = sum(
            (o * torch.randint(-3, 4, o.shape, generator=random).to(o)).sum()
            for o in outputs
            if o.is_floating_point()
        )
        results.append([*outputs, *torch.autograd.grad(loss, inputs)])
    assert_close(*results, check_dtype=False, **{"atol": 1e-5, "rtol": 1e-5} | tolerance)
    return results[0]


def reference_router(z, k, pre, groups, group_topk, scale, function, bias):
    a = SCORES[function](z) if function != "softmax" else z.softmax(-1) if pre else z
    keys = (a if bias is None else a + bias).detach()
    if group_topk:
        grouped = keys.unflatten(-1, (groups, -1))
        best = grouped.topk(k // group_topk).values.sum(-1).topk(group_topk).indices
        shut = torch.ones_like(grouped[..., 0], dtype=torch.bool).scatter(-1, best, False)
        keys = grouped.masked_fill(shut[..., None], -torch.inf).flatten(-2)
    ids = keys.topk(k).indices
    w = a.gather(-1, ids)
    if function == "softmax":
        w = w if pre else w.softmax(-1)
    elif k > 1:
        w = w / (w.sum(-1, keepdim=True) + 1e-20)
    zeros = torch.zeros_like(z)
    return zeros.scatter(-1, ids, w * (scale or 1)), zeros.bool().scatter(-1, ids, True)


@pytest.mark.parametrize("groups", [(None, None), (4, 1), (8, 2), (8, 4), (8, 8)])
@pytest.mark.parametrize(
    ("function", "pre"),
    [("softmax", True), ("softmax", False), ("sigmoid", False), ("sqrtsoftplus", True)],
)
def test_router(device, function, pre, groups):
    bias = None if function == "softmax" else 0.1 * torch.randn(64, device=device)
    for k, scale in (8, 2.5), (groups[1] or 1, None):
        options = k, pre, *groups, scale, function, bias
        check(
            lambda z, o=options: te.fused_topk_with_score_function(z, *o),
            lambda z, o=options: reference_router(z, *o),
            torch.randn(3, 7, 64, device=device),
        )


def test_map_formats(device):
    z = torch.randn(5, 13, device=device).bfloat16()
    options = z, 3, False, None, None, None, "sigmoid", None
    probs, mask = te.fused_topk_with_score_function(*options)
    assert probs.dtype == z.dtype and torch.equal(probs != 0, mask)
    for name in te.RoutingMapFormat.BITMAP_U8, "bitmap_u8", 1:
        bits = te.fused_topk_with_score_function(*options, name)[1]
        assert bits.dtype == torch.uint8 and bits.shape == (5, 2)
        assert torch.equal(
            torch.stack([bits[:, e // 8] >> e % 8 & 1 for e in range(13)], 1).bool(), mask
        )
    ids = torch.empty(5, 3, dtype=torch.int16, device=device)
    assert te.fused_topk_with_score_function(*options, topk_indices=ids)[1] is ids
    assert torch.equal(ids.long(), z.sort(descending=True, stable=True).indices[:, :3])


@pytest.mark.parametrize("function", ["softmax", *SCORES])
def test_auxiliary_loss(device, function):
    counts = torch.randint(9, (12,), device=device)

    def ours(z):
        mask, scores = te.fused_compute_score_for_moe_aux_loss(z, 2, function)
        return mask, scores, te.fused_moe_aux_loss(scores, counts, torch.tensor(10), 12, 2, 0.3)

    def reference(z):
        a = z.exp() if function == "softmax" else SCORES[function](z)
        scores = a / a.sum(-1, keepdim=True)
        return (
            scores >= scores.topk(2).values[:, 1:],
            scores,
            12 * 0.3 / (2 * 100) * (scores * counts).sum(),
        )

    check(ours, reference, torch.randn(10, 12, device=device))


def routed(device, tokens, experts):
    mask = torch.rand(tokens, experts, device=device) < 0.4
    mask[0], mask[1] = True, False
    return torch.randn(tokens, 9, device=device), torch.rand(tokens, experts, device=device), mask


@pytest.mark.parametrize("experts", [1, 5, 300])
@pytest.mark.parametrize("align", [None, 1, 16])
def test_mask_maps(device, experts, align):
    x, probs, mask = routed(device, 6, experts)
    counts, places = mask.sum(0), []
    for e in range(experts):
        places += [(t, e) for t in range(6) if mask[t, e]]
        places += [None] * (-len(places) % (align or 1))

    def ours(x, probs):
        if align:
            rows, row_probs, row_map, pad_offsets, targets = te.moe_permute_and_pad_with_probs(
                x, probs, mask, counts, align
            )
            padding = -counts % align
            assert torch.equal(targets, counts + padding)
            assert (
                pad_offsets is None
                if align == 1
                else torch.equal(pad_offsets, padding.cumsum(0) - padding)
            )
        else:
            rows, row_probs, row_map = te.moe_permute_with_probs(x, probs, mask.int(), len(places))
            assert torch.equal(rows, te.moe_permute(x, mask, counts.sum())[0])
        return (
            rows,
            row_probs,
            te.moe_unpermute(rows.cos(), row_map, probs, x.shape),
            te.moe_unpermute(rows, row_map, restore_shape=x.shape),
        )

    def reference(x, probs):
        rows = torch.stack([x[p[0]] if p else x[0] * 0 for p in places])
        row_probs = torch.stack([probs[p] if p else probs[0, 0] * 0 for p in places])
        return (
            rows,
            row_probs,
            x.cos() * (probs * mask).sum(1, keepdim=True),
            x * mask.sum(1, keepdim=True),
        )

    check(ours, reference, x, probs, atol=2e-4)


def test_zero_probabilities_and_spare_rows(device):
    x = torch.tensor([[1.0], [2.0]], device=device, requires_grad=True)
    probs = torch.tensor([[0.0, 0.5], [0.25, 0.0]], device=device)
    mask = torch.tensor([[True, True], [True, False]], device=device)
    rows, row_probs, row_map = te.moe_permute_with_probs(x, probs, mask, 5)
    assert rows.flatten().tolist() == [0, 2, 1, 0, 0] and row_probs.tolist() == [0, 0.25, 0.5, 0, 0]
    assert torch.autograd.grad(rows.sum(), x)[0].tolist() == [[2], [1]]
    assert te.moe_unpermute(rows + 1, row_map).tolist() == [[3], [3]]
    nothing, row_map = te.moe_permute(x, mask & False, 0)
    assert te.moe_unpermute(nothing, row_map, probs, x.shape).tolist() == [[0], [0]]
    nothing, row_map = te.moe_permute(x[:0], mask[:0], 3)
    assert nothing.shape == te.moe_unpermute(nothing, row_map).shape == (0, 1)


@pytest.mark.parametrize("kept", [0, 11])
def test_index_maps(device, kept):
    ids = torch.randint(-1, 5, (6, 3), device=device).int()
    order = sorted(range(18), key=lambda slot: int(ids.flatten()[slot]) % 2**32)[: kept or 18]
    survives = torch.tensor([slot in order for slot in range(18)], device=device).view(6, 3)

    def ours(x, probs):
        rows, row_map = te.moe_permute(x, ids, kept, map_type="index")
        return (
            rows,
            te.moe_unpermute(rows.cos(), row_map, probs, map_type="index"),
            te.moe_unpermute(rows, row_map, map_type="index"),
        )

    def reference(x, probs):
        return (
            x[[slot // 3 for slot in order]],
            x.cos() * (probs * survives).sum(1, keepdim=True),
            (survives.T[..., None] * x).flatten(0, 1),
        )

    check(ours, reference, torch.randn(6, 9, device=device), torch.rand(6, 3, device=device))


def test_chunks(device):
    sizes, order = [2, 0, 3, 1], [3, 0, 2, 1]
    given = torch.tensor(sizes, device=device), torch.tensor(order, device=device).int()

    def reorder(tensor):
        chunks = tensor.split([*sizes, 2])
        return torch.cat([chunks[i] for i in [*order, 4]])

    check(
        lambda x, p: (
            *te.moe_sort_chunks_by_index_with_probs(x, p, *given),
            te.moe_sort_chunks_by_index(x, *given),
        ),
        lambda x, p: (reorder(x), reorder(p), reorder(x)),
        torch.randn(8, 5, device=device),
        torch.rand(8, device=device),
    )


def test_a_layer_compiles_whole(device):
    def layer(x, z):
        probs, mask = te.fused_topk_with_score_function(
            z, 2, False, None, None, None, "softmax", None
        )
        rows, row_probs, row_map = te.moe_permute_with_probs(x, probs, mask, 12)
        return (te.moe_unpermute(rows * row_probs[:, None], row_map, restore_shape=x.shape),)

    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    check(
        compiled,
        lambda x, z: (x + 0 * z.sum(),),
        torch.randn(6, 4, device=device),
        torch.randn(6, 8, device=device),
    )


@contextlib.contextmanager
def never_waiting(device):
    set_mode = torch.cuda.set_sync_debug_mode if device == "cuda" else lambda mode: None
    set_mode("error")
    try:
        yield
    finally:
        set_mode("default")


@pytest.mark.parametrize("room", [0, 1, 9])
@pytest.mark.parametrize("weighted", [False, True])
def test_a_token_without_room_for_its_rows_is_nan(device, monkeypatch, room, weighted):
    x, probs, mask = routed(device, 12, 5)
    if device == "cpu":
        with pytest.raises(ValueError, match=f"there is room for {room}"):
            te.moe_permute(x, mask, room)
        monkeypatch.setattr(_te_permutation, "_can_look", lambda _: False)  # as when compiled
    places = mask.T.flatten().cumsum(0).view(5, 12).T  # by expert, then by token, from 1
    lost = (mask & (places > room)).any(1)
    x.requires_grad_()
    with never_waiting(device):
        if weighted:
            rows, _, row_id_map = te.moe_permute_with_probs(x, probs, mask, room)
        else:
            rows, row_id_map = te.moe_permute(x, mask, room)
        y = te.moe_unpermute(rows, row_id_map, probs if weighted else None, x.shape)
    (gradient,) = torch.autograd.grad(y, x, torch.ones_like(y))
    factor = (mask * probs if weighted else mask).sum(1, keepdim=True).float()
    factor[lost] = torch.nan
    assert lost.any() and not lost.all()
    assert_close([y, gradient], [x * factor, factor.expand_as(x)], equal_nan=True)


@pytest.mark.parametrize("room", [0, 5])
def test_an_index_that_is_too_large(device, room):
    x, ids = torch.ones(4, 9, device=device), torch.arange(8, device=device).int().view(4, 2)
    ids[1, 0] = 4095
    if device == "cpu":
        with pytest.raises(ValueError, match="expected ids below 4095, got 4095"):
            te.moe_permute(x, ids, room, map_type="index")
        return
    with never_waiting(device):
        rows, row_id_map = te.moe_permute(x, ids, room, map_type="index")
        y = te.moe_unpermute(rows, row_id_map, torch.ones_like(x[:, :2]), map_type="index")
    # Five rows are a way to drop the last token's slots.
    assert_close(y[:, 0].cpu(), torch.tensor([2, torch.nan, 2, 0 if room else 2]), equal_nan=True)


def test_refusals():
    class QuantizedTensor(torch.Tensor):
        pass

    x, probs, mask = routed("cpu", 4, 6)
    router, row_map = te.fused_topk_with_score_function, te.moe_permute(x, mask, 30)[1]
    for error, words, call in [
        (
            NotImplementedError,
            "quantile",
            lambda: router(probs, 2, False, 0, 0, 1, "sigmoid", None, qb_histogram=x),
        ),
        (
            NotImplementedError,
            "no QuantizedTensor",
            lambda: te.moe_permute(x.as_subclass(QuantizedTensor), mask, 30),
        ),
        (
            ValueError,
            "got float64",
            lambda: router(probs.double(), 2, False, 0, 0, 1, "sigmoid", None),
        ),
        (ValueError, "expert_bias", lambda: router(probs, 2, False, 0, 0, 1, "softmax", probs[0])),
        (ValueError, "group_topk", lambda: router(probs, 3, False, 3, 2, 1, "sigmoid", None)),
        (ValueError, "num_groups", lambda: router(probs, 2, False, 4, 2, 1, "sigmoid", None)),
        (ValueError, "score_function", lambda: router(probs, 2, False, 0, 0, 1, "tanh", None)),
        (ValueError, "room for 3", lambda: te.moe_permute(x, mask, 3)),
        (ValueError, "map_type", lambda: te.moe_permute(x, mask, 30, map_type="dense")),
        (ValueError, "num_out_tokens", lambda: te.moe_permute(x, mask.int(), -1, map_type="index")),
        (
            ValueError,
            "tokens_per_expert",
            lambda: te.moe_permute_and_pad_with_probs(x, probs, mask, mask.sum(0) + 1, 8),
        ),
        (
            ValueError,
            "merging_probs is given",
            lambda: te.moe_unpermute(x, row_map, probs, probs=probs),
        ),
        (ValueError, "row_id_map", lambda: te.moe_unpermute(x, mask.int())),
        (
            ValueError,
            "sum of sizes",
            lambda: te.moe_sort_chunks_by_index(x, torch.tensor([3, 3]), torch.tensor([1, 0])),
        ),
    ]:
        with pytest.raises(error, match=words):
            call()


@pytest.mark.parametrize("map_type", ["mask", "index"])
def test_a_token_whose_row_is_missing_gets_nan(device, map_type):
    x, ids = torch.ones(3, 8, device=device), torch.tensor([[0], [2], [1]], device=device).int()
    routes = ids == torch.arange(3, device=device) if map_type == "mask" else ids
    rows, row_id_map = te.moe_permute(x, routes, 3, map_type=map_type)
    y = te.moe_unpermute(rows[:2], row_id_map, map_type=map_type)
    assert y[1].isnan().all() and (y[::2] == 1).all()
