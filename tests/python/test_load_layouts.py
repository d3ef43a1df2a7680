"""The layouts that people download, against twins that hold the decoded weights."""

import codecs
import json
import resource
import sys
from pathlib import Path

import pytest
import torch
from checkpoints import AWQ_ORDER, by_compressed_tensors, rewrite, words
from safetensors.torch import load_file
from small_models import random_tokens, small_model
from test_commands import save
from test_load import FP8, WIDE, assert_twins, packed_experts, shipped
from transformers import AutoModelForCausalLM, DeepseekV3ForCausalLM, FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

import moekit

SMALL = WIDE | dict(num_local_experts=2)


def integers(shape, group, bits=4):
    """Codes, zero points and scales, each input's group, and the weights."""
    index = torch.arange(shape[1]) // group
    codes = torch.randint(1 << bits, shape)
    zeros = torch.randint(1 << bits, (shape[0], int(index[-1]) + 1))
    scales = ((torch.rand(zeros.shape) + 0.5) / (4 << bits)).half()
    return codes, zeros, scales, index, (codes - zeros[:, index]) * scales[:, index].float()


def gptq(name, shape, group=32, lowered=1, bits=4, shuffled=False):
    codes, zeros, scales, index, weights = integers(shape, group, bits)
    order = torch.randperm(shape[1]) if shuffled else slice(None)
    parts = {
        "qweight": words(codes[:, order], bits).T,
        "qzeros": words((zeros.T - lowered) % (1 << bits), bits),
        "scales": scales.T,
        "g_idx": index[order].int(),
    }
    return {name.replace("weight", k): part for k, part in parts.items()}, weights[:, order]


def awq(name, shape):
    codes, zeros, scales, _, weights = integers(shape, 32)
    order = AWQ_ORDER
    parts = dict(qweight=words(codes.T, 4, order), qzeros=words(zeros.T, 4, order), scales=scales.T)
    return {name.replace("weight", k): part for k, part in parts.items()}, weights


def fp8(name, shape, block=(128, 128), exponents=False):
    codes = torch.randn(shape).to(torch.float8_e4m3fn)
    powers = torch.randint(-6, -2, [-(-size // b) for size, b in zip(shape, block, strict=True)])
    rows, columns = (torch.arange(size) // b for size, b in zip(shape, block, strict=True))
    scales = (powers + 127).byte() if exponents else 2.0**powers
    weights = codes.float() * 2.0 ** powers[rows][:, columns]
    return {name: codes, f"{name}_scale_inv": scales}, weights


def w4afp8(name, shape):
    if "experts" not in name:
        return fp8(name, shape)
    codes, scales = torch.randint(-8, 8, shape), torch.rand(shape[0], shape[1] // 128) / 32
    stored = {name: words(codes % 16, 4).view(torch.int8), f"{name}_scale_inv": scales}
    return stored, codes * scales.repeat_interleave(128, 1)


def quark(name, shape):
    codes, powers = torch.randint(16, shape), torch.randint(-6, -3, (shape[0], shape[1] // 32))
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * (1 - codes // 8 * 2)
    stored = {name: words(codes, 4).view(torch.uint8), f"{name}_scale": (powers + 127).byte()}
    return stored, values * 2.0 ** powers.repeat_interleave(32, 1)


def written(folder, make, quantization, **sizes):
    """A checkpoint whose matrices `make` draws, and its twin."""

    def change(name, tensor):
        if ".experts." not in name and "self_attn" not in name:
            return None
        stored, decoded[name] = make(name, tensor.shape)
        return stored

    decoded, model = {}, small_model("mixtral", **SMALL | sizes)
    packed = rewrite(save(model, folder / "packed"), change, quantization)
    plain = rewrite(save(model, folder / "plain"), lambda name, t: {name: decoded.get(name, t)})
    return packed, AutoModelForCausalLM.from_pretrained(plain, experts_implementation="eager")


GPTQ = dict(quant_method="gptq", bits=4, group_size=32)
ROUND = GPTQ | dict(quant_method="auto-round")
LAYOUTS = {
    "gptq": (gptq, GPTQ),
    "gptq_v2": (lambda *a: gptq(*a, lowered=0), GPTQ | dict(checkpoint_format="gptq_v2")),
    "gptq by row": (lambda *a: gptq(*a, group=128), GPTQ | dict(group_size=-1)),
    "groups of 96, which look like 64": (lambda *a: gptq(*a, group=96), GPTQ | dict(group_size=96)),
    "attention in 8 bits and out of order": (
        lambda name, shape: gptq(name, shape, 32, 1, *(8, True) * ("attn" in name)),
        GPTQ | dict(desc_act=True),
    ),
    "awq": (awq, GPTQ | dict(quant_method="awq", version="GEMM")),
    "auto_round:auto_gptq": (gptq, ROUND | dict(packing_format="auto_round:auto_gptq")),
    "auto_round:auto_awq": (awq, ROUND | dict(packing_format="auto_round:auto_awq")),
    "auto_round": (lambda *a: gptq(*a, lowered=0), ROUND | dict(packing_format="auto_round")),
    "mxfp8": (
        lambda *a: fp8(*a, (1, 32), True),
        dict(quant_method="mxfp8", weight_block_size=[1, 32]),
    ),
    "blocks of 96": (lambda *a: fp8(*a, (96, 96)), FP8 | dict(weight_block_size=[96, 96])),
    "huge blocks": (lambda *a: fp8(*a, (2**28, 32)), FP8 | dict(weight_block_size=[2**28, 32])),
    "w4afp8": (w4afp8, dict(quant_method="w4afp8")),
    "quark": (
        quark,
        dict(
            quant_method="quark", global_quant_config={"weight": dict(dtype="fp4", group_size=32)}
        ),
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_gives_its_decoded_twin(tmp_path, device, layout):
    folder, twin = written(tmp_path, *LAYOUTS[layout])
    assert_twins(moekit.load(folder, device_map=device), twin, 1e-4)


def test_fp8_whose_joined_tiles_would_fit_either_way(tmp_path):
    folder, twin = written(tmp_path, fp8, FP8, intermediate_size=224)
    assert_twins(moekit.load(folder), twin, 1e-4)
    # transformers' own FP8 experts have the gates' and ups' scales joined, with no word of that.
    others = [name for name, part in twin.named_modules() if isinstance(part, torch.nn.Linear)]
    replace_with_fp8_linear(twin, others, FineGrainedFP8Config(), pre_quantized=True)
    with pytest.raises(ValueError, match=r"width 224 .* open them with moekit\.load"):
        moekit.patch(twin)


INT4 = dict(type="int", num_bits=4, strategy="group", group_size=32)
INT8 = dict(type="int", num_bits=8, strategy="channel")
UNEVEN_FP8 = dict(type="float", num_bits=8, strategy="channel", symmetric=False)


@pytest.mark.parametrize(
    "attention", [INT8, INT8 | dict(symmetric=False), INT4 | dict(group_size=64), UNEVEN_FP8]
)
def test_mixed_schemes(tmp_path, attention):
    twin = small_model("mixtral", **SMALL)
    assert_twins(moekit.load(by_compressed_tensors(twin, (INT4, attention), tmp_path)), twin, 1e-4)


@pytest.mark.parametrize(("experts", "what"), [(INT8, "int8"), (UNEVEN_FP8, "FP8 with zero")])
def test_experts_that_the_kernels_lack_are_refused_or_rounded(tmp_path, experts, what):
    twin = small_model("mixtral", **SMALL)
    folder = by_compressed_tensors(twin, (experts, INT8), tmp_path)
    with pytest.raises(ValueError, match=rf"experts\.0\.gate_proj\.weight.*got {what}.*quantize"):
        moekit.load(folder)
    assert_twins(moekit.load(folder, "q8_0"), rounded(twin, "q8_0"), 1e-4)


@torch.no_grad()
def rounded(model, *choices, **more):
    for name, stack in model.named_parameters():
        if ".experts." in name:
            stack.copy_(moekit.quantize_weights(stack, *choices, **more).dequantize(stack.dtype))
    return model


def test_an_fp8_release_goes_to_four_bits_with_every_choice(tmp_path):
    folder, twin = written(tmp_path, fp8, FP8)
    model = moekit.load(folder, "int4", group=64, zero_points=True, batch_invariant=True)
    assert "on int4 weights, batch-invariant" in moekit.describe(model)
    assert_twins(model, rounded(twin, "int4", 64, zero_points=True), 1e-4)
    (experts,) = packed_experts(moekit.load(folder, quantize_tokens=True))
    assert moekit._transformers.settings.settings_of(experts).quantize_tokens


def test_sizes_in_the_config_that_cannot_be(tmp_path):
    folder, _ = written(tmp_path, fp8, FP8)
    for block in [0, 0], [128], [128, 128, 128], 128:
        with pytest.raises(ValueError, match="two positive sizes as weight_block_size"):
            moekit.load(rewrite(folder, lambda *_: None, FP8 | dict(weight_block_size=block)))
    folder, _ = written(tmp_path, gptq, GPTQ | dict(group_size=64))
    with pytest.raises(ValueError, match=r"scales: \[4, 128\] .* a scale for each 1 x 64"):
        moekit.load(folder)


def without(folder, ending):
    """Takes out the first tensor whose name has that ending, and returns its name."""
    lost = min(n for n in load_file(Path(folder) / "model.safetensors") if n.endswith(ending))
    rewrite(folder, lambda name, _: {} if name == lost else None)
    return lost


@pytest.mark.parametrize(
    ("kind", "ending"),
    [
        ("floats", "gate.weight"),
        ("floats", "3.up_proj.weight"),
        ("floats", "lm_head.weight"),
        ("deepseek_v3", "gate.weight"),
        ("deepseek_v3", "e_score_correction_bias"),
        ("gpt_oss", "down_proj_bias"),
        ("NVFP4", "global_scale"),
        ("W4A16_ASYM", "zero_point"),
        ("gptq", "qzeros"),
    ],
)
def test_a_missing_tensor_is_named(tmp_path, kind, ending):
    if kind == "floats":
        folder = save(small_model("qwen3_moe"), tmp_path)
    elif kind == "gptq":
        folder = written(tmp_path, *LAYOUTS[kind])[0]
    elif kind.isupper():
        folder = by_compressed_tensors(small_model("mixtral", **SMALL), kind, tmp_path)
        ending = f"weight_{ending}"
    else:
        folder = shipped(kind, tmp_path)
    with pytest.raises(ValueError, match=f"^{without(folder, ending)}: .*(missing|lacks)"):
        moekit.load(folder)


@pytest.mark.parametrize("quantize", [None, "q8_0"])
def test_an_index_with_a_byte_order_mark_and_more_shards_than_descriptors(tmp_path, quantize):
    twin = small_model("mixtral", intermediate_size=32, num_local_experts=24)
    twin.save_pretrained(tmp_path, max_shard_size=4096)
    index = tmp_path / "model.safetensors.index.json"
    index.write_bytes(codecs.BOM_UTF8 + index.read_bytes())
    limits, used = resource.getrlimit(resource.RLIMIT_NOFILE), len([*Path("/dev/fd").iterdir()])
    resource.setrlimit(resource.RLIMIT_NOFILE, (used + 40, limits[1]))
    try:
        model = moekit.load(tmp_path, quantize)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    tokens, twin = random_tokens(), rounded(twin, quantize) if quantize else twin
    torch.testing.assert_close(model(tokens).logits, twin(tokens).logits)
    index.write_text("{")
    with pytest.raises(ValueError, match=r"index\.json: expected JSON"):
        moekit.load(tmp_path)


OWN_CODE = """
from transformers import DeepseekV3ForCausalLM, PreTrainedConfig
class Config(PreTrainedConfig):
    model_type = "kimi_k2"
class Model(DeepseekV3ForCausalLM):
    pass
"""


def test_kimi_k2_and_a_checkpoints_own_code(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", tmp_path / "code")
    monkeypatch.setattr("sys.path", [*sys.path, str(tmp_path / "code")])
    folder, tokens = Path(shipped("deepseek_v3", tmp_path / "model")), random_tokens()
    expected, config = moekit.load(folder)(tokens).logits, folder / "config.json"
    (folder / "own.py").write_text(OWN_CODE)
    (folder / "old.py").write_text("from transformers import what_is_long_gone")
    stated = json.loads(config.read_text())
    for kind, model_class, trust, name in [
        ("kimi_k2", "old.Model", None, "DeepseekV3ForCausalLM"),
        ("kimi_k2", "old.Model", True, "DeepseekV3ForCausalLM"),
        ("deepseek_v3", None, True, "DeepseekV3ForCausalLM"),
        ("deepseek_v3", "own.Model", True, "Model"),
    ]:
        classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": model_class}
        config.write_text(json.dumps(stated | {"model_type": kind, "auto_map": classes}))
        model = moekit.load(folder, trust_remote_code=trust)
        assert isinstance(model, DeepseekV3ForCausalLM) and type(model).__name__ == name
        assert torch.equal(model(tokens).logits, expected)


def test_an_adapter_over_an_fp8_base(tmp_path):
    peft = pytest.importorskip("peft")
    folder, twin = written(tmp_path, fp8, FP8)
    twin.name_or_path = folder
    settings = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    twin = peft.get_peft_model(twin, settings)
    twin.save_pretrained(tmp_path / "adapter")
    model, tokens = moekit.load(tmp_path / "adapter"), random_tokens()
    assert packed_experts(model)
    torch.testing.assert_close(model(tokens).logits, twin(tokens).logits)


def test_an_adapter_on_experts_is_never_dropped(tmp_path):
    peft = pytest.importorskip("peft")
    (packed, twin), tokens = written(tmp_path, fp8, FP8), random_tokens()
    settings = peft.LoraConfig(
        target_modules=["q_proj"], target_parameters=["experts.down_proj"], init_lora_weights=False
    )
    twin = peft.get_peft_model(twin, settings)
    twin.save_pretrained(tmp_path / "over floats")
    settings.base_model_name_or_path = packed
    twin.save_pretrained(tmp_path / "over fp8")
    expected = twin(tokens).logits
    torch.testing.assert_close(moekit.load(tmp_path / "over floats")(tokens).logits, expected)
    model = moekit.load(tmp_path / "over fp8")
    torch.testing.assert_close(model(tokens).logits, expected, rtol=1e-4, atol=1e-4)


def test_the_order_of_groups(tmp_path):
    def unordered(name, tensor):
        order = torch.full((128,), -1, dtype=torch.int32)
        return {name: tensor, name.replace("scale", "g_idx"): order} if "scale" in name else None

    twin = small_model("mixtral", **SMALL)
    folder = rewrite(by_compressed_tensors(twin, (INT4, INT4), tmp_path), unordered)
    assert_twins(moekit.load(folder), twin, 1e-4)
    folder, twin = written(tmp_path, lambda *a: gptq(*a, shuffled=True), GPTQ)
    with pytest.raises(ValueError, match=r"qweight: .* got groups in the activations' order"):
        moekit.load(folder)
    assert_twins(moekit.load(folder, "q8_0"), rounded(twin, "q8_0"), 1e-4)
