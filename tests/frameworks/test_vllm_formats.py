"""Each layout of weights that vLLM loads, in single layers."""

from functools import partial
from importlib.metadata import version

import pytest
import torch
from vllm.config.quantization import QuantizationConfigArgs
from vllm.model_executor.layers import fused_moe
from vllm.model_executor.layers.quantization.online.base import OnlineQuantizationConfig
from vllm.model_executor.model_loader import reload
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm_engine import ON_GPU
from vllm_layers import (
    DEVICE,
    SWIGLU,
    WIDTH,
    E,
    H,
    K,
    T,
    assert_near,
    expected,
    inputs,
    load,
    routes,
)
from vllm_schemes import GPTQ, SCHEMES, gptq

import moekit

pytest_plugins = ["vllm_layers"]

IS_OLDEST = version("vllm").startswith("0.26.")
LATER_SCHEMES = "quark-mxfp8", "quark-int4", "quark-uint4"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("scheme", [None, *SCHEMES])
def test_formats(build, run, log, scheme, dtype):
    if scheme in LATER_SCHEMES and IS_OLDEST:
        pytest.skip("this vLLM does not load it")
    if not ON_GPU and scheme == ("compressed-w4a8" if IS_OLDEST else "compressed-int4-row"):
        pytest.skip("this vLLM loads it only on a GPU")
    if ON_GPU and (scheme, dtype) == ("compressed-w4a8", torch.float16):
        pytest.skip("vLLM has no kernel for it, and so refuses it")
    layer = build(SCHEMES[scheme].config if scheme else None, dtype, width=256)
    addresses = [parameter.data_ptr() for parameter in layer.parameters()]
    x, logits = inputs(dtype)
    for _ in range(2):  # as when a trainer sends new weights
        matrices = load(layer, scheme, dtype)
        reference = expected(x, *routes(logits), *matrices)
        exact = 2 * E // K if ON_GPU and "fp8" in str(scheme) else T
        assert_near(run(layer, x[:exact], logits[:exact]), reference[:exact])
        # A GPU may round more tokens than those to FP8, and their activations too.
        off = (run(layer, x, logits).float() - reference).norm(dim=-1)
        assert (off <= 0.08 * reference.norm(dim=-1)).all()
    assert addresses == [parameter.data_ptr() for parameter in layer.parameters()]
    assert not log()


@pytest.mark.parametrize(("layout", "lowered"), [("gptq", 1), ("gptq_v2", 0)])
def test_gptq_with_zero_points(build, run, layout, lowered):
    layer = build(GPTQ | {"sym": False, "checkpoint_format": layout}, method="moe_wna16")
    x, logits = inputs()
    matrices = load(layer, partial(gptq, has_zero_points=True, lowered=lowered))
    assert_near(run(layer, x, logits), expected(x, *routes(logits), *matrices))


@pytest.mark.skipif(IS_OLDEST, reason="this vLLM has no place for them")
def test_biases_that_only_the_checkpoint_tells_of(build, run):
    def with_bias(matrix):
        parts, values = gptq(matrix)
        return parts | {"bias": torch.full((len(matrix),), 0.5)}, values

    layer, (x, logits) = build(GPTQ), inputs()
    biases = [torch.full((E, size), 0.5, device=DEVICE) for size in (2 * WIDTH, H)]
    reference = expected(x, *routes(logits), *load(layer, with_bias), SWIGLU, biases)
    assert_near(run(layer, x, logits), reference)


@pytest.mark.skipif(IS_OLDEST and not ON_GPU, reason="this vLLM builds no ungated layer on a CPU")
@pytest.mark.parametrize("scheme", ["modelopt-nvfp4", "modelopt-fp8", "compressed-int4-zeros"])
def test_ungated_experts(build, run, scheme):
    ungated = {"ckpt_names": ("up_proj", "down_proj", None)} if not IS_OLDEST else {}
    layer = build(SCHEMES[scheme].config, activation="relu2_no_mul", **ungated)
    x, logits = (each[:8] for each in inputs())
    reference = expected(x, *routes(logits), *load(layer, scheme), lambda x: x.relu().square())
    assert_near(run(layer, x, logits), reference)


@pytest.mark.parametrize(
    "scheme",
    [
        *("gptq", "gptq-row", "awq", "compressed-int4-zeros"),
        *("modelopt-nvfp4", "compressed-nvfp4", "compressed-fp8-row", "fp8-tensor"),
    ],
)
def test_the_ranks_shares_add_up(build, monkeypatch, scheme):
    """Half of a row of 384 ends inside a group of 128."""
    x, logits = (each[:8] for each in inputs())
    weights, ids = routes(logits)
    total = 0
    if scheme == "awq" and not ON_GPU:  # vLLM asks for one, where the groups are cut
        monkeypatch.setattr(
            current_platform, "get_device_capability", lambda: DeviceCapability(9, 0)
        )
    for rank in 0, 1:
        monkeypatch.setattr(fused_moe.config, "get_tensor_model_parallel_rank", lambda r=rank: r)
        layer = build(SCHEMES[scheme].config, width=384, tp_size=2)
        torch.manual_seed(0)
        matrices, experts = load(layer, scheme), layer.routed_experts
        total += experts.quant_method.apply(experts, x, weights, ids)
    assert_near(total, expected(x, weights, ids, *matrices))


@pytest.mark.parametrize("scheme", ["awq", "compressed-nvfp4", "modelopt-nvfp4"])
def test_vllms_reloading(config, build, run, scheme):
    """It makes the parameters anew, replays what was loaded, and copies them to the old ones."""
    layer, (x, logits) = build(SCHEMES[scheme].config), inputs()
    with torch.device(DEVICE):
        reload.record_metadata_for_reloading(layer)
    load(layer, scheme)
    addresses = [parameter.data_ptr() for parameter in layer.parameters()]
    reload.initialize_layerwise_reload(layer)
    matrices = load(layer, scheme, is_first=False)
    reload.finalize_layerwise_reload(layer, config.model_config)
    assert_near(run(layer, x, logits), expected(x, *routes(logits), *matrices))
    assert addresses == [parameter.data_ptr() for parameter in layer.parameters()]


@pytest.mark.parametrize(
    ("name", "group"),
    [("fp8_per_tensor", "row"), ("fp8_per_channel", "row"), ("fp8_per_block", None), ("mxfp8", 32)],
)
def test_floats_that_are_quantised_as_they_are_loaded(config, build, monkeypatch, name, group):
    if name == "fp8_per_channel" and not ON_GPU:
        pytest.skip("vLLM has it only on a GPU")

    def as_floats(matrix):
        values = moekit.quantize_weights(matrix[None], "fp8", group).dequantize(torch.float32)
        return {"weight": matrix}, values[0]

    x, logits = (each[:8] for each in inputs())
    weights, ids = routes(logits)
    total = 0
    for rank in 0, 1:
        monkeypatch.setattr(fused_moe.config, "get_tensor_model_parallel_rank", lambda r=rank: r)
        online = OnlineQuantizationConfig(QuantizationConfigArgs(moe=name))
        layer = build(quant_config=online, width=256, tp_size=2)
        with torch.device(DEVICE):
            reload.record_metadata_for_reloading(layer)
        load(layer, as_floats)
        reload.initialize_layerwise_reload(layer)  # as when a trainer sends new weights
        torch.manual_seed(0)
        matrices, experts = load(layer, as_floats, is_first=False), layer.routed_experts
        reload.finalize_layerwise_reload(layer, config.model_config)
        total += experts.quant_method.apply(experts, x, weights, ids)
    assert_near(total, expected(x, weights, ids, *matrices))
