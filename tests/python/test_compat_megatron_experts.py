import importlib.util

import pytest
import torch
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
