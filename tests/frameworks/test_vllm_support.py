"""What the plug-in leaves to vLLM, and its switch."""

import importlib
import re
import subprocess
import sys
from dataclasses import make_dataclass
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from vllm.model_executor.layers import fused_moe
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm_engine import ON_GPU, environment
from vllm_layers import (
    DEVICE,
    WIDTH,
    E,
    H,
    assert_near,
    clamped,
    expected,
    inputs,
    load,
    routes,
)
from vllm_schemes import BLOCK_FP8, GPTQ, integers

from moekit.compat._vllm import register
from moekit.compat._vllm.method import MoekitMethod
from moekit.compat._vllm.support import PLAIN_MODELS, Unsupported

pytest_plugins = ["vllm_layers"]


class OwnExperts(fused_moe.RoutedExperts):
    pass


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"activation": "gelu", "swiglu_limit": 3.0}, "gelu with {'limit': 3.0}"),
        ({"routed_experts_cls": OwnExperts}, "its own class, OwnExperts"),
        ({"checkpoint": integers(num_bits=8)}, "8 bits"),
        ({"checkpoint": GPTQ | {"bits": 8}}, "8 bits"),
        ({"checkpoint": BLOCK_FP8 | {"weight_block_size": [64, 64]}}, "blocks of 64 x 64"),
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
        ("dp_size", 2, "tokens move between ranks by deepep_low_latency"),
        ("sp_size", 2, "tokens move between ranks by deepep_low_latency"),
        ("pcp_size", 2, "context parallelism is on"),
    ],
)
def test_settings_that_leave_a_layer_to_vllm(build, setting, value, reason):
    """Set afterwards, as vLLM builds no such layer on one CPU."""
    experts = build().routed_experts
    moe = experts.moe_config
    owner = moe.moe_parallel_config if hasattr(moe.moe_parallel_config, setting) else moe
    setattr(owner, setting, value)
    moe.moe_parallel_config.all2all_backend = "deepep_low_latency"
    with pytest.raises(Unsupported, match=reason):
        MoekitMethod(experts, experts.quant_method.stock)


@pytest.mark.parametrize("loader", ["ipc_cache", "model_share", "tensorizer", "a_plug_ins"])
def test_loaders_of_repacked_weights_are_left_to_vllm(build, config, log, monkeypatch, loader):
    monkeypatch.setattr(config.load_config, "load_format", loader)
    assert type(build().routed_experts.quant_method).__name__ == "UnquantizedFusedMoEMethod"
    assert log() == [f"moekit leaves moe to vLLM: its weights are loaded by {loader}"]


@pytest.mark.skipif(not version("vllm").startswith("0.26."), reason="this vLLM refuses them itself")
def test_reordered_groups_are_left_to_vllm(build, log):
    build(GPTQ | {"desc_act": True})
    assert log() == ["moekit leaves moe to vLLM: its groups are in the activations' order"]


def test_a_models_own_decoding_is_left_to_vllm(build, config, log, monkeypatch):
    monkeypatch.setattr(config, "additional_config", {"decode_backend": "latency_specialized"})
    build()
    assert len(log()) == 1 and "'latency_specialized' was asked for" in log()[0]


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
        "print('moekit.compat._vllm.hooks' in sys.modules, "
        "vllm.envs.compile_factors().get('VLLM_USE_MOEKIT'))"
    )
    for switch, answer in ("", "False None"), ("0", "False 0"), ("1", "True 1"):
        variables = environment(switch, {"enforce_eager": True})
        printed = subprocess.check_output([sys.executable, "-c", code], env=variables, text=True)
        assert printed.splitlines()[-1] == answer
    monkeypatch.setenv("VLLM_USE_MOEKIT", "yes")
    with pytest.raises(ValueError, match="VLLM_USE_MOEKIT: expected 0 or 1, got 'yes'"):
        register()
