import copy
import pickle
from functools import partial

import pytest
import torch
from small_models import FAMILIES, UNKNOWN_ROUTERS, random_tokens, small_model
from torch import nn
from torch.testing import assert_close
from transformers import FineGrainedFP8Config, MixtralConfig
from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear
from transformers.integrations.moe import use_experts_implementation

import moekit


def logits_and_gradients(model, tokens):
    model.zero_grad()
    output = model(tokens, labels=tokens, use_cache=False)
    output.loss.backward()
    return output.logits.detach(), {
        name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None
    }


def operations_run(monkeypatch, action):
    names, run = set(), moekit._native.run
    with monkeypatch.context() as patched:
        patched.setattr(
            moekit._native,
            "run",
            lambda host, name, *rest: names.add(name) or run(host, name, *rest),
        )
        action()
    return names


@pytest.fixture(params=[True, False], ids=["own-products", "torch-products"])
def own_products(request, monkeypatch):
    monkeypatch.setattr("moekit._transformers.experts.own_products_win", lambda *_: request.param)
    return request.param


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_gradients_match_eager(family, device, own_products, monkeypatch):
    model, tokens = small_model(family, device), random_tokens(device)
    expected = logits_and_gradients(model, tokens)
    assert moekit.patch(model) is model
    assert_close(logits_and_gradients(model, tokens), expected, rtol=1e-4, atol=1e-5)
    routing = set() if family in UNKNOWN_ROUTERS else {"route"}
    experts = {"expert_ffn"} if own_products else {"plan", "permute", "activate", "combine"}
    assert (
        operations_run(monkeypatch, lambda: model(tokens)) - {"block_experts"} == routing | experts
    )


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
    model = moekit.patch(small_model(family, gpu).to(dtype))
    for tokens in random_tokens(gpu, 1, 1), random_tokens(gpu, 64, 40):
        with torch.no_grad():
            expected = model(tokens).logits
        assert torch.equal(model(tokens).logits, expected)
        assert operations_run(monkeypatch, partial(model, tokens)) == {"route", "expert_ffn"}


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


def test_unpatch_restores_everything(monkeypatch):
    model, tokens = small_model("mixtral"), random_tokens()
    before = [set(vars(module)) for module in model.modules()]
    keys = list(model.state_dict())
    moekit.patch(moekit.patch(model))
    assert model.config._experts_implementation == "moekit"
    assert list(model.state_dict()) == keys
    assert "moekit" not in model.config.to_json_string()
    moekit.unpatch(model)
    assert model.config._experts_implementation == "eager"
    assert [set(vars(module)) for module in model.modules()] == before
    assert operations_run(monkeypatch, lambda: model(tokens)) == set()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_use_their_own_weights(clone):
    model, tokens = moekit.patch(small_model("mixtral")), random_tokens()
    twin = clone(model)
    expected = twin(tokens).logits
    nn.init.zeros_(model.model.layers[0].mlp.gate.weight)
    assert torch.equal(twin(tokens).logits, expected)


def test_other_implementations_still_work_behind_a_patched_router():
    model, tokens = small_model("mixtral"), random_tokens()
    expected = model(tokens).logits
    moekit.patch(model).set_experts_implementation("eager")
    assert_close(model(tokens).logits, expected)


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


def test_a_router_that_departs_from_its_family_is_left_alone(monkeypatch):
    model, tokens = small_model("mixtral"), random_tokens()
    router = type(model.model.layers[0].mlp.gate)
    stock = router.forward
    monkeypatch.setattr(
        router,
        "forward",
        lambda self, x: [part * 2 if i == 1 else part for i, part in enumerate(stock(self, x))],
    )
    expected = model(tokens).logits
    assert_close(moekit.patch(model)(tokens).logits, expected)


def custom_experts(width, own_gate, **flags):
    @use_experts_implementation(**flags)
    class Experts(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn = 4, nn.PReLU() if own_gate else nn.SiLU()
            self.first = "gate_up_proj" if flags["has_gate"] else "up_proj"
            for name, outputs, inputs in (
                (self.first, width * (1 + flags["has_gate"]), 16),
                ("down_proj", 16, width),
            ):
                shape = (inputs, outputs) if flags["is_transposed"] else (outputs, inputs)
                setattr(self, name, nn.Parameter(torch.randn(4, *shape) / 4))
                setattr(
                    self,
                    f"{name}_bias",
                    nn.Parameter(torch.randn(4, outputs)) if flags["has_bias"] else None,
                )

        def project(self, name, expert, x):
            weight = getattr(self, name)[expert]
            y = x @ (weight if self.is_transposed else weight.T)
            return y + getattr(self, f"{name}_bias")[expert] if self.has_bias else y

        def forward(self, x, ids, weights):
            y = torch.zeros_like(x)
            for expert in range(4):
                h = self.project(self.first, expert, x)
                gate, up = h.chunk(2, -1) if self.is_concatenated else (h[:, 0::2], h[:, 1::2])
                h = (
                    self.act_fn(h)
                    if not self.has_gate
                    else self._apply_gate(h)
                    if own_gate
                    else self.act_fn(gate) * up
                )
                y = y + (weights * (ids == expert)).sum(1, keepdim=True) * self.project(
                    "down_proj", expert, h
                )
            return y

    if own_gate:
        Experts._apply_gate = lambda self, h: self.act_fn(h[:, :width]) - h[:, width:].tanh()
    return Experts(MixtralConfig(experts_implementation="eager"))


@pytest.mark.parametrize("width", [8, 6])
@pytest.mark.parametrize(
    "variant", ["plain", "is_transposed", "has_bias", "interleaved", "ungated", "own_gate"]
)
def test_variants_of_the_experts_interface_with_id_e(
    device, variant, width, own_products, monkeypatch
):
    flags = dict(
        is_transposed=variant == "is_transposed",
        has_bias=variant in ("has_bias", "own_gate"),
        is_concatenated=variant != "interleaved",
        has_gate=variant != "ungated",
    )
    experts = custom_experts(width, variant == "own_gate", **flags).to(device)
    x, weights = (torch.randn(11, n, device=device, requires_grad=True) for n in (16, 3))
    ids = torch.tensor([0, 1, 3, 4], device=device)[torch.randint(4, (11, 3))]

    def results():
        y = experts(x, ids, weights)
        return y, torch.autograd.grad(y.square().sum(), [x, weights, *experts.parameters()])

    expected = results()
    moekit.patch(experts)
    assert_close(results(), expected, rtol=1e-4, atol=1e-3)
    products = {"grouped_mm" if variant == "own_gate" else "expert_ffn"} if own_products else set()
    assert operations_run(monkeypatch, results) & {"grouped_mm", "expert_ffn"} == products


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(device, reentrant):
    model, tokens = moekit.patch(small_model("qwen3_moe", device)).train(), random_tokens(device)
    expected = logits_and_gradients(model, tokens)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_close(logits_and_gradients(model, tokens), expected)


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
    assert model.config._experts_implementation == "eager"
