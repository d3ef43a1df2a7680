"""The experts in host memory, in single layers. test_vllm_engine.py has whole engines."""

from unittest.mock import Mock

import pytest
import torch
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.v1.worker.gpu_worker import Worker
from vllm_layers import DEVICE, SWIGLU, E, H, assert_near, expected, inputs, load, routes
from vllm_schemes import SCHEMES

from moekit.compat._vllm import MEMORY, SWITCH, register

pytest_plugins = ["vllm_layers"]


@pytest.fixture(autouse=True)
def memory(monkeypatch):
    monkeypatch.setenv(MEMORY, "600KiB")  # under a third of two layers in 4 bits


def cache_of(layer):
    return layer.routed_experts.quant_method.host.cache


def assert_right(run, layer, matrices, biases=None):
    x, logits = (each[:8] for each in inputs())
    for _ in range(6):  # so that these experts come to stay
        y = run(layer, x[:2], logits[:2]), run(layer, x, logits)
    reference = expected(x, *routes(logits), *matrices, SWIGLU, biases)
    assert_near(y[0], reference[:2])
    assert_near(y[1], reference)


@pytest.mark.parametrize(
    "scheme", [None, "fp8", "fp8-tensor", "mxfp4", "modelopt-nvfp4", "awq", "compressed-nvfp4"]
)
def test_a_models_layers_share_a_cache_and_a_draft_has_none(config, build, run, scheme):
    checkpoint = SCHEMES[scheme].config if scheme else None
    layers = torch.nn.ModuleList([build(checkpoint), build(checkpoint, beside="second")])
    matrices = [load(layer, scheme, is_first=False) for layer in layers]
    addresses = [parameter.data_ptr() for parameter in layers.parameters()]
    process_weights_after_loading(layers, config.model_config, torch.device(DEVICE))
    assert addresses == [parameter.data_ptr() for parameter in layers.parameters()]
    assert max(layers.parameters(), key=lambda parameter: parameter.nbytes).is_cpu
    for layer, values in zip(layers, matrices, strict=True):
        assert_right(run, layer, values)
    assert cache_of(layers[0]) is cache_of(layers[1]) and all(cache_of(layers[0]).counts())
    draft = build(checkpoint, beside="draft")
    assert_right(run, draft, load(draft, scheme))
    assert draft.routed_experts.quant_method.host is None


def test_biases_and_one_call_for_a_few_tokens(build, run):
    gate = ReplicatedLinear(H, E, bias=False, params_dtype=torch.bfloat16).to(DEVICE)
    layer = build(gate=gate, has_bias=True)
    experts, x = layer.routed_experts, inputs()[0][:3]
    gate.weight.data.copy_(torch.eye(E, H))
    biases = [bias.data.normal_().float() for bias in (experts.w13_bias, experts.w2_bias)]
    reference = expected(x, *routes(x[:, :E].float()), *load(layer), SWIGLU, biases)
    assert_near(run(layer, x, x), reference)
    assert cache_of(layer).counts().misses


@pytest.mark.parametrize("way", ["load_weights", "layerwise", "in place"])
def test_new_weights_empty_the_cache(config, build, run, way):
    layer = build(SCHEMES["awq"].config)
    with torch.device(DEVICE):
        reload.record_metadata_for_reloading(layer)
    gate_up, down = load(layer, "awq")
    assert_right(run, layer, (gate_up, down))
    if way == "load_weights":
        gate_up, down = load(layer, "awq", is_first=False)
    elif way == "layerwise":
        reload.initialize_layerwise_reload(layer)
        gate_up, down = load(layer, "awq", is_first=False)
        reload.finalize_layerwise_reload(layer, config.model_config)
    else:
        worker = Mock(model_runner=Mock(reload_weights=lambda *_, **__: scales.data.mul_(2)))
        scales, down = layer.routed_experts.w2_scales, 2 * down
        worker.vllm_config = config
        Worker.reload_weights(worker, is_checkpoint_format=False)
    assert not any(cache_of(layer).counts())
    assert_right(run, layer, (gate_up, down))


def test_a_bad_setting(monkeypatch):
    monkeypatch.setenv(MEMORY, "12")
    with pytest.raises(ValueError, match=f'{MEMORY}: expected .* such as "12GiB"'):
        register()
    monkeypatch.setenv(SWITCH, "0")
    with pytest.raises(ValueError, match=f"{MEMORY}: cannot be used with {SWITCH}=0"):
        register()
