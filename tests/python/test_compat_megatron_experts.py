import dataclasses
import importlib.util

import pytest
import torch
from manual import sample_with
from megatron_layers import build, compare, ranks

F = torch.nn.functional
pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("megatron"), reason="needs the test-compat extra"
)


@pytest.fixture
def alone(device, tmp_path):
    with ranks(device, tmp_path / "store"):
        yield device


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tokens": 1},
        {"moe_token_dispatcher_type": "alltoall", "add_bias_linear": True},
        {"params_dtype": torch.bfloat16, "bf16": True, "moe_router_dtype": "fp32"},
        {"moe_router_dtype": "fp64", "moe_shared_expert_intermediate_size": 16},
        {"moe_router_topk": 1, "moe_router_pre_softmax": True, "moe_apply_probs_on_input": True},
        {
            "moe_token_dispatcher_type": "alltoall",
            "moe_expert_capacity_factor": 0.8,
            "moe_pad_expert_input_to_capacity": True,
        },
        {"activation_func": F.gelu},
        *({"activation_func": f, "gated_linear_unit": False} for f in (F.gelu, F.silu, F.relu)),
    ],
    ids=lambda options: " ".join(options),
)
def test_outputs_and_gradients(alone, options):
    compare(alone, **options)


def test_megatrons_own_activations(alone):
    from megatron.core.activations import squared_relu
    from megatron.core.fusions.fused_bias_geglu import quick_gelu

    compare(alone, activation_func=squared_relu, gated_linear_unit=False)
    compare(
        alone, activation_func=quick_gelu, activation_func_clamp_value=1.0, glu_linear_offset=1.0
    )


def test_rows_past_the_last_experts_are_not_read(alone):
    """Dispatchers with buffers of a fixed size leave such rows."""
    experts = build(alone, True).experts
    x, probs, counts = torch.randn(11, 32).to(alone), torch.rand(11).to(alone), torch.ones(8).long()
    x[8:] = torch.nan
    y = experts(x, counts, probs)[0]
    torch.testing.assert_close(y[:8], experts(x[:8], counts, probs[:8])[0])
    assert not y[8:].any()
    y.sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in experts.parameters())


def test_the_configuration_is_read_at_each_pass(alone):
    stock, ours = compare(alone)
    x = torch.randn(20, 1, 32).to(alone)
    for module in ours.experts, *stock.experts.local_experts:
        module.config.activation_func_clamp_value = 0.5
    torch.testing.assert_close(ours(x)[0], stock(x)[0])
    ours.config.fp8 = "e4m3"
    with pytest.raises(ValueError, match="fp8: moekit's experts cannot run with 'e4m3'"):
        ours.experts(x[:8, 0], torch.ones(8).long(), x[:8, 0, 0])


def test_a_later_versions_activation_is_refused(alone):
    layer = build(alone, True)
    new = [("activation_func_gain", float, 1.0)]
    layer.config.__class__ = dataclasses.make_dataclass("Later", new, bases=(type(layer.config),))
    layer.config.activation_func_gain = 2.0
    with pytest.raises(
        ValueError, match="activation_func_gain: moekit's experts cannot run with 2"
    ):
        type(layer.experts)(8, layer.config, pg_collection=None)


def test_a_wrapped_linear_layer_is_refused(alone):
    layer = build(alone, True)
    layer.experts.linear_fc2 = torch.nn.Sequential(layer.experts.linear_fc2)
    with pytest.raises(ValueError, match="linear_fc2: moekit's experts cannot run a Sequential"):
        layer(torch.randn(4, 1, 32).to(alone))


def test_refusals(alone):
    with pytest.raises(ValueError, match="activation_func: expected one of silu, quick_gelu, gelu"):
        build(alone, True, activation_func=torch.tanh)
    layer = build(alone, True)
    layer.config.fp8 = "e4m3"
    with pytest.raises(ValueError, match="fp8: moekit's experts cannot run with 'e4m3'"):
        type(layer.experts)(8, layer.config, pg_collection=None)
    partial = build(alone, False).state_dict()
    del partial["experts.local_experts.3.linear_fc2.weight"]
    with pytest.raises(RuntimeError, match=r"Missing key.*experts\.linear_fc2\.weight"):
        layer.load_state_dict(partial)


def test_the_manuals_sample(alone):
    from megatron.core.transformer.moe import moe_layer

    names = vars(moe_layer) | {"config": build(alone, False).config}
    exec(sample_with("MoELayer"), names)
    assert names["layer"].to(alone)(torch.randn(4, 1, 32, device=alone))[0].isfinite().all()
