"""Saving a packed model, and opening it again in moekit, transformers and compressed-tensors."""

import json
import os

import pytest
import torch
from checkpoints import by_compressed_tensors
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from small_models import random_tokens, small_model
from test_families import SOURCES
from test_load import SHIPPED, WIDE, shipped
from test_load_families import NOT_PACKED, model_of
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments, modeling_utils

import moekit
from moekit._transformers.packed import packed_in

SIZES = WIDE | dict(intermediate_size=256, num_local_experts=3)


def packed(folder, family="mixtral", quantize="int4", sizes=SIZES, **options):
    if family in ("qwen3_moe", "deepseek_v3", "nemotron_h"):
        sizes = dict(hidden_size=128, moe_intermediate_size=sizes["intermediate_size"])
    small_model(family, **sizes).save_pretrained(folder / "floats")
    return moekit.load(folder / "floats", quantize=quantize, **options)


def method_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]["quant_method"]


@torch.no_grad()
def assert_same(model, other, whole_state=True):
    tokens = random_tokens(model.device)
    assert torch.equal(model(tokens).logits, other(tokens).logits)
    if whole_state:
        torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


def round_trip(model, folder, method, whole_state=True):
    model.save_pretrained(folder, max_shard_size="50KB")
    assert method_of(folder) == method and len(list(folder.glob("*.safetensors"))) > 1
    assert_same(model, moekit.load(folder, device_map=model.device), whole_state)


@torch.no_grad()
def assert_transformers_opens(folder, model):
    if method_of(folder) in ("fp8", "mxfp4"):
        settings = json.loads((folder / "config.json").read_text())
        settings["quantization_config"]["dequantize"] = True  # or it asks the hub for kernels
        (folder / "config.json").write_text(json.dumps(settings))
    twin, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    tokens = random_tokens()
    got, expected = twin(tokens).logits, model(tokens).logits
    # It expands some formats to bfloat16, and then multiplies in that.
    is_rounded = any(part.dtype == torch.bfloat16 for part in twin.parameters())
    assert (got - expected).norm() < (2e-2 if is_rounded else 1e-4) * expected.norm()


@pytest.mark.parametrize("family", ["mixtral", "granitemoe"])
@pytest.mark.parametrize(
    ("format", "options", "method"),
    [
        ("fp8", {}, "fp8"),
        ("fp8", dict(group="row"), "compressed-tensors"),
        ("fp8", dict(group="tensor"), "compressed-tensors"),
        ("fp8", dict(group=32), "compressed-tensors"),
        ("fp8", dict(group=64), "compressed-tensors"),
        ("int4", {}, "compressed-tensors"),
        ("int4", dict(group=64, zero_points=True), "compressed-tensors"),
        ("mxfp4", {}, "compressed-tensors"),
        ("nvfp4", {}, "modelopt"),
        ("q8_0", {}, "moekit"),
    ],
)
def test_each_format_goes_round(tmp_path, device, family, format, options, method):
    model = packed(tmp_path, family, format, device_map=device, **options)
    comes_back_apart = family == "granitemoe" and options.get("group") == "tensor"
    round_trip(model, tmp_path / "saved", method, whole_state=not comes_back_apart)


@pytest.mark.parametrize(
    ("family", "format", "width", "method"),
    [
        ("gpt_oss", "mxfp4", 64, "mxfp4"),
        ("gpt_oss", "int4", 64, "moekit"),  # its gates and ups alternate
        ("granitemoe", "fp8", 224, "moekit"),  # a tile lies across its gates and ups
        ("llama4_text", "int4", 64, "compressed-tensors"),
        ("qwen3_moe", "fp8", 224, "fp8"),
        ("nemotron_h", "int4", 64, "compressed-tensors"),
    ],
)
def test_other_families_go_round(tmp_path, family, format, width, method):
    sizes = dict(intermediate_size=width, hidden_size=256)
    round_trip(packed(tmp_path, family, format, sizes), tmp_path / "saved", method)


@pytest.mark.parametrize("family", SHIPPED)
def test_a_release_keeps_its_layout(tmp_path, family):
    model, saved = moekit.load(shipped(family, tmp_path)), tmp_path / "saved"
    round_trip(model, saved, SHIPPED[family][2]["quant_method"])
    ours = {k: v for file in saved.glob("*.safetensors") for k, v in load_file(file).items()}
    for name, tensor in load_file(tmp_path / "model.safetensors").items():
        if ".experts." in name:
            assert ours[name].dtype == tensor.dtype
            assert torch.equal(ours[name].view(torch.uint8), tensor.view(torch.uint8))
    assert_transformers_opens(saved, model)


@pytest.mark.parametrize(
    ("family", "format", "options"),
    [
        ("mixtral", "int4", {}),
        ("mixtral", "int4", dict(group="row")),
        ("qwen3_moe", "mxfp4", {}),
        ("qwen3_moe", "fp8", dict(group="row")),
        ("deepseek_v3", "int4", dict(group=128)),
    ],
)
def test_transformers_opens_compressed_tensors(tmp_path, family, format, options):
    model = packed(tmp_path, family, format, **options)
    model.save_pretrained(tmp_path / "saved", max_shard_size="200KB")
    assert_transformers_opens(tmp_path / "saved", model)


@pytest.mark.parametrize("preset", ["FP8", "FP8_DYNAMIC", "MXFP8A16", "W4A16_ASYM", "MXFP4A16"])
def test_the_tensors_are_those_that_compressed_tensors_writes(tmp_path, preset):
    from compressed_tensors.quantization import QuantizationConfig

    sizes = SIZES | dict(hidden_size=256)  # or a row of the attention's is one group, a "channel"
    model = moekit.load(by_compressed_tensors(small_model("mixtral", **sizes), preset, tmp_path))
    round_trip(model, tmp_path / "shards", "compressed-tensors")
    model.save_pretrained(tmp_path / "saved")
    files, schemes = [], []
    for folder in tmp_path, tmp_path / "saved":
        files.append(load_file(folder / "model.safetensors"))
        settings = json.loads((folder / "config.json").read_text())["quantization_config"]
        groups = QuantizationConfig.model_validate(settings).config_groups.values()
        fields = "num_bits", "type", "symmetric", "strategy", "group_size"
        schemes.append({(g.format, *(getattr(g.weights, f) for f in fields)) for g in groups})
    assert schemes[0] == schemes[1]
    for name, theirs in files[0].items():
        if ".experts.1.up_proj.weight" in name:
            ours = files[1][name.replace("mlp", "block_sparse_moe").replace("up_proj", "w3")]
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "format"),
    [("granitemoe", "int4"), ("qwen3_moe", "fp8"), ("mixtral", "nvfp4"), ("mixtral", "q8_0")],
)
def test_transformers_fails_on_what_it_cannot_read(tmp_path, family, format):
    sizes = SIZES | dict(intermediate_size=192)  # so FP8's last tile is short
    packed(tmp_path, family, format, sizes).save_pretrained(tmp_path / "saved")
    with pytest.raises((RuntimeError, ValueError), match=r"mismatch|use moekit\.load"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "saved")


def test_a_state_dict_beside_the_original_config(tmp_path):
    model = packed(tmp_path, quantize="nvfp4")
    state, file = model.state_dict(), tmp_path / "floats" / "model.safetensors"
    save_file(state, tmp_path / "state")
    (tmp_path / "state").replace(file)
    assert_same(model, moekit.load(file.parent))
    del state[name := "model.layers.0.mlp.experts.down_proj.global_scales"]
    save_file(state, tmp_path / "state")
    (tmp_path / "state").replace(file)
    with pytest.raises(ValueError, match=f"{name}: the checkpoint lacks"):
        moekit.load(file.parent)


def test_an_offloaded_model_saves(tmp_path):
    model = packed(tmp_path, "granitemoe", sizes=SIZES | dict(tie_word_embeddings=True))
    places = {name: "disk" for name in ("model.layers", "lm_head", "model.embed_tokens")}
    places |= {"model.norm": "cpu", "model.rotary_emb": "cpu"}
    away = moekit.load(
        tmp_path / "floats", "int4", device_map=places, offload_folder=tmp_path / "o"
    )
    away.save_pretrained(tmp_path / "saved")
    assert_same(model, moekit.load(tmp_path / "saved"))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_failed_save_leaves_the_earlier_one(tmp_path, monkeypatch):
    first, folder = packed(tmp_path), tmp_path / "saved"
    second = moekit.load(tmp_path / "floats", quantize="fp8")
    first.save_pretrained(folder, max_shard_size="300KB")
    (folder / "notes.txt").write_text("the user's")
    before = contents(folder)

    def failing(function, calls):
        left = iter(range(calls, -100, -1))

        def call(*args, **options):
            if next(left) == 0:
                raise OSError("No space left on device")
            return function(*args, **options)

        return call

    moves = len(before) - 1
    places = [(modeling_utils, "safe_save_file", 1), *((os, "replace", n) for n in (1, moves + 2))]
    for module, name, calls in places:
        with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
            patch.setattr(module, name, failing(getattr(module, name), calls))
            second.save_pretrained(folder, max_shard_size="200KB")
        assert contents(folder) == before
    for model, size in (second, "1GB"), (moekit.load(folder), "200KB"):  # over its own files
        model.save_pretrained(folder, max_shard_size=size)
        assert_same(model, moekit.load(folder))
        assert (
            len({"model.safetensors", "model.safetensors.index.json"} & set(contents(folder))) == 1
        )
    assert contents(folder)["notes.txt"] == before["notes.txt"]


def with_lora(model):
    torch.manual_seed(1)
    return get_peft_model(model, LoraConfig(target_modules=["q_proj"], init_lora_weights=False))


@pytest.mark.parametrize(
    ("family", "format", "wrap"),
    [("mixtral", "int4", None), ("granitemoe", "q8_0", None), ("mixtral", "fp8", with_lora)],
)
def test_trainer_resumes_bit_for_bit(tmp_path, family, format, wrap):
    start = packed(tmp_path, family, format)
    data = [{"input_ids": row, "labels": row} for row in random_tokens(batch=8)]

    def train(name, resume=None):
        options = dict(per_device_train_batch_size=2, max_steps=4, save_steps=2, learning_rate=1e-2)
        quiet = dict(use_cpu=True, report_to="none", disable_tqdm=True)
        model = (wrap or (lambda model: model))(moekit.load(tmp_path / "floats", quantize=format))
        arguments = TrainingArguments(tmp_path / name, **options, **quiet)
        Trainer(model, arguments, train_dataset=data).train(resume)
        return model.eval()

    whole = train("whole")
    assert_same(whole, train("resumed", str(tmp_path / "whole" / "checkpoint-2")))
    tokens = random_tokens()
    assert not torch.equal(whole(tokens).logits, start(tokens).logits)
    assert_same(
        whole,
        moekit.load(tmp_path / "whole" / "checkpoint-4", None if not wrap else format),
        not wrap,
    )


def test_resuming_over_other_experts_is_refused(tmp_path):
    packed(tmp_path).save_pretrained(tmp_path / "saved")
    other = packed(tmp_path / "other")
    with pytest.raises(ValueError, match=r"experts\.0\.w1\.weight_packed: expected this model's"):
        other.load_state_dict(load_file(tmp_path / "saved" / "model.safetensors"), strict=False)


def test_saving_after_a_merge(tmp_path):
    adapted, tokens = with_lora(packed(tmp_path)), random_tokens()
    expected = adapted(tokens).logits
    merged = adapted.merge_and_unload()
    torch.testing.assert_close(merged(tokens).logits, expected, rtol=1e-3, atol=1e-3)
    round_trip(merged, tmp_path / "saved", "compressed-tensors")


@pytest.mark.parametrize("family", sorted({p.parent.name for p in SOURCES} - set(NOT_PACKED)))
@torch.no_grad()
def test_every_family_reopens_and_resumes(tmp_path, family):
    model_of(family).save_pretrained(tmp_path / "floats")
    model, saved = moekit.load(tmp_path / "floats", "int4", group=16), tmp_path / "saved"
    model.save_pretrained(saved)
    again = moekit.load(saved)
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)
    for part in again.parameters():
        part.add_(part.is_floating_point())
    report = again.load_state_dict(load_file(saved / "model.safetensors"), strict=False)
    assert not report.unexpected_keys
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)
    try:
        twin = type(model).from_pretrained(saved)
    except (RuntimeError, ValueError):  # it cannot read every family, but must not misread one
        return
    for name, packed in packed_in(model).items():
        is_transposed = getattr(twin.get_submodule(name.rpartition(".")[0]), "is_transposed", True)
        assert torch.equal(twin.get_parameter(name), packed.expand(torch.float32, is_transposed))


def test_packed_linear_layers_offload_merge_and_save(tmp_path):
    folder = by_compressed_tensors(small_model("mixtral", **SIZES), "FP8_BLOCK", tmp_path)
    model = moekit.load(folder)
    assert "model.layers.0.self_attn.o_proj.weight" in packed_in(model)
    places = {"model.layers": "disk", "lm_head": "cpu", "model.embed_tokens": "cpu"}
    places |= {"model.norm": "cpu", "model.rotary_emb": "cpu"}
    away = moekit.load(folder, device_map=places, offload_folder=tmp_path / "offloaded")
    assert_same(model, away, whole_state=False)
    away.save_pretrained(tmp_path / "away")
    assert_same(model, moekit.load(tmp_path / "away"))
    merged = with_lora(model).merge_and_unload()
    round_trip(merged, tmp_path / "merged", "fp8")
    assert_transformers_opens(tmp_path / "merged", merged)
