"""Single layers, built and loaded by vLLM, against its own plain routing and activations."""

import importlib
import logging
import re
import subprocess
import sys
from dataclasses import make_dataclass
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from vllm.config import LoRAConfig, ModelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.forward_context import set_forward_context
from vllm.lora.layers import ReplicatedLinearWithLoRA
from vllm.model_executor.layers import fused_moe
from vllm.model_executor.layers.activation import SwigluOAIAndMul, SwigluStepAndMul
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import grouped_topk
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.plugins import load_general_plugins
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm_checkpoints import BLOCK_FP8, FAMILIES, SCHEMES, integers, pack
from vllm_engine import ON_GPU, environment

import moekit
from moekit.compat._vllm import hooks, register, routing
from moekit.compat._vllm.method import MoekitMethod
from moekit.compat._vllm.support import PLAIN_MODELS, Unsupported

DEVICE = "cuda" if ON_GPU else "cpu"
T, E, K, H, WIDTH = 33, 16, 4, 256, 128
F = torch.nn.functional
FACTORY = getattr(fused_moe, "FusedMoEFactory", None) or fused_moe.FusedMoE


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    load_general_plugins()
    folder = tmp_path_factory.mktemp("model")
    hf_config, store = FAMILIES["qwen3"](), folder / "store"
    hf_config.architectures = ["Qwen3MoeForCausalLM"]
    hf_config.save_pretrained(folder)
    model = ModelConfig(str(folder), skip_tokenizer_init=True, enforce_eager=True)
    config = VllmConfig(model_config=model)
    config.compilation_config.custom_ops = ["none"]
    with set_current_vllm_config(config), torch.compiler.set_stance("force_eager"):
        init_distributed_environment(1, 0, f"file://{store}", 0, "nccl" if ON_GPU else "gloo")
        initialize_model_parallel()
        yield config


@pytest.fixture
def build(config):
    def build(checkpoint=None, dtype=torch.bfloat16, width=WIDTH, **options):
        config.compilation_config.static_forward_context.clear()
        config.compilation_config.static_all_moe_layers.clear()
        config.model_config.dtype = dtype
        if checkpoint:
            kind = get_quantization_config(checkpoint["quant_method"])
            options["quant_config"] = kind.from_config(dict(checkpoint))
        with torch.device(DEVICE):
            return FACTORY(
                E, options.pop("top_k", K), H, width, params_dtype=dtype, prefix="moe", **options
            )

    return build


@pytest.fixture
def run(config):
    @torch.inference_mode()
    def run(layer, x, logits, **context):
        with set_forward_context(None, config, **context):
            return layer(x.clone(), logits)

    return run


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    caplog.set_level(logging.INFO, "vllm")
    return lambda: [line for line in caplog.messages if line.startswith("moekit leaves")]


def load(layer, scheme=None, dtype=torch.bfloat16):
    """Through vLLM's loader, a matrix at a time. Returns the values, as gate_up and down."""
    experts = layer.routed_experts
    shards = {"w1": (WIDTH, H), "w3": (WIDTH, H), "w2": (H, WIDTH)}
    if not experts.moe_config.is_act_and_mul:
        del shards["w3"]
    values = {shard: [] for shard in shards}
    for expert in range(E):
        for shard, shape in shards.items():
            matrix = (torch.randn(shape) / 8).to(dtype)
            parts, decoded = pack(scheme, matrix) if scheme else ({"weight": matrix}, matrix)
            values[shard].append(decoded.to(DEVICE, torch.float32))
            for last, part in parts.items():
                name = ("w2_" if shard == "w2" else "w13_") + last
                parameter = getattr(experts, name)
                parameter.weight_loader(parameter, part, name, shard, expert)
    experts.quant_method.process_weights_after_loading(experts)
    *first, down = map(torch.stack, values.values())
    return torch.cat(first, 1), down


def inputs(dtype=torch.bfloat16):
    return torch.randn(T, H, dtype=dtype, device=DEVICE), torch.randn(T, E, device=DEVICE)


def routes(logits, top_k=K, renormalize=True, num_expert_group=1, topk_group=1, **options):
    options.pop("use_grouped_topk", None)
    return grouped_topk(logits, logits, top_k, renormalize, num_expert_group, topk_group, **options)


def gated(function):
    return lambda x: function(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1]


SWIGLU = gated(F.silu)


def expected(x, weights, ids, gate_up, down, activation=SWIGLU, biases=None):
    first, second = (0, 0) if biases is None else (bias[ids] for bias in biases)
    hidden = activation(torch.einsum("th,tknh->tkn", x.float(), gate_up[ids]) + first)
    return ((torch.einsum("tkn,tkhn->tkh", hidden, down[ids]) + second) * weights[..., None]).sum(1)


def assert_near(y, reference):
    # Three roundings to 8 or 11 bits, against each token's largest value.
    bound = 3 * torch.finfo(y.dtype).eps * reference.abs().amax(-1, keepdim=True)
    assert ((y.float() - reference).abs() <= bound).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("scheme", [None, *SCHEMES])
def test_formats(build, run, log, scheme, dtype):
    layer = build(SCHEMES[scheme][3] if scheme else None, dtype)
    addresses = [parameter.data_ptr() for parameter in layer.parameters()]
    x, logits = inputs(dtype)
    for _ in range(2):  # as when a trainer sends new weights
        matrices = load(layer, scheme, dtype)
        reference = expected(x, *routes(logits), *matrices)
        exact = 2 * E // K if ON_GPU and "fp8" in str(scheme) else T
        assert_near(run(layer, x[:exact], logits[:exact]), reference[:exact])
        # A GPU may round more tokens than those to FP8, and their activations too.
        off = (run(layer, x, logits).float() - reference).norm(dim=-1)
        assert (off <= 0.08 * reference.norm(dim=-1)).all()
    assert addresses == [parameter.data_ptr() for parameter in layer.parameters()]
    assert not log()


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


def clamped(limit, alpha=1.0, offset=0.0):
    def activation(x):
        gate, up = x.chunk(2, -1)
        gate = gate.clamp(max=limit)
        return gate * (alpha * gate).sigmoid() * (up.clamp(-limit, limit) + offset)

    return activation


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
        ("silu_no_mul", {}, F.silu),
        ("gelu_no_mul", {}, F.gelu),
        ("gelu_tanh_no_mul", {}, tanh_gelu),
        ("relu2_no_mul", {}, lambda x: x.relu().square()),
    ],
)
def test_activations_and_biases(build, run, name, options, function):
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
    layer = build(SCHEMES[scheme][3] if scheme else None, gate=gate, **rule)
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


class OwnExperts(fused_moe.RoutedExperts):
    pass


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"activation": "swiglustep", "swiglu_limit": 3.0}, "swiglustep with {'limit': 3.0}"),
        ({"activation": "gelu", "swiglu_limit": 3.0}, "gelu with {'limit': 3.0}"),
        ({"routed_experts_cls": OwnExperts}, "its own class, OwnExperts"),
        ({"checkpoint": integers(num_bits=8)}, "8 bits"),
        ({"checkpoint": integers(symmetric=False)}, "zero points"),
        ({"checkpoint": BLOCK_FP8 | {"weight_block_size": None}}, "not for blocks of 128 x 128"),
        ({"checkpoint": {"quant_method": "mxfp4"}, "width": 144}, "no multiples of 32"),
    ],
)
def test_what_is_left_to_vllm(build, log, options, reason):
    layer = build(**options)
    assert not isinstance(layer.routed_experts.quant_method, MoekitMethod)
    assert "_compute_routing" not in vars(layer.router)
    assert len(log()) == 1 and reason in log()[0]


@pytest.mark.parametrize(
    ("setting", "value", "reason"),
    [
        ("is_lora_enabled", True, "LoRA is on"),
        ("moe_backend", "triton", "the back end 'triton' was asked for"),
        ("enable_eplb", True, "the expert load balancer is on"),
        ("dp_size", 2, "tokens move between ranks"),
        ("sp_size", 2, "tokens move between ranks"),
    ],
)
def test_settings_that_leave_a_layer_to_vllm(build, setting, value, reason):
    """Set afterwards, as vLLM builds no such layer on one CPU."""
    experts = build().routed_experts
    moe = experts.moe_config
    owner = moe.moe_parallel_config if hasattr(moe.moe_parallel_config, setting) else moe
    setattr(owner, setting, value)
    with pytest.raises(Unsupported, match=reason):
        MoekitMethod(experts, experts.quant_method.stock)


@pytest.mark.parametrize("loader", ["ipc_cache", "model_share", "tensorizer", "a_plug_ins"])
def test_loaders_of_repacked_weights_are_left_to_vllm(build, config, log, monkeypatch, loader):
    monkeypatch.setattr(config.load_config, "load_format", loader)
    assert type(build().routed_experts.quant_method).__name__ == "UnquantizedFusedMoEMethod"
    assert log() == [f"moekit leaves moe to vLLM: its weights are loaded by {loader}"]


def test_a_setting_of_a_later_version_is_left_to_vllm(build):
    experts = build().routed_experts
    moe = experts.moe_config
    moe.__class__ = make_dataclass("Later", [("dropout", float, 0.0)], bases=(type(moe),))
    MoekitMethod(experts, experts.quant_method.stock)
    moe.dropout = 0.1
    with pytest.raises(Unsupported, match="moekit does not know its setting dropout"):
        MoekitMethod(experts, experts.quant_method.stock)


@pytest.mark.parametrize(
    ("model", "module", "block"),
    [("ergo", "nvidia.moe", "ErgoMoE"), ("flint", "model", "FlintSparseMoeBlock")],
)
def test_models_that_rely_on_vllms_kernels(build, config, log, monkeypatch, model, module, block):
    if not find_spec(f"vllm.models.{model}"):
        pytest.skip(f"this vLLM has no {model}")
    build()  # which clears the names of layers
    kind = getattr(importlib.import_module(f"vllm.models.{model}.{module}"), block)
    sizes = getattr(
        importlib.import_module(f"vllm.models.{model}.configs"), f"{model.title()}Config"
    )(hidden_size=H, num_experts=E, moe_intermediate_size=WIDTH, shared_intermediate_size=WIDTH)
    if not ON_GPU:
        monkeypatch.setattr(torch.cuda, "Event", lambda: None)
    with torch.device(DEVICE), set_default_torch_dtype(torch.bfloat16):
        made = kind(config, sizes, "mlp") if model == "ergo" else kind(sizes, None, "mlp")
    assert type(made.experts.routed_experts.quant_method).__name__ == "UnquantizedFusedMoEMethod"
    assert len(log()) == 1 and f"the model, {model}, may rely on vLLM's own kernels" in log()[0]


def test_the_models_that_count_as_plain_do_not_look_for_vllms_kernels():
    folder = Path(find_spec("vllm.models").origin).parent
    sources = [path for model in PLAIN_MODELS for path in (folder / model).rglob("*.py")]
    for path in sources:
        if not {"amd", "xpu"} & {*path.parts}:
            assert not re.search(r"\.moe_kernel\b|unquantized_backend", path.read_text()), path
    assert sources


def test_what_a_model_changes_after_building_counts_or_is_refused(build, run):
    layer, (x, logits) = build(), inputs()
    layer.routed_experts.swiglu_limit = 1.5
    reference = expected(x, *routes(logits), *load(layer), clamped(1.5))
    assert_near(run(layer, x, logits), reference)
    layer.routed_experts.output_scale = torch.nn.Parameter(torch.ones(E))
    with pytest.raises(ValueError, match="cannot run moe: the model added the parameter output_sc"):
        load(layer)


def test_the_switch(monkeypatch):
    code = (
        "import sys, vllm.envs, vllm.plugins; vllm.plugins.load_general_plugins(); "
        f"print({hooks.__name__!r} in sys.modules, "
        "vllm.envs.compile_factors().get('VLLM_USE_MOEKIT'))"
    )
    for switch, answer in ("", "False None"), ("0", "False 0"), ("1", "True 1"):
        variables = environment(switch, {"enforce_eager": True})
        printed = subprocess.check_output([sys.executable, "-c", code], env=variables, text=True)
        assert printed.splitlines()[-1] == answer
    monkeypatch.setenv("VLLM_USE_MOEKIT", "yes")
    with pytest.raises(ValueError, match="VLLM_USE_MOEKIT: expected 0 or 1, got 'yes'"):
        register()
