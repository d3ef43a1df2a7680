"""A packed model in the packages that place, shard and adapt models."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from accelerate import cpu_offload
from deadline import HUNG
from safetensors.torch import save_file
from small_models import random_tokens, small_model
from transformers import AutoModelForCausalLM

import moekit
from moekit._transformers.packed import Packed

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed") / "floats"
    torch.manual_seed(0)
    small_model("mixtral", intermediate_size=64).save_pretrained(folder)
    return folder


def parts(model):
    return {name: part for name, part in model.named_parameters() if ".experts." in name}


def test_experts_are_frozen_parameters_that_no_cast_changes(floats):
    model, tokens = moekit.load(floats, quantize="nvfp4"), random_tokens()
    before = {name: part.clone() for name, part in parts(model).items()}
    assert len(before) == 2 * 3 * 3 and not any(p.requires_grad for p in parts(model).values())
    torch.testing.assert_close(parts(model.to(torch.bfloat16)), before, rtol=0, atol=0)
    expected = model(tokens).logits
    model.model.layers.type(torch.bfloat16)
    assert torch.equal(model(tokens).logits, expected)


def test_each_matrix_may_have_its_own_format(floats):
    model, twin = moekit.load(floats, quantize="int4"), AutoModelForCausalLM.from_pretrained(floats)
    for ours, theirs in zip(model.model.layers, twin.model.layers, strict=True):
        experts, packed = theirs.mlp.experts, []
        stacks = *experts.gate_up_proj.data.chunk(2, 1), experts.down_proj.data
        for stack, format in zip(stacks, ("q8_0", "mxfp4", "fp8"), strict=True):
            packed.append(Packed(moekit.quantize_weights(stack, format), False))
            stack.copy_(packed[-1].expand(torch.float32, False))
        experts = ours.mlp.experts
        experts.gate_up_proj, experts.down_proj, packed[0].up = packed[0], packed[2], packed[1]
    tokens = random_tokens()
    torch.testing.assert_close(model(tokens).logits, twin(tokens).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("way", ["device_map", "offload_buffers", "max_memory", "cpu_offload"])
def test_offloaded_experts_leave_and_still_run(floats, tmp_path, device, way):
    whole, tokens = moekit.load(floats, quantize="int4", device_map=device), random_tokens(device)
    main, away = (0, "cpu") if device == "cuda" else ("cpu", "disk")
    places = {name: main for name in ("lm_head", "model.embed_tokens", "model.norm")}
    places |= {"model.rotary_emb": main, "model.layers.0": main, "model.layers.1": away}
    most = {main: whole.get_memory_footprint() * 3 // 4} | ({"cpu": "1GB"} if main == 0 else {})
    options = {
        "device_map": dict(device_map=places),
        "offload_buffers": dict(device_map=places, offload_buffers=True),
        "max_memory": dict(device_map="sequential", max_memory=most),
    }
    model = moekit.load(floats, quantize="int4", offload_folder=tmp_path, **options.get(way, {}))
    if way == "cpu_offload":
        cpu_offload(model, torch.device(device))
    with torch.no_grad():
        torch.testing.assert_close(model(tokens).logits, whole(tokens).logits)
    assert all(part.is_meta for part in parts(model.model.layers[1]).values())


def test_under_ddp_and_fsdp2(floats):
    command = [sys.executable, HERE / "packed_cases.py", floats.parent]
    settings = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    ranks = [subprocess.Popen([*command, str(rank)], env=settings) for rank in range(2)]
    try:
        assert [rank.wait(HUNG) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def test_only_moekit_runs_packed_experts(floats):
    model, tokens = moekit.load(floats, quantize="int4"), random_tokens()
    expected = model(tokens).logits
    for name in "eager", {"": "grouped_mm"}:
        with pytest.raises(ValueError, match=r"experts_implementation: .* packed experts"):
            model.set_experts_implementation(name)
    model.set_experts_implementation(model.get_experts_implementation())
    assert torch.equal(model(tokens).logits, expected)


def test_a_state_dict_is_not_taken_for_another_model(floats, tmp_path):
    model = moekit.load(floats, quantize="int4")
    model.load_state_dict(model.state_dict())
    (tmp_path / "config.json").write_text((floats / "config.json").read_text())
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    with pytest.raises(RuntimeError, match="mismatch"):
        AutoModelForCausalLM.from_pretrained(tmp_path)
    stack = torch.randn(2, 32, 32)
    one, other = (
        Packed(moekit.quantize_weights(stack.to(dtype), "int4"), False)
        for dtype in (torch.float16, torch.bfloat16)
    )
    with pytest.raises(RuntimeError, match=r"expected .*'float16'.* got .*'bfloat16'"):
        one.load_state_dict(other.state_dict(), strict=False)


def test_what_the_first_release_stored(tmp_path):
    """0.1.0 loaded this model with quantize="nvfp4", and stored its parts by torch.save."""
    stored = torch.load(HERE.parent / "abi" / "released_packed.pt", weights_only=False)
    sizes = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_local_experts=2)
    small_model("mixtral", **sizes).save_pretrained(tmp_path)
    model, tokens = moekit.load(tmp_path, quantize="nvfp4"), torch.arange(3, 12)[None]
    model.load_state_dict(stored["state"])
    torch.testing.assert_close(model(tokens).logits, stored["logits"], rtol=1e-4, atol=1e-4)
    expected, names = model(tokens).logits, list(parts(model))
    for name, packed in stored["packed"].items():
        setattr(model.model.layers[0].mlp.experts, name, packed)
    assert list(parts(model)) == names and torch.equal(model(tokens).logits, expected)
