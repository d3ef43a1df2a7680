"""What one rank checks of `ExpertParallel.expert_ffn`. `make` is as in ep_cases.py."""

from functools import partial

import pytest
import torch
from ffn_reference import adapted
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import moekit

EXPERTS, TOP_K, HIDDEN, WIDTH, MOST = 7, 3, 160, 32, 6
SIZES = {"num_experts": EXPERTS, "top_k": TOP_K, "hidden": HIDDEN, "max_tokens": MOST}
OF_TOKENS = "x", "ids", "weights", "shared"


def problem(ep, device, seed, dtype, counts=(MOST, 0, 4, 1, 3 * MOST + 1)):
    """All ranks' arguments together, and what each of them is cut by for this rank."""
    random = torch.Generator().manual_seed(seed)
    counts = [counts[(rank + seed) % len(counts)] for rank in range(ep.ranks)]
    tokens, mine = sum(counts), slice(sum(counts[: ep.rank]), sum(counts[: ep.rank + 1]))

    def normal(*shape):
        return (torch.randn(shape, generator=random) / 4).to(device, dtype)

    whole = {
        "x": normal(tokens, HIDDEN),
        "ids": torch.randint(-1, EXPERTS, (tokens, TOP_K), generator=random).to(device),
        "weights": normal(tokens, TOP_K).float(),
        "gate_up": normal(EXPERTS, 2 * WIDTH, HIDDEN),
        "down": normal(EXPERTS, HIDDEN, WIDTH),
    }
    if seed % 2:
        whole |= {"shared": normal(tokens, HIDDEN), "down_bias": normal(EXPERTS, HIDDEN)}
    if seed % 4 == 3:
        whole["gate_up"], whole["up"] = (half.clone() for half in whole["gate_up"].chunk(2, 1))
        whole["gate_up_bias"] = normal(EXPERTS, 2 * WIDTH)
    cuts = {name: mine if name in OF_TOKENS else ep.experts for name in whole}
    # Only mapped GPUs need to be told.
    pieces = max(1, -(-max(counts) // MOST)) if device == "cuda" else None
    return whole, cuts, pieces


class Casts(torch.overrides.TorchFunctionMode):
    def __init__(self):
        self.shapes = []

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function is torch.Tensor.to and arguments[1] == torch.bfloat16:
            self.shapes.append(arguments[0].shape)
        return function(*arguments, **options or {})


def shard(whole, cuts):
    return {name: tensor.detach()[cuts[name]] for name, tensor in whole.items()}


def experts_have_one_ranks_bits(make, device):
    with make(**SIZES, dtype=torch.float32, device=device) as ep:
        for seed in range(15):
            dtype = (torch.bfloat16, torch.float32, torch.float16)[seed % 3]
            whole, cuts, pieces = problem(ep, device, seed, dtype)
            mine = shard(whole, cuts)
            options = {"batch_invariant": True, "weights_on_input": seed % 5 == 4}
            scale_format = {2: "float32", 4: "ue8m0", 6: "ue8m0"}.get(seed % 7)
            if scale_format:
                whole["x"] = moekit.dequantize(*moekit.quantize(whole["x"], scale_format), dtype)
            for each in (whole, mine) if seed in (4, 8) else ():
                if len(each["down"]):
                    each["down"] = moekit.quantize_weights(each["down"], ("fp8", "int4")[seed // 8])
            out = mine["x"] if seed % 6 == 1 else None
            expected = moekit.expert_ffn(**whole, **options)[cuts["x"]]
            y = ep.expert_ffn(**mine, **options, pieces=pieces, scale_format=scale_format, out=out)
            assert torch.equal(y, expected) and (out is None or y is out), seed


def gradients_of(function, tensors, grad_y, **options):
    leaves = {name: t.requires_grad_() for name, t in tensors.items() if name != "ids"}
    found = torch.autograd.grad(function(**tensors, **options), list(leaves.values()), grad_y)
    return dict(zip(leaves, found, strict=True))


def factors_for(whole, seed):
    shapes = {"gate_up_a": (8, HIDDEN), "gate_up_b": (2 * WIDTH, 8)}
    shapes |= {"down_a": (3, WIDTH), "down_b": (HIDDEN, 3)}
    random, device = torch.Generator().manual_seed(seed), whole["x"].device
    return {
        n: torch.randn(EXPERTS, *s, generator=random).to(device) / 32 for n, s in shapes.items()
    }


def expert_gradients_are_one_ranks(make, device):
    def checkpointed(**arguments):
        return checkpoint(lambda: ep.expert_ffn(**arguments), use_reentrant=False)

    with make(**SIZES, dtype=torch.float32, device=device) as ep:
        for seed in range(10):
            whole, cuts, pieces = problem(ep, device, seed, torch.float32)
            mine, grad_y = shard(whole, cuts), whole["x"].flip(0)
            options = {"batch_invariant": True, "weights_on_input": seed % 5 == 4}
            scale_format = "float32" if seed in (2, 9) else None
            if scale_format:
                whole["x"] = moekit.dequantize(*moekit.quantize(whole["x"]), torch.float32)
            adapt = adapted if seed in (1, 3, 4) else lambda function: function
            if adapt is adapted:
                whole |= factors_for(whole, seed)
                cuts = dict.fromkeys(whole, ep.experts) | cuts
                mine = shard(whole, cuts)
            expected = gradients_of(adapt(moekit.expert_ffn), whole, grad_y, **options)
            options |= {"pieces": pieces, "scale_format": scale_format}
            function = checkpointed if seed == 5 else adapt(ep.expert_ffn)
            for name, ours in gradients_of(function, mine, grad_y[cuts["x"]], **options).items():
                # With weights on the input, each slot's term of x's gradient is rounded once more.
                is_exact = name in OF_TOKENS and not (name == "x" and options["weights_on_input"])
                exact = {"rtol": 0, "atol": 0} if is_exact else {}
                torch.testing.assert_close(ours, expected[name][cuts[name]], **exact)


def a_roomy_group_keeps_little_for_backward(make, device):
    sizes = SIZES | {"max_tokens": 3000}
    with make(**sizes, dtype=torch.float32, device=device) as ep:
        whole, cuts, _ = problem(ep, device, 0, torch.float32, counts=[5])
        grad_y, kept = whole["x"].flip(0), []
        expected = gradients_of(moekit.expert_ffn, whole, grad_y)
        with saved_tensors_hooks(lambda t: kept.append(t.numel()) or t, lambda t: t):
            found = gradients_of(ep.expert_ffn, shard(whole, cuts), grad_y[cuts["x"]])
        assert max(kept) <= whole["gate_up"].numel()
        for name, ours in found.items():
            torch.testing.assert_close(ours, expected[name][cuts[name]])


def experts_refuse_together(make, device):
    with make(**SIZES, dtype=torch.float32, device=device) as ep:
        is_wrong = ep.rank == 0
        whole, cuts, _ = problem(ep, device, 0, torch.float32, counts=[2])
        mine = shard(whole, cuts)
        expected = moekit.expert_ffn(**whole, batch_invariant=True)[cuts["x"]]
        halved = {name: mine[name].half() for name in ("x", "gate_up", "down")}
        more = {name: mine[name].repeat(2, 1, 1) for name in ("gate_up", "down")}
        mistakes = [
            (more, "gate_up: expected rank 0's"),
            ({"down": mine["down"].mT}, "down: expected shape"),
            ({"down_bias": mine["x"][:, :5]}, "down_bias: expected shape"),
            ({"expert_map": torch.arange(EXPERTS, device=device)}, "expert_map: expected none"),
            ({"activation": "gleu"}, "activation: expected"),
            ({"limits": 7}, "limits"),
            ({"ids": None}, "ids: expected"),
        ] + [(halved, "differs from rank . in the type of x")] * (ep.ranks > 1)
        for mistake, words in mistakes:
            is_told = not is_wrong and mistake is not halved
            with pytest.raises(
                (ValueError, TypeError), match="rank 0 refused" if is_told else words
            ):
                ep.expert_ffn(**mine | (mistake if is_wrong else {}))
                ep.check()
            assert torch.equal(ep.expert_ffn(**mine, batch_invariant=True), expected)


def a_later_piece_that_is_too_large(make, device):
    with make(**SIZES, dtype=torch.float32, device=device, max_rows=MOST) as ep:
        mine = shard(*problem(ep, device, 0, torch.float32, counts=[3 * MOST])[:2])
        mine["ids"].fill_(-1)[MOST : 2 * MOST] = 0
        y = torch.zeros_like(mine["x"])
        with pytest.raises(ValueError, match="rank 0 would receive"):
            ep.expert_ffn(**mine, out=y)
            ep.check()
        if device == "cuda" and ep.engine != "nccl":
            assert not y[:MOST].any() and y[MOST:].isnan().all()
        mine["ids"].fill_(-1)
        assert not ep.expert_ffn(**mine).any()


def a_refused_backward_pass_leaves_no_numbers(make, device):
    with make(**SIZES, dtype=torch.float32, device=device) as ep:
        mine = shard(*problem(ep, device, 3, torch.float32, counts=[4])[:2])
        leaves = [t.requires_grad_() for name, t in mine.items() if name not in ("ids", "shared")]
        y, found = ep.expert_ffn(**mine), []
        if ep.rank == 0:
            return ep.refuse()
        with pytest.raises(ValueError, match="rank 0 refused"):
            found = torch.autograd.grad(y.sum(), leaves)
            ep.check()
        assert all(gradient.isnan().all() for gradient in found)


def an_id_out_of_range(make, device):
    with make(**SIZES, dtype=torch.float32, device=device) as ep:
        whole, cuts, _ = problem(ep, device, 0, torch.float32, counts=[2 * MOST])
        expected = moekit.expert_ffn(**whole, batch_invariant=True)[cuts["x"]]
        for wrong in EXPERTS + 1, -2, 1 << 32:
            mine, spoiled = shard(whole, cuts), expected.clone()
            mine["ids"] = mine["ids"].clone()
            if ep.rank == 0:
                mine["ids"][MOST + 1, 2], spoiled[MOST + 1] = wrong, torch.nan
            if device == "cpu":
                words = "rank 0 refused" if ep.rank else f"got {wrong} at token {MOST + 1}, slot 2"
                with pytest.raises(ValueError, match=words):
                    ep.expert_ffn(**mine)
            else:
                y = ep.expert_ffn(**mine, batch_invariant=True)
                torch.testing.assert_close(y, spoiled, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(ep.expert_ffn(**shard(whole, cuts), batch_invariant=True), expected)


def an_id_out_of_range_in_dispatch(make, device):
    with make(**SIZES, dtype=torch.float32, device=device) as ep:
        x = torch.ones(MOST, HIDDEN, device=device, requires_grad=True)
        weights = torch.ones(MOST, TOP_K, device=device, requires_grad=True)
        ids, is_bad = torch.zeros_like(weights).long(), torch.zeros_like(weights).bool()
        if ep.rank == 0:
            ids[4, 2], is_bad[4, 2] = EXPERTS + 1, True
        if device == "cpu":
            words = "rank 0 refused" if ep.rank else f"got {EXPERTS + 1} at token 4, slot 2"
            with pytest.raises(ValueError, match=words):
                ep.dispatch(x, ids)
            return
        rows, handle = ep.dispatch(x, ids)
        y = ep.combine(rows, handle, weights)
        grad_x, grad_weights = torch.autograd.grad(y.sum(), (x, weights))
        assert handle.invalid == is_bad.sum() and torch.equal(grad_weights.isnan(), is_bad)
        for each in y, grad_x:
            assert each[is_bad.any(1)].isnan().all() and (each[~is_bad.any(1)] == TOP_K).all()


def a_small_batch_under_autocast_casts_no_experts(make, device):
    """Nor need the ranks agree on that: the last has a large batch, for the others to widen."""
    with make(**SIZES | {"max_tokens": 128}, dtype=torch.bfloat16, device=device) as ep:
        counts = [0] * (ep.ranks - 1) + [128]
        whole, cuts, _ = problem(ep, device, 3 * ep.ranks, torch.float32, counts)
        whole["ids"].clamp_(max=1)  # more rows than are widened at once
        for options in {}, {"weights_on_input": True}:
            expected = moekit.expert_ffn(**whole, **options)[cuts["x"]]
            mine, is_few = shard(whole, cuts), ep.experts and not len(expected)
            with torch.autocast(device, torch.bfloat16), Casts() as casts:
                y = ep.expert_ffn(**mine, **options)
            assert y.dtype == torch.bfloat16
            assert (y - expected).norm() <= 0.01 * expected.norm()  # five roundings to 8 bits
            if is_few and device == "cpu":
                assert all(len(shape) < 3 for shape in casts.shapes)


def gradients_do_not_decay_with_pieces(make, device, pieces, dtype, transposed=False):
    with make(**SIZES | {"max_tokens": 1024}, dtype=dtype, device=device) as ep:
        whole, cuts, _ = problem(ep, device, 3, dtype, counts=[1024])
        for name in ("gate_up", "up", "down") if transposed else ():
            whole[name] = whole[name].mT.contiguous()
        grad_y, mine = whole["x"] + 0.1, partial(shard, whole, cuts)
        exact = {name: t.float() if t.is_floating_point() else t for name, t in whole.items()}
        exact = gradients_of(moekit.expert_ffn, exact, grad_y.float(), transposed=transposed)

        def errors(count):
            options = {"pieces": count, "transposed": transposed}
            found = gradients_of(ep.expert_ffn, mine(), grad_y[cuts["x"]], **options)
            matrices = "gate_up", "up", "down"
            return torch.stack([(found[m] - exact[m][ep.experts]).norm() for m in matrices])

        assert (errors(pieces) <= 2 * errors(1)).all()


CASES = [
    experts_have_one_ranks_bits,
    expert_gradients_are_one_ranks,
    a_roomy_group_keeps_little_for_backward,
    experts_refuse_together,
    a_later_piece_that_is_too_large,
    a_refused_backward_pass_leaves_no_numbers,
    an_id_out_of_range,
    an_id_out_of_range_in_dispatch,
    a_small_batch_under_autocast_casts_no_experts,
]


def experts_compile(make, device, backend="aot_eager"):
    def two_layers(x, **rest):
        return ep.expert_ffn(ep.expert_ffn(x, **rest).sin(), **rest)

    with make(**SIZES, dtype=torch.float32) as ep:
        compiled = torch.compile(two_layers, fullgraph=True, dynamic=True, backend=backend)
        for seed in 1, 5:
            whole, cuts, pieces = problem(ep, device, seed, torch.float32, (4, 2 * MOST + 1, 5))
            grad_y = whole["x"][cuts["x"]]
            results = [
                gradients_of(function, shard(whole, cuts), grad_y, pieces=pieces)
                for function in (compiled, two_layers)
            ]
            torch.testing.assert_close(*results)
