"""`moekit.load` with experts in host memory."""

import gc
import re
import weakref

import pytest
import torch
from small_models import random_tokens, small_model

import moekit
from moekit._checkpoints import fitting
from moekit._transformers.cached import cache_of, expert_parameters

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def saved(folder, family, **sizes):
    torch.manual_seed(0)
    small_model(family, **sizes).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cached")
    return saved(folder, "mixtral", intermediate_size=128, num_local_experts=16)


def pair(folder, device, quantize=None, **options):
    whole = moekit.load(folder, quantize, device_map=device, **options)
    third = sum(part.nbytes for part in expert_parameters(whole)) // 3
    return moekit.load(folder, quantize, device_map=device, expert_memory=third, **options), whole


@pytest.mark.parametrize(
    ("family", "quantize"), [("mixtral", None), ("gpt_oss", "mxfp4"), ("llama4_text", None)]
)
@torch.no_grad()
def test_a_cached_model_is_the_resident_one(tmp_path, device, family, quantize, caplog):
    model, whole = pair(saved(tmp_path, family, intermediate_size=64), device, quantize)
    (line,) = [record.message for record in caplog.records if record.name == "moekit"]
    assert re.fullmatch(rf"moekit: .* of experts stay in host memory.*33%.* {device}(:0)?", line)
    tokens = random_tokens(device)
    torch.testing.assert_close(model(tokens).logits, whole(tokens).logits, **CLOSE)
    options = {"max_new_tokens": 4, "do_sample": False}
    assert torch.equal(model.generate(tokens[:1], **options), whole.generate(tokens[:1], **options))
    assert re.search(r"cached\n.*% hits of \d+ slots", moekit.describe(model))


def test_the_matrices_stay_and_can_be_saved_and_replaced(floats, device, tmp_path):
    (model, whole), tokens = pair(floats, device), random_tokens(device)
    model.to(device).float()
    assert all(part.is_cpu and not part.requires_grad for part in expert_parameters(model))
    model(tokens)
    with torch.no_grad():
        expert_parameters(whole)[1].neg_()
    model.load_state_dict(whole.state_dict())
    torch.testing.assert_close(model(tokens).logits, whole(tokens).logits, **CLOSE)
    model.save_pretrained(tmp_path)
    again = moekit.load(tmp_path, device_map=device)
    torch.testing.assert_close(again.state_dict(), whole.state_dict(), rtol=0, atol=0)
    with pytest.raises(ValueError, match="its experts are cached"):
        moekit.unpatch(model)
    cache = weakref.ref(cache_of(model))
    del model
    gc.collect()
    assert cache() is None


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_an_adapter_learns_as_over_resident_experts(floats, device, quantize):
    peft = pytest.importorskip("peft")
    targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    tokens, gradients = random_tokens(device), []
    for base in pair(floats, device, quantize)[::-1]:
        torch.manual_seed(1)
        config = peft.LoraConfig(
            r=4, target_modules=[], target_parameters=targets, init_lora_weights=False
        )
        model = peft.get_peft_model(base, config)
        factors = [part for part in model.parameters() if part.requires_grad]
        gradients.append(torch.autograd.grad(model(tokens, labels=tokens).loss, factors))
    assert len(factors) == 8
    torch.testing.assert_close(*gradients, **CLOSE)
    with pytest.raises(ValueError, match="to merge, load it on the CPU"):
        model.merge_and_unload()


@torch.no_grad()
def test_one_graph(floats):
    (model, whole), tokens = pair(floats, "cpu", "int4"), random_tokens()
    compiled = torch.compile(model.model.layers[0].mlp, fullgraph=True, backend="aot_eager")
    x = model.model.embed_tokens(tokens)
    torch.testing.assert_close(compiled(x), whole.model.layers[0].mlp(x), **CLOSE)


def test_generate_replays_graphs_with_a_static_cache(floats, gpu):
    (model, whole), tokens = pair(floats, gpu, "int4"), random_tokens(gpu)[:1]
    options = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False}
    expected = whole.generate(tokens, **options)
    torch._dynamo.utils.counters.clear()
    assert torch.equal(model.generate(tokens, cache_implementation="static", **options), expected)
    counters = torch._dynamo.utils.counters
    assert counters["stats"]["unique_graphs"] == 1
    assert not counters["inductor"]["cudagraph_skips"]


def test_auto_caches_only_what_does_not_fit(floats, device, monkeypatch, caplog):
    whole, tokens = moekit.load(floats, device_map=device), random_tokens(device)
    experts = sum(part.nbytes for part in expert_parameters(whole))
    rest = whole.get_memory_footprint() - experts

    def load(free, **limits):
        if device == "cpu":  # which stands in for a GPU
            monkeypatch.setattr(fitting, "_free_gpus", lambda _: {torch.device("cpu"): free})
        limits = {0: free} | limits if device == "cuda" else limits
        return moekit.load(floats, device_map="auto", max_memory=limits or None)

    assert cache_of(load(rest + 3 * experts)) is None
    model = load(rest + experts)
    assert cache_of(model).memory == pytest.approx(experts / 2, abs=1024)
    assert "(50%)" in caplog.text
    assert "for generating" in caplog.text
    assert model.device.type == device
    torch.testing.assert_close(model(tokens).logits, whole(tokens).logits, **CLOSE)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"expert_memory": "half"}, "expert_memory: expected bytes"),
        ({"expert_memory": 10}, r"expert_memory: expected from [\d.]+ MiB, for two experts"),
        ({"expert_memory": "1MB", "max_memory": {"cpu": 1000}}, "MiB of host memory, of which"),
        ({"expert_memory": "1MB", "device_map": "balanced"}, "device_map: expected"),
    ],
)
def test_refusals(floats, options, words):
    with pytest.raises(ValueError, match=words):
        moekit.load(floats, **options)
