import copy
import pickle
import subprocess
import sys
from functools import partial

import pytest
import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from small_models import (
    FAMILIES,
    UNKNOWN_ROUTERS,
    logits_and_gradients,
    operations_run,
    random_tokens,
    runs_moekit,
    small_model,
)
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

import moekit


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_gradients_match_eager(family, device, own_products):
    model, tokens = small_model(family, device), random_tokens(device)
    expected = logits_and_gradients(model, tokens)
    assert moekit.patch(model) is model
    assert_close(logits_and_gradients(model, tokens), expected, rtol=1e-4, atol=1e-5)
    routing = set() if family in UNKNOWN_ROUTERS else {"route"}
    is_whole = own_products or family == "llama4_text"
    experts = {"expert_ffn"} if is_whole else {"plan", "permute", "activate", "combine"}
    assert operations_run(lambda: model(tokens)) - {"block_experts"} == routing | experts


@pytest.mark.parametrize("scale_format", ["float32", "ue8m0"])
def test_fp8_experts(device, own_products, scale_format):
    model = small_model("qwen3_moe", device, hidden_size=256, moe_intermediate_size=128)
    quantized = copy.deepcopy(model)
    others = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    replace_with_fp8_linear(quantized, others, FineGrainedFP8Config(), pre_quantized=True)
    for layer, twin in zip(model.model.layers, quantized.model.layers, strict=True):
        for name in "gate_up_proj", "down_proj":
            plain = getattr(layer.mlp.experts, name)
            codes, scales = moekit.quantize(plain.detach(), scale_format, block_rows=128)
            scales = scales.view(torch.float8_e8m0fnu) if scale_format == "ue8m0" else scales
            plain.data = moekit.dequantize(codes, scales, torch.float32, block_rows=128)
            setattr(twin.mlp.experts, name, nn.Parameter(codes))
            setattr(twin.mlp.experts, f"{name}_scale_inv", nn.Parameter(scales))
    tokens = random_tokens(device)
    assert_close(moekit.patch(quantized)(tokens).logits, model(tokens).logits, rtol=1e-3, atol=1e-4)
    settings = dict(
        target_modules=[], target_parameters=["gate_up_proj", "down_proj"], init_lora_weights=False
    )
    pair = [get_peft_model(each, LoraConfig(**settings)) for each in (quantized, model)]
    set_peft_model_state_dict(pair[0], get_peft_model_state_dict(pair[1]))
    assert_close(*(logits_and_gradients(each, tokens) for each in pair), rtol=1e-3, atol=1e-4)
    with pytest.raises(ValueError, match=r"moekit\.load"):
        pair[0].merge_and_unload()


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "gpt_oss", "olmoe"])
def test_router_logits_and_auxiliary_loss(family, device):
    model, tokens = small_model(family, device), random_tokens(device)
    expected = model(tokens, output_router_logits=True)
    got = moekit.patch(model)(tokens, output_router_logits=True)
    assert len(got.router_logits) == 2
    assert_close(
        (got.router_logits, got.aux_loss),
        (expected.router_logits, expected.aux_loss),
        rtol=1e-4,
        atol=1e-5,
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "deepseek_v3", "nemotron_h"])
def test_a_gpu_runs_expert_ffn_at_every_size(gpu, family, dtype, monkeypatch):
    # A whole block has its own product for the router; see test_whole_block.py.
    monkeypatch.setattr("moekit._transformers.whole_block.FEW_TOKENS", 0)
    model = moekit.patch(small_model(family, gpu).to(dtype))
    for tokens in random_tokens(gpu, 1, 1), random_tokens(gpu, 64, 40):
        with torch.no_grad():
            expected = model(tokens).logits
        assert torch.equal(model(tokens).logits, expected)
        assert operations_run(partial(model, tokens)) == {"route", "expert_ffn"}


def test_generates_the_same_tokens(device):
    model, tokens = small_model("qwen3_moe", device), random_tokens(device)
    expected = model.generate(tokens, max_new_tokens=8, do_sample=False)
    with torch.inference_mode():
        assert torch.equal(
            moekit.patch(model).generate(tokens, max_new_tokens=8, do_sample=False), expected
        )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True])
def test_16_bits_are_as_accurate_as_eager(device, dtype, autocast):
    # With every expert chosen, rounding cannot change the choice.
    block = small_model("gpt_oss", device, num_experts_per_tok=8).model.layers[0].mlp
    x = torch.randn(1, 64, 32, device=device)
    exact = block(x)[0]
    if not autocast:
        block, x = block.to(dtype), x.to(dtype)
    with torch.autocast(device, dtype, enabled=autocast):
        eager, ours = block(x)[0], moekit.patch(block)(x)[0]
    assert ours.dtype == eager.dtype
    assert (ours - exact).norm() <= 1.2 * (eager - exact).norm()
    ours.float().sum().backward()
    assert all(p.grad.isfinite().all() and p.grad.any() for p in block.parameters())


def test_unpatch_restores_everything():
    model, tokens = small_model("mixtral"), random_tokens()
    before = [set(vars(module)) for module in model.modules()]
    keys = list(model.state_dict())
    moekit.patch(moekit.patch(model))
    assert model.get_experts_implementation() == {"": "moekit"}
    assert list(model.state_dict()) == keys
    assert "moekit" not in model.config.to_json_string()
    moekit.unpatch(model)
    assert model.get_experts_implementation() == {"": "eager"}
    assert model.model.layers[0].mlp.experts.config is model.config
    assert [set(vars(module)) for module in model.modules()] == before
    assert operations_run(lambda: model(tokens)) == set()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_use_their_own_weights(clone):
    model, tokens = moekit.patch(small_model("mixtral")), random_tokens()
    twin = clone(model)
    expected = twin(tokens).logits
    nn.init.zeros_(model.model.layers[0].mlp.gate.weight)
    assert torch.equal(twin(tokens).logits, expected)


def test_a_pickled_model_runs_in_a_fresh_process(tmp_path):
    tokens = random_tokens()
    models = [moekit.patch(small_model(family)) for family in ("gpt_oss", "llama4_text")]
    torch.save([tokens, [(model, model(tokens).logits) for model in models]], tmp_path / "all.pt")
    small_model("mixtral").save_pretrained(tmp_path)
    # moekit comes first here, as the other order is every other test's.
    program = """
import sys, moekit
assert "transformers" not in sys.modules
import torch, transformers
torch.set_num_threads(int(sys.argv[2]))  # PyTorch's own bits depend on it
tokens, models = torch.load(sys.argv[1] + "/all.pt", weights_only=False)
assert all(torch.equal(model(tokens).logits, logits) for model, logits in models)
load = transformers.MixtralForCausalLM.from_pretrained
named = load(sys.argv[1], experts_implementation="moekit")
print(*map(moekit.describe, [named, *dict(models)]))
"""
    command = [sys.executable, "-c", program, tmp_path, str(torch.get_num_threads())]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("route (") == done.stdout.count("expert_ffn") == 6


def test_other_implementations_still_work_behind_a_patched_router():
    model, tokens = small_model("mixtral"), random_tokens()
    expected = model(tokens).logits
    before = moekit.patch(model, batch_invariant=True).get_experts_implementation()
    model.set_experts_implementation("eager")
    assert_close(model(tokens).logits, expected)
    assert moekit.describe(model).count("stock: the model is set to 'eager'") == 2
    assert "expert_ffn" not in operations_run(lambda: model(tokens))
    model.set_experts_implementation(before)
    assert moekit.describe(model).count("expert_ffn (swiglu), batch-invariant") == 2


@pytest.mark.parametrize("family", ["gpt_oss", "llama4_text"])
@pytest.mark.parametrize("way", ["from_pretrained", "from_config", "set"])
def test_choosing_moekit_by_name_is_patching(family, way, tmp_path):
    model, tokens = small_model(family), random_tokens()
    if way == "from_pretrained":
        model.save_pretrained(tmp_path)
        named = type(model).from_pretrained(tmp_path, experts_implementation="moekit")
    elif way == "from_config":
        config = copy.deepcopy(model.config)
        named = AutoModelForCausalLM.from_config(config, experts_implementation="moekit").eval()
        named.load_state_dict(model.state_dict())
    else:
        named = copy.deepcopy(model)
        named.set_experts_implementation("moekit")
    assert moekit.describe(named) == moekit.describe(moekit.patch(model))
    assert torch.equal(named(tokens).logits, model(tokens).logits)
    assert operations_run(lambda: moekit.unpatch(named)(tokens)) == set()


def test_only_what_is_named_is_patched():
    model, tokens = small_model("mixtral"), random_tokens()
    other, x = type(model)(model.config), torch.randn(1, 3, 32)
    first, second = (layer.mlp for layer in model.model.layers)
    moekit.patch(model.model.layers[0])
    assert runs_moekit(lambda: first(x))
    assert operations_run(lambda: second(x)) == set()
    model.set_experts_implementation("batched_mm")  # as `generate` may, for its own decoding
    assert runs_moekit(lambda: first(x))
    moekit.patch(model)
    assert operations_run(lambda: other(tokens)) == set()
    moekit.unpatch(moekit.patch(other))
    assert runs_moekit(lambda: second(x))


def test_routers_return_the_ids_of_topk():
    router = moekit.patch(small_model("mixtral")).model.layers[0].mlp.gate
    assert router(torch.randn(3, 32))[2].dtype == torch.int64


@pytest.mark.parametrize(
    ("family", "name", "value"),
    [
        ("qwen3_moe", "top_k", 2),
        ("qwen3_moe", "norm_topk_prob", False),
        ("deepseek_v3", "routed_scaling_factor", 0.3),
        ("deepseek_v3", "topk_group", 3),
        ("deepseek_v4", "score_fn", nn.Sigmoid()),
    ],
)
def test_a_router_may_be_changed_after_patching(family, name, value):
    stock, tokens = small_model(family), random_tokens()
    model = moekit.patch(copy.deepcopy(stock))
    for layer in *stock.model.layers, *model.model.layers:
        setattr(layer.mlp.gate, name, value)
    assert_close(model(tokens).logits, stock(tokens).logits, rtol=1e-4, atol=1e-5)
    assert runs_moekit(lambda: model(tokens))


def test_patching_leaves_the_random_numbers_alone():
    model = small_model("ernie4_5_moe")
    before = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        moekit.patch(model)
    assert torch.equal(torch.get_rng_state(), before)
    assert moekit.describe(model).count("route (softmax, top 2, selection bias)") == 2


def test_a_router_that_turns_autocast_off_still_does():
    router = moekit.patch(small_model("ernie4_5_moe")).model.layers[0].mlp.gate
    x = torch.randn(5, 32)
    with torch.autocast("cpu"):
        logits = router(x)[0]
    assert torch.equal(logits, router(x)[0])


def test_float32_master_weights_reach_expert_ffn_in_16_bits(device, monkeypatch):
    asked = []
    monkeypatch.setattr(
        "moekit._transformers.experts.own_products_win", lambda x, *_: not asked.append(x.dtype)
    )
    model, tokens = moekit.patch(small_model("gpt_oss", device)), random_tokens(device)
    with torch.autocast(device, torch.bfloat16):
        assert operations_run(lambda: model(tokens)) == {"route", "expert_ffn"}
        loss = model(tokens, labels=tokens).loss
    loss.backward()
    assert set(asked) == {torch.bfloat16}
    assert all(p.grad.dtype == torch.float32 and p.grad.any() for p in model.parameters())


class NoCastOfStacks(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert not (
            func is torch.ops.aten._to_copy.default and args[0].ndim == 3 and len(args[0]) == 4
        )
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "llama4_text"])
@pytest.mark.parametrize("pays", [False, True])
def test_autocast_on_a_cpu_casts_no_large_stack(family, pays, monkeypatch):
    monkeypatch.setattr("moekit._transformers.experts.cast_pays", lambda *_: pays)
    monkeypatch.setattr("moekit._transformers.choice._MANY_WEIGHTS", 1)
    # With every expert chosen, rounding cannot change the choice.
    sizes = dict(num_local_experts=4, num_experts_per_tok=4, intermediate_size=96)
    layer = small_model(family, **sizes).model.layers[0]
    block, x = getattr(layer, "mlp", None) or layer.feed_forward, torch.randn(1, 24, 32)

    def results(enabled):
        with torch.autocast("cpu", enabled=enabled):
            y = block(x)
        y = (y[0] if isinstance(y, tuple) else y).float()
        return y, *torch.autograd.grad(y.square().sum(), block.experts.parameters())

    exact = results(False)
    moekit.patch(block)
    with NoCastOfStacks():
        got = results(True)
    assert all((a - b).norm() < 0.02 * b.norm() for a, b in zip(got, exact, strict=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("family", ["qwen2_moe", "gpt_oss", "deepseek_v3", "llama4_text", "phimoe"])
def test_a_batch_invariant_block_generates_the_bits_that_it_trains_on(family, dtype, device):
    model = small_model(family, device, hidden_size=136).to(dtype)
    block = model.model.layers[0].get_submodule("feed_forward" if "llama" in family else "mlp")
    x = torch.randn(1, 67, 136, device=device, dtype=dtype)

    def run(x):
        y = block(x)
        return (y[0] if isinstance(y, tuple) else y).view(x.shape)

    expected = run(x)
    moekit.patch(model, batch_invariant=True)
    trained = run(x)
    with torch.inference_mode():
        generated = torch.cat([run(token) for token in x.split(1, 1)], 1)
    assert torch.equal(trained, generated)
    if dtype == torch.float32:
        assert_close(trained, expected, rtol=1e-4, atol=1e-4)
        gradients = [torch.autograd.grad(y.sum(), block.parameters()) for y in (trained, expected)]
        assert_close(*gradients, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("change", ["tokens", "ids"])
def test_hooks_between_router_and_experts_are_honoured(change):
    def interfere(experts, args):
        return (
            (args[0] * 2, *args[1:])
            if change == "tokens"
            else (args[0], args[1].sub_(7).abs_(), args[2])
        )

    block, x = small_model("mixtral").model.layers[0].mlp, torch.randn(1, 5, 32)
    block.experts.register_forward_pre_hook(interfere)
    with torch.no_grad():
        expected = block(x)
        assert_close(moekit.patch(block)(x), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_patched_block_compiles_whole(device, dtype):
    block = moekit.patch(small_model("qwen3_moe", device).to(dtype)).model.layers[0].mlp
    x = torch.randn(2, 9, 32, device=device, dtype=dtype, requires_grad=True)

    def results(run):
        y = run(x)
        return y, torch.autograd.grad(y.sum(), [x, *block.parameters()])

    tolerance = 1e-5 if dtype == torch.float32 else 3e-2
    assert_close(
        results(torch.compile(block, fullgraph=True)),
        results(block),
        rtol=tolerance,
        atol=tolerance,
    )


def test_refusals():
    with pytest.raises(ValueError, match="model: Linear has no experts"):
        moekit.patch(nn.Linear(2, 2))
    with pytest.raises(TypeError, match=r"model: expected a torch\.nn\.Module"):
        moekit.patch("mixtral")
    model = small_model("mixtral").double()
    with pytest.raises(TypeError, match="float64"):
        moekit.patch(model)
    assert moekit.describe(model).count("not patched") == 4
