"""`moekit.layer` and `moekit.nn.MoE` on one rank, against every expert run on every token."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from small_models import operations_run
from torch.nn import functional

import moekit

EXPERTS, TOP_K, HIDDEN, WIDTH = 6, 2, 24, 16


def swiglu(x, gate_up, down):
    gate, up = (x @ gate_up.mT).chunk(2, -1)
    return (functional.silu(gate) * up) @ down.mT


def reference(x, router, gate_up, down, router_bias=0, shared_expert=None, shared_gate=None):
    tokens = x.reshape(-1, HIDDEN)
    logits = tokens @ router.T + router_bias
    best, ids = logits.topk(TOP_K)
    weights = torch.zeros_like(logits).scatter(1, ids, best.softmax(-1))
    y = torch.einsum("te,eth->th", weights, swiglu(tokens, gate_up, down))
    if shared_expert is not None:
        shared = swiglu(tokens, torch.cat(shared_expert[:-1]), shared_expert[-1])
        y = y + (shared if shared_gate is None else shared * (tokens @ shared_gate.T).sigmoid())
    return y.view(x.shape), logits.view(*x.shape[:-1], EXPERTS)


def arguments(device, shared=0, dtype=torch.float32, tokens=(3, 5)):
    """`shared` counts the shared expert's matrices; with 3 it has a gate too."""

    def normal(*shape):
        return (torch.randn(shape) / 3).to(device, dtype).requires_grad_()

    found = {
        "x": normal(*tokens, HIDDEN),
        "router": normal(EXPERTS, HIDDEN),
        "gate_up": normal(EXPERTS, 2 * WIDTH, HIDDEN),
        "down": normal(EXPERTS, HIDDEN, WIDTH),
    }
    if shared:
        firsts = [normal(40 // (shared - 1), HIDDEN) for _ in range(shared - 1)]
        found |= {"shared_expert": (*firsts, normal(HIDDEN, 20)), "router_bias": normal(EXPERTS)}
    return found | ({"shared_gate": normal(1, HIDDEN)} if shared == 3 else {})


def each(function, found):
    return torch.utils._pytree.tree_map(function, found)


def with_gradients(y, logits, found):
    loss = y.sin().sum() + logits.square().sum()
    return y, logits, torch.autograd.grad(loss, torch.utils._pytree.tree_leaves(found))


@pytest.mark.parametrize(
    ("shared", "how"), [(0, "eager"), (2, "eager"), (3, "eager"), (3, "invariant"), (3, "compiled")]
)
def test_results_and_gradients(device, shared, how):
    found, layer = arguments(device, shared), moekit.layer
    if how == "compiled":
        layer = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    y, logits, ids, weights = layer(
        **found, top_k=TOP_K, return_routing=True, batch_invariant=how == "invariant"
    )
    assert ids.shape == weights.shape == (3, 5, TOP_K)
    exact = each(lambda t: t.detach().double().requires_grad_(), found)
    torch.testing.assert_close(
        with_gradients(y, logits, found),
        with_gradients(*reference(**exact), exact),
        check_dtype=False,
        atol=1e-4,
        rtol=1e-4,
    )


@pytest.mark.parametrize("float32_logits", [False, True])
def test_a_token_does_not_depend_on_its_batch(device, float32_logits):
    found = arguments(device, 3, torch.bfloat16, (300,))
    options = {"top_k": TOP_K, "batch_invariant": True, "float32_logits": float32_logits}
    together = moekit.layer(**found, **options, return_routing=True)
    assert together[1].dtype == (torch.float32 if float32_logits else torch.bfloat16)
    for token in 0, 150, 299:
        with torch.no_grad():
            alone = moekit.layer(**found | {"x": found["x"][token]}, **options, return_routing=True)
        assert all(torch.equal(a, b[token]) for a, b in zip(alone, together, strict=True))


def test_options_reach_their_steps():
    found = each(torch.detach, arguments("cpu"))
    found["down"] = moekit.quantize_weights(found["down"], "int4", 16)
    of_route = {"score": "sigmoid", "bias": torch.randn(EXPERTS), "groups": 3, "top_groups": 2}
    of_experts = {"activation": "geglu", "limit": 0.5, "shared": found["x"] * 2}
    y, logits, *routes = moekit.layer(
        **found, top_k=3, **of_route, **of_experts, return_routing=True
    )
    assert all(map(torch.equal, routes, moekit.route(logits, 3, **of_route)))
    steps = moekit.expert_ffn(found["x"], *routes, found["gate_up"], found["down"], **of_experts)
    assert torch.equal(y, steps)


@pytest.mark.parametrize("float32_logits", [False, True])
def test_autocast(device, float32_logits):
    found = arguments(device, 3)
    with torch.autocast(device, torch.bfloat16):
        y, logits, *_ = moekit.layer(
            **found, top_k=TOP_K, float32_logits=float32_logits, return_routing=True
        )
    assert y.dtype == torch.bfloat16 and (logits.dtype == torch.float32) == float32_logits
    tolerance = 1e-5 if float32_logits else 0.03
    torch.testing.assert_close(logits.float(), reference(**found)[1], atol=tolerance, rtol=0)
    assert {grad.dtype for grad in with_gradients(y, logits, found)[2]} == {torch.float32}


def test_numpy_and_jax():
    jax = pytest.importorskip("jax")
    found = arguments("cpu", 3)
    y = moekit.layer(**found, top_k=TOP_K)
    arrays = each(lambda t: t.detach().numpy(), found)
    assert np.array_equal(moekit.layer(**arrays, top_k=TOP_K), y.detach())
    with jax.default_device(jax.devices("cpu")[0]):
        total = jax.jit(jax.grad(lambda given: moekit.layer(**given, top_k=TOP_K).sum()))
        grad_x = total(arrays)["x"]
    np.testing.assert_allclose(grad_x, torch.autograd.grad(y.sum(), found["x"])[0], atol=1e-5)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ({"router": torch.ones(HIDDEN, EXPERTS)}, r"router: expected shape \[E, H\]"),
        (
            {"router": torch.ones(5, HIDDEN), "router_bias": None},
            "router: expected a row for each of 6",
        ),
        ({"router": None}, "router: expected an array"),
        ({"router_bias": torch.ones(2)}, r"router_bias: expected shape \[6\]"),
        ({"shared_gate": torch.ones(2, HIDDEN)}, r"shared_gate: expected shape \[1, 24\]"),
        ({"shared_expert": None}, "shared_gate: expected none"),
        ({"shared_expert": torch.ones(2)}, r"shared_expert: expected \(gate_up, down\)"),
        ({"shared": torch.ones(15, HIDDEN)}, "shared: expected none"),
        (
            {"shared_expert": (torch.ones(2, 40, HIDDEN), torch.ones(2, HIDDEN, 20))},
            r"shared_expert: expected one expert's matrices, got \[2, 40, 24\]",
        ),
        (
            {"expert_map": torch.arange(8) % EXPERTS},
            "router: expected a row for each of expert_map's 8 entries",
        ),
        (
            {"down": np.ones((EXPERTS, HIDDEN, WIDTH), np.float32)},
            "down: expected a tensor, as another argument needs a gradient, got ndarray",
        ),
        ({"scores": "sigmoid"}, "unexpected keyword argument 'scores'"),
    ],
)
def test_wrong_arguments(mistake, words):
    with pytest.raises((TypeError, ValueError), match=words):
        moekit.layer(**arguments("cpu", 3) | mistake, top_k=TOP_K)


@torch.no_grad()
def test_decoding_refuses_a_router_that_does_not_fit_the_map(device):
    found = arguments(device)
    for entries in 4, 8:
        expert_map = torch.arange(entries, device=device) % EXPERTS
        with pytest.raises(ValueError, match=f"router: .* expert_map's {entries} entries, got 6"):
            moekit.layer(**found, top_k=TOP_K, expert_map=expert_map)


def test_the_module(device):
    options = {"shared_width": 8, "shared_gate": True, "balance_loss": 0.5, "z_loss": 0.25}
    block = moekit.nn.MoE(HIDDEN, WIDTH, EXPERTS, TOP_K, **options).to(device)
    x = torch.randn(2, 9, HIDDEN, device=device)
    shared = block.shared_gate_up, block.shared_down
    y, logits = reference(
        x, block.router, *block.experts.parameters(), 0, shared, block.shared_gate
    )
    counts = logits.topk(TOP_K).indices.flatten().bincount(minlength=EXPERTS)
    balance = EXPERTS * (counts / counts.sum() * logits.softmax(-1).mean((0, 1))).sum()
    loss = 0.5 * balance + 0.25 * logits.logsumexp(-1).square().mean()
    for module in block, torch.compile(block, fullgraph=True, backend="aot_eager"):
        torch.testing.assert_close((module(x), block.aux_loss), (y, loss))
    gradients = (torch.autograd.grad(each, block.router) for each in (block.aux_loss, loss))
    torch.testing.assert_close(*gradients)
    assert torch.equal(copy.deepcopy(block).update_bias(), 2 * counts)
    block.eval()(x)
    assert block.aux_loss == 0 and torch.equal(block.update_bias(), 2 * counts)
    block.train()(x, mask=x[..., 0] > 0)
    assert block.counts.sum() == TOP_K * (x[..., 0] > 0).sum()


def test_counts_and_bias_stay_exact_in_a_bfloat16_module():
    block = moekit.nn.MoE(HIDDEN, WIDTH, 2, 1, bias_rate=1e-3, normalize=False)
    block.bias += 1.0001
    block.counts += torch.tensor([1001, 999])
    assert block.bfloat16().update_bias().tolist() == [1001, 999]
    assert block.bias.tolist() == pytest.approx([0.9991, 1.0011], abs=1e-6)
    assert block(torch.ones(HIDDEN).bfloat16()).dtype == torch.bfloat16
    assert list(block.state_dict()) == ["router", "bias", "experts.gate_up", "experts.down"]


@pytest.mark.parametrize("packed", [False, True])
def test_decoding_is_one_call_with_the_bits_of_the_steps(device, packed):
    found = arguments(device, dtype=torch.bfloat16)
    found["router_bias"] = torch.randn(EXPERTS).to(found["x"])
    if packed:
        found["down"] = moekit.quantize_weights(found["down"].detach(), "nvfp4")
    options = dict(top_k=TOP_K, score="sigmoid", scale=2.5, limit=0.5, batch_invariant=True)
    options["mask"] = torch.rand(3, 5, device=device) < 0.8
    in_steps = moekit.layer(**found, **options, return_routing=True)
    assert in_steps[0].requires_grad
    with torch.no_grad():
        assert operations_run(lambda: moekit.layer(**found, **options)) == {"layer"}
        at_once = moekit.layer(**found, **options, return_routing=True)
        torch.testing.assert_close(at_once, in_steps, rtol=0, atol=0)
        found["x"] = found["x"].mT.contiguous().mT
        assert torch.equal(moekit.layer(**found, **options), in_steps[0])


@pytest.mark.parametrize("tokens", [1, 5, 16])
def test_decoding_matches_the_reference(device, tokens):
    found = each(torch.Tensor.detach, arguments(device, tokens=(tokens,)))
    y, logits, *_ = moekit.layer(**found, top_k=TOP_K, return_routing=True)
    expected = reference(**each(torch.Tensor.double, found))
    torch.testing.assert_close((y, logits), expected, check_dtype=False, atol=1e-5, rtol=1e-5)


def test_compiled_code_leaves_the_table_of_modules_alone(device):
    """Tracing that table fails now and then, and a guard on it can fail after any import."""
    layer = partial(moekit.layer, **arguments(device, 3), top_k=TOP_K, float32_logits=True)
    guards = torch._dynamo.explain(lambda: layer())().out_guards
    assert guards and not [
        guard.name for guard in guards if "sys.modules" in guard.name.replace("']", "")
    ]
