"""Layers other than the experts, where a checkpoint has them quantised."""

import copy
import io

import pytest
import torch
from small_models import random_tokens
from test_load import FP8, assert_twins, shipped
from test_load_layouts import LAYOUTS, fp8, written
from torch.testing import assert_close

import moekit
from moekit._checkpoints import fitting
from moekit._transformers.linear import Weight


def packed_layers(model):
    return {name.split(".")[-2] for name, part in model.named_modules() if isinstance(part, Weight)}


def test_they_stay_packed_through_casts_copies_and_compiling(tmp_path, device):
    folder, twin = written(tmp_path, *LAYOUTS["awq"])
    model, expanded = (
        moekit.load(folder, device_map=device, expand_others=False),
        moekit.load(folder, expand_others=True),
    )
    assert packed_layers(model) == {"q_proj", "k_proj", "v_proj", "o_proj"}
    assert not packed_layers(expanded)
    assert expanded.model.layers[0].self_attn.q_proj.weight.requires_grad
    torch.save(copy.deepcopy(model), file := io.BytesIO())
    assert_twins(torch.load(io.BytesIO(file.getvalue()), weights_only=False), twin, 1e-4)
    layer, plain = (m.model.layers[0].self_attn.o_proj for m in (model, twin.to(device)))
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for count in 0, 3, 700:
        x = torch.randn(count, 128, device=device)
        assert_close(layer(x), plain(x), rtol=1e-3, atol=1e-3)
    assert_close(compiled(x[:3]), plain(x[:3]), rtol=1e-3, atol=1e-3)
    assert layer.weight.shape == (128, 128)
    for read in lambda w: w.detach(), torch.neg, lambda w: w.T, lambda w: w[3], lambda w: x @ w:
        assert_close(read(layer.weight), read(plain.weight), rtol=1e-3, atol=1e-3)
    assert layer.bfloat16().weight.dtype == layer(x.bfloat16()).dtype == torch.bfloat16
    assert len(packed_layers(model)) == 4
    torch.nn.init.constant_(layer.weight, 0)
    assert not layer(x.bfloat16()).any() and "o_proj" not in packed_layers(model)


@torch.no_grad()
def test_they_round_tokens_when_the_model_may(tmp_path):
    model = moekit.load(written(tmp_path, *LAYOUTS["awq"], hidden_size=512)[0])
    layer, x = model.model.layers[0].self_attn.q_proj, torch.randn(40, 512)
    exact, weights = layer(x), layer.weight.weights()
    moekit.patch(model, quantize_tokens=True)
    assert torch.equal(layer(x), moekit.grouped_mm(x, weights, None, quantize_tokens=True))
    moekit.patch(model)
    assert torch.equal(layer(x), exact)


def test_a_gpu_with_room_gets_floats(tmp_path, device, monkeypatch):
    (folder, twin), size = written(tmp_path, fp8, FP8), 1 << 30
    if device == "cpu":  # which stands in for a GPU
        assert packed_layers(moekit.load(folder))
        monkeypatch.setattr(fitting, "_capacity", lambda _: size)
        monkeypatch.setattr(fitting, "free_memory", lambda _: size)
    model = moekit.load(folder, device_map=device)
    assert not packed_layers(model)
    assert not model.model.layers[0].self_attn.q_proj.weight.requires_grad
    assert_twins(model, twin, 1e-4)
    model.save_pretrained(tmp_path / "saved")
    again = moekit.load(tmp_path / "saved", device_map=device)
    assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert packed_layers(moekit.load(folder, device_map=device, expand_others=False))
    monkeypatch.setattr(fitting, "_capacity", lambda _: model.get_memory_footprint())
    assert packed_layers(moekit.load(folder, device_map=device))


def test_an_adapter_trains_and_merges(tmp_path):
    peft = pytest.importorskip("peft")
    (folder, twin), tokens = written(tmp_path, fp8, FP8), random_tokens()
    results = []
    for model in moekit.load(folder), twin:
        torch.manual_seed(0)
        settings = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        model = peft.get_peft_model(model, settings)
        model(tokens, labels=tokens).loss.backward()
        grads = [p.grad for p in model.parameters() if p.requires_grad]
        results.append([model(tokens).logits, *grads, model.merge_and_unload()(tokens).logits])
        assert packed_layers(model) <= {"k_proj", "o_proj"}
    assert_close(*results, rtol=1e-3, atol=1e-5)


@torch.no_grad()
def test_shared_experts_are_batch_invariant_too(tmp_path):
    model = moekit.load(shipped("deepseek_v3", tmp_path), batch_invariant=True)
    block, x = model.model.layers[0].mlp, torch.randn(1, 300, 128)
    assert packed_layers(block) == {"gate_proj", "up_proj", "down_proj"}
    assert torch.equal(block(x)[:, :1], block(x[:, :1]))
