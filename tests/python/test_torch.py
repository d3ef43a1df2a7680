"""Gradients against float64 autograd, and PyTorch's machinery around them."""

import subprocess
import sys

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import moekit
from moekit._core.gradients import RULES
from moekit._core.table import OPERATIONS
from moekit.compat import paddle
from moekit.compat import transformer_engine as te

SCORES = {
    "softmax": lambda z: z.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrt_softplus": lambda z: functional.softplus(z).sqrt(),
}


def leaves(device, *shapes):
    return [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]


def assert_like_float64(ours, reference, inputs):
    wide = [tensor.detach().double().requires_grad_() for tensor in inputs]
    got, expected = ours(*inputs), reference(*wide)
    grad = torch.randn_like(got)
    assert_close(
        (got, *torch.autograd.grad(got, inputs, grad)),
        (expected, *torch.autograd.grad(expected, wide, grad.double())),
        check_dtype=False,
        rtol=1e-5,
        atol=1e-5,
    )


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("choice", ["plain", "grouped", "given", "masked"])
def test_route(device, score, normalize, choice):
    options = (
        dict(score=score, normalize=normalize, scale=2.5)
        | {
            "plain": {},
            "grouped": dict(
                bias=torch.randn(12, device=device), groups=3, top_groups=2, epsilon=1e-20
            ),
            "given": dict(ids=torch.randint(-1, 13, (2, 7, 3), device=device)),
            "masked": dict(mask=torch.randint(2, (2, 7), device=device)),
        }[choice]
    )
    inputs = leaves(device, (2, 7, 12))
    ids = moekit.route(inputs[0], 3, **options)[0].long()

    def reference(logits):
        weights = SCORES[score](logits).gather(-1, ids.clamp(min=0)) * (ids >= 0)
        return 2.5 * (weights / (weights.sum(-1, keepdim=True) + 1e-100) if normalize else weights)

    assert_like_float64(lambda logits: moekit.route(logits, 3, **options)[1], reference, inputs)


@pytest.mark.parametrize("weighted", [True, False])
def test_permute_and_combine(device, weighted):
    ids = torch.randint(-1, 6, (2, 7, 3), device=device)
    plan = moekit.plan(ids, 5, align=4, capacity=6)
    factors = torch.arange(1.0, 6, device=device)

    def ours(x, weights):
        rows = moekit.permute(x, plan).sin() * factors[plan.row_experts(), None]
        return (
            moekit.combine(rows, plan, weights)
            if weighted
            else moekit.combine(rows, plan) * weights.sum()
        )

    def reference(x, weights):
        slots = factors[ids % 5] * (plan.rows >= 0) * (weights if weighted else weights.sum())
        return x.sin() * slots.sum(-1, keepdim=True)

    assert_like_float64(ours, reference, leaves(device, (2, 7, 9), (2, 7, 3)))


ACTIVATIONS = [
    (dict(), lambda g, u: functional.silu(g) * u),
    (dict(activation="geglu"), lambda g, u: functional.gelu(g) * u),
    (dict(activation="geglu_tanh"), lambda g, u: functional.gelu(g, approximate="tanh") * u),
    (dict(limit=1.0), lambda g, u: functional.silu(g.clamp(max=1)) * u.clamp(-1, 1)),
    (
        dict(limit=1.0, alpha=1.702, up_offset=1.0, interleaved=True),
        lambda g, u: g.clamp(max=1) * (1.702 * g.clamp(max=1)).sigmoid() * (u.clamp(-1, 1) + 1),
    ),
    (dict(activation="relu2"), lambda g, u: torch.cat([g, u], -1).relu().square()),
    (dict(activation="relu"), lambda g, u: torch.cat([g, u], -1).relu()),
    (dict(activation="silu"), lambda g, u: functional.silu(torch.cat([g, u], -1))),
    (dict(activation="gelu"), lambda g, u: functional.gelu(torch.cat([g, u], -1))),
    (
        dict(activation="gelu_tanh"),
        lambda g, u: functional.gelu(torch.cat([g, u], -1), approximate="tanh"),
    ),
]


@pytest.mark.parametrize(("options", "formula"), ACTIVATIONS)
def test_activate(device, options, formula):
    def reference(x, weights):
        halves = (x[..., 0::2], x[..., 1::2]) if "interleaved" in options else x.chunk(2, -1)
        return formula(*halves) * weights[..., None]

    assert_like_float64(
        lambda x, weights: moekit.activate(x, weights=weights, **options),
        reference,
        leaves(device, (2, 5, 18), (2, 5)),
    )


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("scope", ["batch", "sequence", "all ranks"])
def test_losses(device, score, scope):
    ids, mask = torch.randint(6, (3, 8, 2), device=device), torch.rand(3, 8, device=device) < 0.7
    counts = (functional.one_hot(ids, 6).sum(2) * mask[..., None]).sum(1)
    everyone = counts.sum(0) + torch.arange(6, device=device)

    def ours(logits):
        source = dict(counts=everyone) if scope == "all ranks" else dict(ids=ids.flatten(0, 1))
        balance = moekit.balance_loss(
            logits, score=score, mask=mask, per_sequence=scope == "sequence", **source
        )
        return 100 * balance + moekit.z_loss(logits, mask=mask)

    def reference(logits):
        shares = functional.normalize(SCORES[score](logits), p=1, dim=-1)
        means = (
            (shares * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
            if scope == "sequence"
            else shares[mask].mean(0)
        )
        load = {"batch": counts.sum(0), "sequence": counts, "all ranks": everyone}[scope].double()
        return (
            600 * (means * load / load.sum(-1, keepdim=True)).sum(-1).mean()
            + logits[mask].logsumexp(-1).square().mean()
        )

    assert_like_float64(ours, reference, leaves(device, (3, 8, 6)))


def test_padding_gets_zero_gradients(device):
    plan = moekit.plan(torch.tensor([[0], [2], [2], [2]], device=device), 3, align=4)
    rows = torch.where(plan.slots[:, None] < 0, torch.nan, torch.ones(5, device=device))
    out = torch.full_like(rows, torch.nan), torch.full((4, 1), torch.nan, device=device)
    moekit.combine_backward(
        torch.ones(4, 5, device=device), rows, plan, torch.ones(4, 1, device=device), out=out
    )
    assert torch.equal(out[0], rows.nan_to_num(0))
    assert out[1].tolist() == [[5]] * 4


def test_counts_and_bias_stay_exact_beside_bfloat16(device):
    ids = torch.tensor([0] * 1001 + [1] * 999, device=device)[:, None]
    counts, bias = moekit.count(ids, 2), torch.ones(2, device=device)
    assert counts.tolist() == [1001, 999]
    assert moekit.balance_bias(bias, counts, 2**-12, out=bias) is bias
    assert bias.tolist() == [1 - 2**-12, 1 + 2**-12]


def test_gates(device):
    def tensor(values, **options):
        return torch.tensor(values, device=device, **options)

    ids, weights = (
        tensor([[0, 1], [0, 1], [0, 2]]),
        tensor([[0.1, 0.25], [0.7, 0.2], [0.7, 0.3]], requires_grad=True),
    )
    assert moekit.random_routing(ids, weights, tensor([0.5, 0.5, 0.5])).tolist() == [
        [0, 1],
        [0, -1],
        [0, 2],
    ]
    assert moekit.drop(ids, 3, 1).tolist() == [[0, 1], [-1, -1], [-1, 2]]
    assert moekit.drop(ids, 3, 1, weights).tolist() == [[-1, 1], [0, -1], [-1, 2]]
    assert moekit.drop(ids, 3, tensor([2, 0, 1])).tolist() == [[0, -1], [0, -1], [-1, 2]]
    assert moekit.share_capacity(tensor([[3, 1], [3, 1]]), tensor([4, 9])).tolist() == [
        [3, 1],
        [1, 1],
    ]


def test_fp8_stops_gradients_but_weights_keep_theirs(device):
    x, logits = leaves(device, (5, 130), (5, 4))
    _, weights, plan, rows = moekit.route_permute(
        x, logits, 2, normalize=False, scale_format="float32"
    )
    assert not any(part.requires_grad for part in (*rows, *moekit.quantize(x)))
    (got,) = torch.autograd.grad(
        moekit.combine(rows, plan, weights, dtype=torch.float32).sum(), weights
    )
    assert_close(got, moekit.dequantize(*rows, torch.float32).sum(1)[plan.rows])


def test_misuse_of_autograd_is_an_error():
    (logits,) = leaves("cpu", (3, 4))
    with pytest.raises(ValueError, match="out: cannot be used with tensors that need gradients"):
        moekit.activate(logits, out=torch.empty(3, 2))
    (grad,) = torch.autograd.grad(moekit.z_loss(logits), logits, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivatives"):
        grad.sum().backward()
    saved = torch.ones(3, 4)
    product = logits * saved
    moekit.activate(logits.detach(), "relu2", out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def layer(x, router):
    logits = x @ router
    ids, weights, plan, rows = moekit.route_permute(x, logits, 2, align=4, score="sigmoid")
    rows = moekit.activate(torch.cat([rows, rows.cos()], -1))
    y = moekit.combine(rows + moekit.permute(x, moekit.plan(ids, 8, align=4)), plan, weights)
    return y.float().square().mean() + moekit.balance_loss(logits, ids) + moekit.z_loss(logits)


def results(function, inputs):
    loss = function(*inputs)
    return loss.detach(), *torch.autograd.grad(loss, inputs)


def test_nothing_dense_is_saved_beyond_the_logits():
    (logits,), saved = leaves("cpu", (50, 64)), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor
    ):
        moekit.balance_loss(logits, moekit.route(logits, 2, normalize=False)[0])
    assert {tensor.data_ptr() for tensor in saved if tensor.numel() > 100} == {logits.data_ptr()}


def test_compiles_whole_with_dynamic_sizes(device):
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for tokens in (33, 300, 3):
        inputs = leaves(device, (tokens, 16), (16, 8))
        assert_close(results(compiled, inputs), results(layer, inputs), rtol=1e-4, atol=1e-5)


def test_the_first_call_may_be_a_compiled_one():
    code = """
import moekit, torch
best = torch.compile(lambda z: moekit.route(z, 1)[0], fullgraph=True, backend="aot_eager")
print(best(torch.eye(2)).tolist())
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "[[0], [1]]\n", done.stderr


@pytest.mark.parametrize("compiled", [False, True])
def test_activation_checkpointing_and_autocast(device, compiled):
    def checkpointed(*inputs):
        return checkpoint(layer, *inputs, use_reentrant=False)

    inputs = leaves(device, (40, 16), (16, 8))
    function = (
        torch.compile(checkpointed, fullgraph=True, backend="aot_eager")
        if compiled
        else checkpointed
    )
    autocast = torch.autocast(device, torch.bfloat16)
    assert_close(
        results(autocast(function), inputs), results(autocast(layer), inputs), rtol=1e-2, atol=1e-3
    )


def test_opcheck_on_every_operation(device):
    calls = {}

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.namespace == "moekit":
                calls[function] = args
            return function(*args, **kwargs or {})

    x, router = leaves(device, (6, 16), (16, 8))
    with Spy():
        results(layer, (x, router))
        ids, weights = moekit.route(x @ router, 2)
        moekit.plan(ids, 8, align=4, capacity=3).block_experts(4)
        moekit.dequantize(*moekit.quantize(x, column_major=True))
        moekit.balance_bias(router[0], moekit.count(ids, 8))
        moekit.drop(moekit.random_routing(ids, weights, x[:, 0]), 8, 1, weights)
        moekit.share_capacity(ids, ids[0])
        moekit.quantize_weights(x.detach().view(1, 3, 32), "int4", zero_points=True).dequantize()
        gate_up, down = leaves(device, (8, 8, 16), (8, 4, 16))
        offsets = torch.tensor([0, 1, 1, 2, 2, 2, 4, 5, 5], device=device)
        y = moekit.expert_ffn(x, ids, weights.detach(), gate_up, down.mT)
        y = moekit.grouped_mm(moekit.experts(y, offsets, gate_up, down.mT), gate_up, offsets)
        y.sum().backward()
        te.moe_sort_chunks_by_index(x, torch.tensor([2, 4]), torch.tensor([1, 0]))
        paddle.fused_act_dequant(*paddle.fused_weighted_swiglu_act_quant(x.detach()))
        paddle.fp8_quant_blockwise(x.detach())
        rows, row_map, probs, _ = paddle.moe_permute(
            x, None, ids, weights, 8, [], 1, override_buffer_size=12
        )
        paddle.moe_unpermute(rows, row_map, ids, probs, 6, 8)
        te.fused_topk_with_score_function(x, 2, False, None, None, None, "softmax", None)
    assert {function._opname for function in calls} == {
        name for name, operation in OPERATIONS.items() if operation.has_operator
    }
    for function, args in calls.items():
        differentiable = (
            function._opname in RULES or not OPERATIONS[function._opname].differentiable
        )
        args = [
            a.detach().requires_grad_(differentiable and a.dtype == torch.float32)
            if torch.is_tensor(a)
            else a
            for a in args
        ]
        if function._opname.startswith("dequantize"):  # opcheck cannot compare FP8 inputs
            args[0] = args[0].view(torch.uint8)
        assert set(torch.library.opcheck(function, args).values()) == {"SUCCESS"}


@pytest.mark.parametrize("tokens", [1, 4096])
def test_forward_and_backward_replay_from_a_graph(gpu, tokens):
    inputs = leaves(gpu, (tokens, 64), (64, 8))
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        results(layer, inputs)
    with torch.cuda.graph(graph, stream=side):
        captured = results(layer, inputs)
    other_inputs = leaves(gpu, (4096, 64), (64, 8))
    other = results(layer, other_inputs)
    inputs[0].detach().normal_()
    graph.replay()
    assert_close(captured, results(layer, inputs), rtol=0, atol=0)
    assert_close(other, results(layer, other_inputs), rtol=0, atol=0)


@pytest.mark.parametrize("tokens", [4, 5000])
def test_work_is_queued_on_the_current_stream(gpu, tokens):
    ids = torch.zeros(tokens, 2, dtype=torch.int32, device=gpu)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        ids.fill_(3)
        assert moekit.plan(ids, 4).counts.tolist() == [0, 0, 0, 2 * tokens]


def test_the_first_call_may_be_captured(gpu):
    code = """
import moekit, torch
ids, graph = torch.ones(4000, 1, dtype=torch.int32, device="cuda"), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    plan = moekit.plan(ids, 2)
graph.replay()
print(plan.counts.tolist())
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "[0, 4000]\n", done.stderr


def test_memory_grows_no_faster_than_the_tokens(gpu):
    def peak(tokens):
        x, logits = leaves(gpu, (tokens, 256), (tokens, 128))
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        _, weights, plan, rows = moekit.route_permute(x, logits, 8)
        moekit.combine(rows, plan, weights).backward(x)
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before

    assert peak(10_000) <= 10.1 * peak(1000)


def test_a_chain_of_overlapping_launches_repeats_exactly(gpu):
    """Each kernel starts early and reuses memory that the ones before it are still reading."""
    x, logits = torch.randn(3000, 256), torch.randn(3000, 64)

    def chain(x, logits):
        for _ in range(40):
            _, weights, plan, rows = moekit.route_permute(x, logits, 4)
            x = moekit.combine(rows, plan, weights)
            logits = moekit.combine(moekit.permute(logits, plan).flip(0), plan)
            logits = moekit.dequantize(*moekit.quantize(logits), torch.float32) * 0.5
        return x, logits

    expected, inputs, graph = chain(x, logits), (x.to(gpu), logits.to(gpu)), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = chain(*inputs)
    for _ in range(20):
        graph.replay()
        assert_close(got, expected, rtol=0, atol=0, check_device=False)
