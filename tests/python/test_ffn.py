import numpy as np
import pytest
import torch
from torch.nn.functional import gelu, relu, silu

import moekit

ACTIVATIONS = {
    "swiglu": lambda h: silu(h.chunk(2, -1)[0]) * h.chunk(2, -1)[1],
    "geglu": lambda h: gelu(h.chunk(2, -1)[0]) * h.chunk(2, -1)[1],
    "relu2": lambda h: relu(h).square(),
}


def reference(x, ids, weights, gate_up, down, gate_up_bias, down_bias, shared, activation="swiglu"):
    """Every expert on every token, with a dense matrix of weights."""
    h = torch.einsum("...h,enh->...en", x, gate_up) + gate_up_bias
    y = torch.einsum("...ei,ehi->...eh", ACTIVATIONS[activation](h), down) + down_bias
    chosen = ids[..., None] == torch.arange(len(down), device=x.device)
    return shared + ((chosen * weights[..., None]).sum(-2)[..., None] * y).sum(-2)


def problem(device, tokens, hidden, width, gated=True, experts=5):
    outputs = width * (1 + gated)
    shapes = [
        (2, tokens, hidden),
        (2, tokens, 3),
        (experts, outputs, hidden),
        (experts, hidden, width),
        (experts, outputs),
        (experts, hidden),
        (2, tokens, hidden),
    ]
    values = [
        torch.randn(shape, device=device) * (shape[-1] ** -0.5 if i in (2, 3) else 1)
        for i, shape in enumerate(shapes)
    ]
    return torch.randint(-1, experts - 1, (2, tokens, 3), device=device), values


def assert_near(got, expected, dtype):
    for ours, theirs in zip(got, expected, strict=True):
        assert ours.shape == theirs.shape
        assert (ours - theirs).norm() <= (3 * torch.finfo(dtype).eps + 1e-6) * theirs.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("tokens", "hidden", "width", "activation", "transposed"),
    [
        (9, 13, 7, "swiglu", False),
        (150, 64, 48, "geglu", True),
        (20, 32, 16, "relu2", False),
        (0, 8, 8, "swiglu", False),
    ],
)
def test_output_and_gradients(device, dtype, tokens, hidden, width, activation, transposed):
    ids, values = problem(device, tokens, hidden, width, activation != "relu2")
    leaves = [value.to(dtype).requires_grad_() for value in values]
    exact = [leaf.detach().double().requires_grad_() for leaf in leaves]
    x, weights, gate_up, down, gate_up_bias, down_bias, shared = leaves
    matrices = [m.mT.contiguous() if transposed else m for m in (gate_up, down)]
    y = moekit.expert_ffn(
        x,
        ids,
        weights,
        *matrices,
        activation,
        gate_up_bias=gate_up_bias,
        down_bias=down_bias,
        shared=shared,
        transposed=transposed,
    )
    expected, grad = reference(exact[0], ids, *exact[1:], activation), torch.randn_like(y)
    assert_near(
        [y, *torch.autograd.grad(y, leaves, grad)],
        [expected, *torch.autograd.grad(expected, exact, grad.double())],
        dtype,
    )


@pytest.mark.parametrize("scale_format", ["float32", "ue8m0"])
@pytest.mark.parametrize("tokens", [1, 30, 200])
def test_fp8_weights(device, scale_format, tokens):
    ids, (x, weights, *matrices) = problem(device, tokens, 272, 144)
    pairs = [moekit.quantize(m, scale_format, block_rows=128) for m in matrices[:2]]
    decoded = [moekit.dequantize(*pair, torch.float32, block_rows=128) for pair in pairs]
    x = x.bfloat16().requires_grad_()
    y, expected = (
        moekit.expert_ffn(x, ids, weights, *pairs),
        reference(x.float(), ids, weights, *decoded, 0, 0, 0),
    )
    assert_near(
        [y, *torch.autograd.grad(y.float().sum(), x)],
        [expected, *torch.autograd.grad(expected.sum(), x)],
        x.dtype,
    )
    pairs[1][0].view(torch.uint8)[:, 5, 20] = 0x7F
    spoiled = moekit.expert_ffn(x, ids.abs(), weights, *pairs).isnan()
    assert spoiled[..., 5].all() and spoiled.sum() == 2 * tokens


def test_numpy_and_views():
    ids, (x, weights, gate_up, down, *_) = problem("cpu", 4, 24, 10)
    expected = reference(x, ids, weights, gate_up, down, 0, 0, 0)
    arrays = [
        t.numpy()
        for t in (
            x,
            ids,
            weights,
            gate_up.mT.contiguous().mT,
            down.repeat_interleave(2, -1)[..., ::2],
        )
    ]
    out = np.empty_like(arrays[0])
    assert moekit.expert_ffn(*arrays, out=out) is out
    assert_near([torch.from_numpy(out)], [expected], torch.float32)


def test_strided_tokens_do_not_cost_a_copy_of_the_weights():
    ids, (x, weights, gate_up, down, *_) = problem("cpu", 4, 24, 10)
    turned = x.mT.contiguous().mT
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True
    ) as profile:
        y = moekit.expert_ffn(turned, ids, weights, gate_up, down)
    copied = [event.input_shapes[0] for event in profile.events() if event.name == "aten::clone"]
    assert copied == [[*x.shape]]
    assert torch.equal(y, moekit.expert_ffn(x, ids, weights, gate_up, down))


def test_compiles_with_gradients(device):
    ids, (x, weights, gate_up, down, *_) = problem(device, 6, 16, 8)
    leaves = [t.requires_grad_() for t in (x, weights, gate_up, down)]
    results = []
    for function in (
        moekit.expert_ffn,
        torch.compile(moekit.expert_ffn, fullgraph=True, backend="aot_eager"),
    ):
        y = function(x, ids, weights, gate_up, down)
        results.append([y, *torch.autograd.grad(y.sum(), leaves)])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("tokens", [1, 16, 700])
def test_real_sizes_repeat_and_replay(gpu, tokens):
    ids, (x, weights, gate_up, down, *_) = problem(gpu, tokens, 2048, 768, experts=9)
    ids, x, weights = ids[0], x[0].bfloat16(), weights[0]
    arguments, graph = (
        (x, ids, weights, gate_up.bfloat16(), down.bfloat16()),
        torch.cuda.CUDAGraph(),
    )
    moekit.expert_ffn(*arguments)
    with torch.cuda.graph(graph):
        replayed = moekit.expert_ffn(*arguments)
    for _ in range(20):
        ids.random_(-1, 9), x.normal_()
        graph.replay()
        assert torch.equal(replayed, moekit.expert_ffn(*arguments))
    assert_near(
        [replayed],
        [reference(x.float(), ids, weights, *(m.float() for m in arguments[3:]), 0, 0, 0)],
        x.dtype,
    )


def test_refusals():
    ids, (x, weights, gate_up, down, *_) = problem("cpu", 4, 24, 10)
    for error, words, arguments in [
        (
            ValueError,
            r"gate_up: expected shape \[5, 20, 24\], got \[5, 10, 24\]",
            (gate_up[:, :10], down),
        ),
        (ValueError, r"down: expected shape \[5, 24, 24\], got \[5, 10, 24\]", (gate_up, down.mT)),
        (ValueError, "down: expected three dimensions, got 2", (gate_up, down[0])),
        (TypeError, "gate_up: expected float32, got bfloat16", (gate_up.bfloat16(), down)),
        (ValueError, "ids: expected ids from -1 to 2", (gate_up[:2], down[:2])),
        (ValueError, "down's scales: expected shape", (gate_up, moekit.quantize(down))),
    ]:
        with pytest.raises(error, match=words):
            moekit.expert_ffn(x, ids, weights, *arguments)
