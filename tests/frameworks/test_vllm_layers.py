"""Routers and activations in single layers."""

from importlib.metadata import version
from types import SimpleNamespace

import pytest
import torch
from vllm.config import LoRAConfig
from vllm.lora.layers import ReplicatedLinearWithLoRA
from vllm.model_executor.layers import activation
from vllm.model_executor.layers.activation import SwigluOAIAndMul, SwigluStepAndMul
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm_engine import ON_GPU
from vllm_layers import (
    DEVICE,
    WIDTH,
    E,
    F,
    H,
    K,
    T,
    assert_near,
    clamped,
    expected,
    gated,
    inputs,
    load,
    routes,
)
from vllm_schemes import SCHEMES

import moekit
from moekit.compat._vllm import routing

pytest_plugins = ["vllm_layers"]

GROUPS = {"use_grouped_topk": True, "num_expert_group": 4, "topk_group": 2}
BIASED = {"e_score_correction_bias": True, "routed_scaling_factor": 2.5}


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("scoring_func", ["softmax", "sigmoid"])
@pytest.mark.parametrize(
    "rule",
    [
        {},
        BIASED,
        GROUPS | {"routed_scaling_factor": 16.0},
        GROUPS | BIASED,
        GROUPS | BIASED | {"num_expert_group": 1, "topk_group": 1},
    ],
    ids=["plain", "biased", "groups", "biased groups", "one group"],
)
def test_routing(build, run, log, monkeypatch, rule, scoring_func, renormalize):
    options = rule | {"scoring_func": scoring_func, "renormalize": renormalize}
    if "e_score_correction_bias" in rule:
        options["e_score_correction_bias"] = torch.nn.Parameter(torch.empty(E, device=DEVICE))
    layer, (x, logits), captured, calls = build(**options), inputs(), [], []
    options.get("e_score_correction_bias", torch.empty(0)).data.normal_(std=0.1)  # loaded later
    matrices, route = load(layer), moekit.route
    layer.router.set_capture_fn(captured.append)
    monkeypatch.setattr(moekit, "route", lambda *a, **k: calls.append(a) or route(*a, **k))
    with torch.no_grad():
        weights, ids = routes(logits, **options)
    assert_near(run(layer, x, logits), expected(x, weights, ids, *matrices))
    assert torch.equal(captured[0].sort().values, ids.sort().values)
    assert len(calls) == 1 and not log()


def situ(*caps):
    return lambda x: activation.SituAndMul(*caps).forward_native(x)


def tanh_gelu(x):
    return F.gelu(x, approximate="tanh")


@pytest.mark.parametrize(
    ("name", "options", "function"),
    [
        ("silu", {"swiglu_limit": 1.5}, clamped(1.5)),
        ("gelu", {}, gated(F.gelu)),
        ("gelu_tanh", {}, gated(tanh_gelu)),
        ("swigluoai", {}, lambda x: SwigluOAIAndMul().forward_native(x)),
        (
            "swigluoai_uninterleave",
            {"swiglu_limit": 2.0, "swiglu_alpha": 1.702, "swiglu_beta": 1.0},
            clamped(2.0, 1.702, 1.0),
        ),
        ("swiglustep", {}, lambda x: SwigluStepAndMul().forward_native(x)),
        ("swiglustep", {"swiglu_limit": 1.5}, lambda x: SwigluStepAndMul(1.5).forward_native(x)),
        ("situ", {"activation_situ_beta": 1.5}, situ(1.5)),
        ("situ", {"activation_situ_beta": 4.0, "activation_situ_linear_beta": 2.0}, situ(4.0, 2.0)),
        ("silu_no_mul", {}, F.silu),
        ("gelu_no_mul", {}, F.gelu),
        ("gelu_tanh_no_mul", {}, tanh_gelu),
        ("relu2_no_mul", {}, lambda x: x.relu().square()),
    ],
)
def test_activations_and_biases(build, run, name, options, function):
    if name == "situ" and not hasattr(activation, "SituAndMul"):
        pytest.skip("this vLLM has no SiTU")
    if name.endswith("no_mul"):
        if not ON_GPU and version("vllm").startswith("0.26."):
            pytest.skip("this vLLM builds no ungated layer on a CPU")
        options = {"ckpt_names": ("up_proj", "down_proj", None)}
    layer = build(dtype=torch.float16, activation=name, has_bias=True, **options)
    experts, (x, logits) = layer.routed_experts, inputs(torch.float16)
    biases = [bias.data.normal_().float() for bias in (experts.w13_bias, experts.w2_bias)]
    reference = expected(x, *routes(logits), *load(layer, None, x.dtype), function, biases)
    assert_near(run(layer, x, logits), reference)


def test_a_models_own_routing_stays_and_may_weigh_the_input(build, run, log):
    def llama4(hidden_states, gating_output, topk, renormalize):
        best, ids = gating_output.topk(topk)
        return best.sigmoid(), ids.int()

    layer = build(top_k=1, custom_routing_function=llama4, apply_router_weight_on_input=True)
    x, logits = inputs()
    weights, ids = llama4(x, logits, 1, False)
    reference = expected(x * weights, torch.ones_like(weights), ids, *load(layer))
    assert_near(run(layer, x, logits), reference)
    assert len(log()) == 1 and "the routing of moe" in log()[0]


def test_shared_experts(build, run):
    layer, (x, logits) = build(shared_experts=torch.nn.Tanh()), inputs()
    reference = expected(x, *routes(logits), *load(layer)) + x.float().tanh()
    assert_near(run(layer, x, logits), reference)


def gate_of(layer):
    """In eighths, as the tokens are, so that every order of summing gives the same logits."""
    layer.gate.weight.data.copy_(torch.randint(-2, 3, (E, H)) / 8)
    layer.gate.quant_method.process_weights_after_loading(layer.gate)
    return layer.gate.weight.data.float()


@pytest.mark.parametrize("rule", [{}, GROUPS | {"scoring_func": "sigmoid"}], ids=str)
@pytest.mark.parametrize("scheme", [None, "fp8", "compressed-int4"])
def test_a_few_tokens_take_one_call(build, run, monkeypatch, scheme, rule):
    gate = ReplicatedLinear(H, E, bias=False, params_dtype=torch.bfloat16).to(DEVICE)
    layer = build(SCHEMES[scheme].config if scheme else None, gate=gate, **rule)
    router, matrices, calls, whole = gate_of(layer), load(layer, scheme), [], moekit.layer
    monkeypatch.setattr(moekit, "layer", lambda *a, **k: calls.append(a) or whole(*a, **k))
    x = torch.randint(-8, 9, (T, H), device=DEVICE).bfloat16() / 8
    ids, weights = moekit.route(
        (x.float() @ router.T).bfloat16(), K, **routing.options_of(layer.router)
    )
    reference = expected(x, weights, ids, *matrices)
    for count in 1, 8:
        assert_near(run(layer, x[:count], x[:count]), reference[:count])
    assert len(calls) == 2

    # Many tokens, and routes that are being recorded, go through vLLM's steps.
    run(layer, x, x)
    layer.router.set_capture_fn((captured := []).append)
    assert_near(run(layer, x[:8], x[:8]), reference[:8])
    assert len(calls) == 2 and torch.equal(captured[0], ids[:8])


def routed_layer(build, **options):
    gate = ReplicatedLinear(H, E, bias=False, params_dtype=torch.bfloat16).to(DEVICE)
    layer = build(gate=gate, **options)
    x = torch.randint(-8, 9, (T, H), device=DEVICE).bfloat16() / 8
    router = gate_of(layer)
    return layer, x, (x.float() @ router.T).bfloat16().float(), load(layer)


def routes_of(logits):
    """Ties, which these logits have, go to the lowest id."""
    best, ids = logits.sort(descending=True, stable=True)
    return best[:, :K].softmax(-1), ids[:, :K]


def wrap_in_lora(layer, change):
    """As vLLM's manager does. The product of A and B is Triton's, so a stand-in adds `change`."""
    lora = ReplicatedLinearWithLoRA(layer.gate)
    lora.create_lora_weights(1, LoRAConfig(max_lora_rank=8, lora_dtype=torch.bfloat16))
    lora.set_mapping(SimpleNamespace(add_lora_linear=lambda y, *_, **__: y.add_(change)))
    layer.gate = lora


def hook(layer, change):
    layer.gate.register_forward_hook(lambda _, __, out: (out[0] + change, None))


def give_a_bias(layer, change):
    layer.gate.bias = torch.nn.Parameter(change)
    layer.gate.quant_method.process_weights_after_loading(layer.gate)


def replace_forward(layer, change):
    stock = layer.gate.forward
    layer.gate.forward = lambda x: (stock(x)[0] + change, None)


def replace_selection(layer, change):
    stock = layer.router.select_experts
    layer.router.select_experts = lambda router_logits, **rest: stock(
        router_logits=router_logits + change, **rest
    )


@pytest.mark.parametrize(
    "alter", [wrap_in_lora, hook, give_a_bias, replace_forward, replace_selection]
)
def test_a_router_that_is_changed_later_counts_at_every_size(build, run, alter):
    layer, x, logits, matrices = routed_layer(build)
    run(layer, x[:1], x[:1])
    change = torch.randint(-8, 9, (E,), device=DEVICE).bfloat16()
    alter(layer, change)
    reference = expected(x, *routes_of((logits + change).bfloat16().float()), *matrices)
    for count in 1, 16, T:
        assert_near(run(layer, x[:count], x[:count]), reference[:count])


@pytest.mark.parametrize("name", ["bias_vl", "a_later_versions_setting"])
def test_routing_goes_back_to_vllm_when_an_attribute_is_set_later(build, run, monkeypatch, name):
    kind = type(build().router)
    stock_init = kind.__init__

    def init(router, *arguments, **options):
        stock_init(router, *arguments, **options)
        setattr(router, name, None)

    monkeypatch.setattr(kind, "__init__", init)
    layer, x, logits, matrices = routed_layer(build)
    weights, ids = routes_of(-logits)

    def stock(router, hidden_states, *_, **__):
        return tuple(each[: len(hidden_states)].contiguous() for each in (weights, ids))

    monkeypatch.setattr(kind, "_compute_routing", stock)
    assert_near(run(layer, x, x), expected(x, *routes_of(logits), *matrices))
    setattr(layer.router, name, torch.nn.Parameter(torch.zeros(E)))
    for count in 1, T:
        assert_near(run(layer, x[:count], x[:count]), expected(x, weights, ids, *matrices)[:count])


@pytest.mark.parametrize("count", [8, T])
def test_padding_rows_get_no_expert(build, run, monkeypatch, count):
    monkeypatch.setenv("VLLM_MOE_SKIP_PADDING", "1")  # the default of later versions
    layer, x, logits, matrices = routed_layer(build)
    reference, x = expected(x, *routes_of(logits), *matrices)[:count], x[:count]
    padding = torch.arange(count, device=DEVICE) >= 5
    y = run(layer, x, x, is_padding=padding)
    assert_near(y[:5], reference[:5])
    assert not y[5:].any()
    layer.router.set_capture_fn((captured := []).append)
    run(layer, x, x, is_padding=padding)
    assert torch.equal(captured[0] == -1, padding[:, None].expand(-1, K))
    monkeypatch.setenv("VLLM_MOE_SKIP_PADDING", "0")
    assert_near(run(layer, x, x, is_padding=padding), reference)


def test_batch_invariance(build, run, monkeypatch):
    assert not build().routed_experts.quant_method.options["batch_invariant"]
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    layer = build()
    assert layer.routed_experts.quant_method.options["batch_invariant"]
    load(layer)
    x, logits = (each.repeat(8, 1) for each in inputs())
    alone = torch.cat([run(layer, x[t : t + 1], logits[t : t + 1]) for t in range(T)])
    assert torch.equal(run(layer, x, logits)[:T], alone)


def test_kimi_k3s_block(build, config, log, monkeypatch):
    """Its experts lie between two linear layers, and cap both gates and ups."""
    model = pytest.importorskip("vllm.models.kimi_k3.nvidia.model")
    build()  # which clears the names of layers
    sizes = model.KimiLinearConfig(
        hidden_size=2 * H, routed_expert_hidden_size=H, moe_intermediate_size=WIDTH,
        num_experts=E, num_experts_per_token=K, num_shared_experts=None,
        hidden_act="situ", activation_situ_beta=4.0, activation_situ_linear_beta=2.0,
    )  # fmt: skip
    if not ON_GPU:
        monkeypatch.setattr(torch.cuda, "Event", lambda: None)
    with torch.device(DEVICE), set_default_torch_dtype(torch.bfloat16):
        block = model.KimiMoE(sizes, config, None, "mlp")
    experts, (x, logits) = block.experts.routed_experts, inputs()
    reference = expected(x, *routes(logits), *load(block.experts), situ(4.0, 2.0))
    assert_near(experts.forward_modular(x, *routes(logits)), reference)
    assert not log()
