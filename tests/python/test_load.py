"""`moekit.load`, against the expanded models of transformers and compressed-tensors."""

import copy
import json
import re

import pytest
import torch
from checkpoints import as_deepseek_v3, as_deepseek_v4, as_gpt_oss, by_compressed_tensors, rewrite
from small_models import random_tokens, small_model
from test_commands import save
from transformers import AutoModelForCausalLM

import moekit
from moekit._checkpoints import packing
from moekit._cli.main import main
from moekit._core import native
from moekit._transformers.packed import Packed

WIDE = dict(hidden_size=128, intermediate_size=128, num_hidden_layers=1)
FP8 = dict(quant_method="fp8", activation_scheme="dynamic", weight_block_size=[128, 128])
SHIPPED = {
    "gpt_oss": (dict(intermediate_size=64), as_gpt_oss, dict(quant_method="mxfp4")),
    "deepseek_v3": (WIDE | dict(moe_intermediate_size=256), as_deepseek_v3, FP8),
    "deepseek_v4": (
        dict(intermediate_size=64, moe_intermediate_size=64),
        as_deepseek_v4,
        FP8 | dict(scale_fmt="ue8m0"),
    ),
}


def shipped(family, folder):
    sizes, change, quantization = SHIPPED[family]
    return rewrite(save(small_model(family, **sizes), folder), change, quantization)


def packed_experts(model):
    return [m for m in model.modules() if isinstance(getattr(m, "down_proj", None), Packed)]


def results(model, tokens):
    """The logits, and gradients that pass through the experts and their routing weights."""
    logits = model(tokens.to(model.device)).logits
    wanted = [
        p for name, p in model.named_parameters() if re.search(r"embed|(gate|router)\.w", name)
    ]
    return [part.cpu() for part in (logits, *torch.autograd.grad(logits.square().sum(), wanted))]


def assert_twins(model, twin, tolerance=1e-5):
    assert len(packed_experts(model)) == sum(
        name.endswith(".experts") for name, _ in twin.named_modules()
    )
    tokens = random_tokens()
    for got, expected in zip(results(model, tokens), results(twin, tokens), strict=True):
        torch.testing.assert_close(
            got, expected, rtol=0, atol=tolerance * expected.abs().max().item()
        )


@pytest.mark.parametrize("family", SHIPPED)
def test_shipped_layouts_match_the_model_that_transformers_expands(tmp_path, device, family):
    folder = shipped(family, tmp_path)
    model = moekit.load(folder, device_map=device)
    rewrite(folder, lambda *_: None, SHIPPED[family][2] | {"dequantize": True})
    twin = AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager").float()
    assert not packed_experts(twin)
    assert_twins(model, twin)
    assert model.name_or_path == folder
    assert ("fp8" if family == "deepseek_v3" else "mxfp4") in moekit.describe(model)
    assert torch.equal(
        *(
            m.generate(random_tokens(m.device)[:1] * 0 + 5, max_new_tokens=3).cpu()
            for m in (model, twin)
        )
    )


@pytest.mark.parametrize(
    "preset",
    "FP8 FP8_DYNAMIC FP8_BLOCK MXFP8A16 W4A16 W4A16_ASYM W4A8 W4AFP8 MXFP4A16 NVFP4".split(),  # noqa: SIM905
)
def test_what_compressed_tensors_packs(tmp_path, preset):
    twin = small_model("mixtral", **WIDE | dict(intermediate_size=256, num_local_experts=3))
    model = moekit.load(by_compressed_tensors(twin, preset, tmp_path))
    # It unpacks NVFP4 to bfloat16.
    for name, packed in packed_experts(model)[0].named_children():
        if isinstance(packed, Packed):
            ours, theirs = (
                packed.expand(torch.float32, False),
                getattr(twin.model.layers[0].mlp.experts, name),
            )
            torch.testing.assert_close(ours, theirs, rtol=2**-8 if preset == "NVFP4" else 0, atol=0)
    assert_twins(model, twin, 2e-2 if preset == "NVFP4" else 1e-5)


def test_modelopt_needs_no_config(tmp_path):
    def as_modelopt(name, tensor):
        if ".experts." not in name:
            return None
        w = moekit.quantize_weights(tensor[None], "nvfp4")
        decoded[name] = w.dequantize(torch.float32)[0]
        parts = {"": w.codes[0], "_scale": w.scales[0], "_scale_2": w.global_scales[0]}
        unused = {name.replace("weight", "input_scale"): torch.tensor(0.3)}
        return {name + end: part for end, part in parts.items()} | unused

    floats, decoded = small_model("qwen3_moe"), {}
    rewrite(save(floats, tmp_path), as_modelopt)
    plain = rewrite(save(floats, tmp_path / "plain"), lambda name, t: {name: decoded.get(name, t)})
    model, found = moekit.load(tmp_path.parent, subfolder=tmp_path.name, output_loading_info=True)
    assert not any(found.values())
    assert_twins(model, AutoModelForCausalLM.from_pretrained(plain))
    model.save_pretrained(tmp_path / "saved")  # whose gates and ups have other global scales
    assert '"quant_method": "moekit"' in (tmp_path / "saved" / "config.json").read_text()
    assert_twins(moekit.load(tmp_path / "saved"), model, 0)


def test_fp8_blocks_of_another_size(tmp_path):
    def in_blocks(name, tensor):
        if ".experts." not in name:
            return None
        scales = torch.rand(-(-len(tensor) // 32), tensor.shape[1] // 16) + 0.5
        codes = tensor.to(torch.float8_e4m3fn)
        tensor.copy_(codes.float() * torch.kron(scales, torch.ones(32, 16))[: len(tensor)])
        decoded[name] = tensor.clone()
        return {name: codes, f"{name}_scale_inv": scales}

    decoded, model = {}, small_model("mixtral")
    folder = rewrite(
        save(model, tmp_path / "fp8"), in_blocks, FP8 | dict(weight_block_size=[32, 16])
    )
    plain = rewrite(save(model, tmp_path / "plain"), lambda name, t: {name: decoded.get(name, t)})
    assert_twins(moekit.load(folder), AutoModelForCausalLM.from_pretrained(plain))


@pytest.mark.parametrize(
    ("family", "format"),
    [
        *(("mixtral", "fp8"), ("granitemoe", "int4"), ("gpt_oss", "mxfp4")),
        *(("nemotron_h", "nvfp4"), ("mixtral", "nvfp4")),
    ],
)
def test_quantising_while_loading(tmp_path, family, format):
    twin = small_model(family, intermediate_size=64)
    twin.generation_config.max_new_tokens = 7
    twin.save_pretrained(tmp_path, max_shard_size="100KB")
    model = moekit.load(tmp_path, quantize=format, attn_implementation="eager", use_cache=False)
    assert model.generation_config.max_new_tokens == 7 and not model.config.use_cache
    for name, stack in twin.state_dict().items():
        if name.endswith(("up_proj", "down_proj")):
            stack = stack.mT if family == "gpt_oss" else stack
            for part in stack.chunk(2 if format == "fp8" and "gate" in name else 1, 1):
                part.copy_(moekit.quantize_weights(part, format).dequantize(torch.float32))
    assert_twins(model, twin)


@pytest.mark.parametrize("format", ["fp8", "q8_0"])
def test_a_joined_stack_whose_tiles_would_also_fit_halves(tmp_path, format):
    twin = small_model("gpt_oss", intermediate_size=224)
    model = moekit.load(save(twin, tmp_path), quantize=format)
    for ours, theirs in zip(packed_experts(model), twin.model.layers, strict=True):
        for name in "gate_up_proj", "down_proj":
            stack = getattr(theirs.mlp.experts, name).data
            stack.copy_(moekit.quantize_weights(stack.mT, format).dequantize(torch.float32).mT)
            assert torch.equal(getattr(ours, name).expand(torch.float32, True), stack)
    assert_twins(model, twin)


def test_a_packed_model_is_small_and_stays_packed(tmp_path):
    folder = save(small_model("mixtral", **WIDE), tmp_path)
    plain, model = moekit.load(folder), moekit.load(folder, quantize="int4")
    assert "expert_ffn" in moekit.describe(plain) and not packed_experts(plain)
    assert model.get_memory_footprint() < plain.get_memory_footprint() / 3
    before = packed_experts(model)[0].down_proj.expand(torch.float32, False)
    halved = moekit.patch(copy.deepcopy(model).bfloat16(), batch_invariant=True)
    assert torch.equal(packed_experts(halved)[0].down_proj.expand(torch.float32, False), before)
    tokens = random_tokens()
    with moekit.record(model) as routes:
        expected = model(tokens).logits
    with moekit.replay(halved, routes):  # or a near tie would decide the difference
        assert (halved(tokens).logits - expected).norm() < 0.02 * expected.norm()
    experts = packed_experts(model)[0]
    given = torch.randn(5, 128), *moekit.route(torch.randn(5, 8), 2)
    assert torch.equal(
        torch.compile(experts, fullgraph=True, backend="aot_eager")(*given), experts(*given)
    )
    with pytest.raises(ValueError, match="experts are packed"):
        moekit.unpatch(model)


def test_patching_again_can_allow_quantised_tokens(tmp_path):
    folder = save(small_model("mixtral", **WIDE | dict(hidden_size=512)), tmp_path)
    model, tokens = moekit.load(folder, quantize="mxfp4"), random_tokens()
    exact = model(tokens).logits
    rounded = moekit.patch(model, quantize_tokens=True)(tokens).logits
    assert (rounded - exact).norm() < 0.05 * exact.norm()
    # The portable kernels keep them exact.
    assert not torch.equal(rounded, exact) or native.CPU_VARIANT == "portable"


def test_a_gate_that_moekit_does_not_know(tmp_path):
    folder = save(small_model("mixtral", intermediate_size=64, hidden_act="tanh"), tmp_path)
    model, twin = (
        moekit.load(folder, quantize="mxfp4"),
        AutoModelForCausalLM.from_pretrained(folder),
    )
    assert "their own gate" in moekit.describe(model)
    for name, stack in twin.state_dict().items():
        if ".experts." in name:
            stack.copy_(moekit.quantize_weights(stack, "mxfp4").dequantize(torch.float32))
    assert_twins(model, twin)


FIRST = "model.layers.0.mlp.experts.0.down_proj.weight"


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        (
            f"{FIRST}_scale_inv",
            lambda t: {},
            rf"{FIRST}: expected floats, .* got F8_E4M3 without any",
        ),
        (
            f"{FIRST}_scale_inv",
            lambda t: {f"{FIRST}_scale_inv": t.repeat(3, 1)},
            rf"{FIRST}_scale_inv: \[3, 2\] in F32 does not fit {FIRST} as fp8",
        ),
        (
            FIRST.replace("0.down", "3.down"),
            lambda t: {FIRST.replace("0.down", "3.down"): t[:64]},
            rf"experts.3.down_proj.weight: expected the shapes and types of {FIRST}",
        ),
        (
            FIRST,
            lambda t: {FIRST: t, f"{FIRST}_g_idx": torch.arange(256)},
            rf"{FIRST}_g_idx: .* further",
        ),
        (FIRST, lambda t: {}, f"{FIRST}: the checkpoint lacks this tensor"),
        (
            FIRST,
            lambda t: {FIRST: t.float()},
            f"{FIRST}: expected codes, as in the rest of its layer",
        ),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(tmp_path, name, change, words):
    folder = rewrite(
        shipped("deepseek_v3", tmp_path), lambda n, t: change(t) if n == name else None
    )
    with pytest.raises(ValueError, match=words):
        moekit.load(folder)


def test_other_refusals(tmp_path):
    folder = shipped("gpt_oss", tmp_path / "packed")
    with pytest.raises(ValueError, match=r"quantize: .*gate_up_proj_blocks is already in mxfp4"):
        moekit.load(folder, quantize="int4")
    with pytest.raises(ValueError, match="quantize: expected None or one of 'fp8'"):
        moekit.load(folder, quantize="nf4")
    with pytest.raises(
        ValueError, match=r"gate_up_proj_blocks: expected weights that make up \[8, 64"
    ):
        moekit.load(folder, intermediate_size=32)
    with pytest.raises(ValueError, match=r"w2\.weight: cannot be quantised as mxfp4 .* got 48"):
        moekit.load(save(small_model("mixtral"), tmp_path / "plain"), quantize="mxfp4")
    with pytest.raises(ValueError, match="quantize: expected a format with group"):
        moekit.load(folder, group=64)
    rotated = {"quant_method": "quark", "algo_config": [{"name": "rotation"}]}
    for config, words in [
        ({"quant_method": "hqq"}, "the method 'hqq'"),
        ({"quant_method": "awq", "version": "GEMV"}, "awq's layout 'gemv'"),
        ({"quant_method": "quark", "all": {"weight": {"dtype": "int4"}}}, "Quark's int4"),
        ({"group_size": 64, "bits": 4}, "MLX's layout"),
        (rotated, "transformed weights"),
    ]:
        with pytest.raises(
            ValueError, match=rf"^model\.layers\.0\..*_blocks: expected .* got {words}"
        ):
            moekit.load(rewrite(folder, lambda *_: None, config))


@pytest.fixture
def check(capsys):
    def run(folder, *more):
        given = "--prompt", "w5 w6", "--tokens", "3", "--device", "cpu"
        return main(["check", str(folder), *more, *given]), "".join(capsys.readouterr()[::-1])

    return run


@pytest.mark.parametrize("kind", ["gpt_oss", "deepseek_v3", "W4A16", "FP8_DYNAMIC"])
def test_check_notices_wrong_loading_and_wrong_kernels(tmp_path, check, monkeypatch, kind):
    if kind in SHIPPED:
        folder = shipped(kind, tmp_path)
    else:
        twin = small_model("qwen3_moe", **WIDE | dict(moe_intermediate_size=128, num_experts=4))
        folder = by_compressed_tensors(twin, kind, save(twin, tmp_path))
        stated = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
        rewrite(folder, lambda *_: None, stated | {"ignore": ["lm_head"]})
    status, printed = check(folder)
    assert status == 0 and "\nloaded: " in printed and re.search(r"memory: [\d.]+ MiB", printed), (
        printed
    )
    with monkeypatch.context() as faults:
        take = packing._Stack.take
        faults.setattr(packing._Stack, "take", lambda *given: take(*given).roll(1, 0))
        status, printed = check(folder)
        assert status == 1 and printed.endswith("read this checkpoint differently.\n")
    layer = moekit.expert_ffn
    monkeypatch.setattr("moekit._transformers.experts.expert_ffn", lambda *a, **k: -layer(*a, **k))
    assert check(folder)[0] == 1


def test_check_ends_on_what_rounding_cost(tmp_path, check):
    model = small_model("mixtral", **WIDE)
    torch.nn.init.normal_(model.lm_head.weight)
    folder = save(model, tmp_path)
    for format, expected in ("int4", 3), ("q8_0", 0):
        status, printed = check(folder, "--quantize", format)
        packed, plain = map(float, re.search(r"memory: (\S+) MiB, from (\S+)", printed).groups())
        of_moekit, of_format = map(float, re.findall(r"KL divergence (-?\d\S+)", printed))
        assert status == expected and packed < plain / 2 and abs(of_moekit) < 1e-5 < of_format
        assert printed.splitlines()[-1].startswith(f"Rounding to {format} cost a mean KL")
    status, printed = check(shipped("deepseek_v3", tmp_path / "fp8"), "--quantize", "int4")
    assert "\nloaded: " in printed and printed.splitlines()[-1].startswith("Rounding to int4")


def test_check_says_what_it_could_not_check_or_find(tmp_path, check):
    folder = rewrite(shipped("deepseek_v3", tmp_path), lambda *_: None, {"quant_method": "w4afp8"})
    status, printed = check(folder)
    assert status == 3 and printed.endswith("but the loading is NOT checked.\n")
    status, printed = check(rewrite(folder, lambda n, _: {} if "gate.weight" in n else None))
    assert status == 2 and "mlp.gate.weight: missing" in printed.splitlines()[-1]
