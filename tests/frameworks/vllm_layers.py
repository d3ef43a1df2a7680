"""Single layers, built and loaded by vLLM, and its own plain routing and activations."""

import importlib
import logging
from copy import deepcopy
from functools import cache

import pytest
import torch
from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import fused_moe
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import grouped_topk
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.plugins import load_general_plugins
from vllm_checkpoints import FAMILIES
from vllm_engine import ON_GPU
from vllm_schemes import SCHEMES

DEVICE = "cuda" if ON_GPU else "cpu"
T, E, K, H, WIDTH = 33, 16, 4, 256, 128
F = torch.nn.functional
FACTORY = getattr(fused_moe, "FusedMoEFactory", None) or fused_moe.FusedMoE


@cache  # once in a process
def _start(folder):
    """vLLM's config for a small model."""
    load_general_plugins()
    importlib.import_module("moekit.compat._vllm.hooks")
    hf_config = FAMILIES["qwen3"]()
    hf_config.architectures = ["Qwen3MoeForCausalLM"]
    hf_config.save_pretrained(folder)
    model = ModelConfig(str(folder), skip_tokenizer_init=True, enforce_eager=True)
    config = VllmConfig(model_config=model)
    config.compilation_config.custom_ops = ["none"]
    with set_current_vllm_config(config):
        init_distributed_environment(
            1, 0, f"file://{folder}/store", 0, "nccl" if ON_GPU else "gloo"
        )
        initialize_model_parallel()
    return config


@pytest.fixture
def config(tmp_path_factory):
    config = _start(tmp_path_factory.getbasetemp() / "model")
    with set_current_vllm_config(config), torch.compiler.set_stance("force_eager"):
        yield config


def _method_for(checkpoint):
    kinds = {"NVFP4": "modelopt_fp4", "MXFP8": "modelopt_mxfp8"}
    return kinds.get(checkpoint.get("quant_algo"), checkpoint["quant_method"])


@pytest.fixture
def build(config):
    def build(checkpoint=None, dtype=torch.bfloat16, width=WIDTH, beside=None, **options):
        """`beside` names a further layer of the same engine."""
        if not beside:
            config.compilation_config.static_forward_context.clear()
            config.compilation_config.static_all_moe_layers.clear()
        options["prefix"] = beside or "moe"
        config.model_config.dtype = dtype
        if checkpoint:
            method = options.pop("method", None) or _method_for(checkpoint)
            kind = get_quantization_config(method)
            options["quant_config"] = kind.from_config(deepcopy(checkpoint))
        with torch.device(DEVICE):
            return FACTORY(E, options.pop("top_k", K), H, width, params_dtype=dtype, **options)

    return build


@pytest.fixture
def run(config):
    @torch.inference_mode()
    def run(layer, x, logits, **context):
        with set_forward_context(None, config, **context):
            return layer(x.clone(), logits)

    return run


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    caplog.set_level(logging.INFO, "vllm")
    return lambda: [line for line in caplog.messages if line.startswith("moekit leaves")]


def load(layer, scheme=None, dtype=torch.bfloat16, is_first=True):
    """Through vLLM's loader, a matrix at a time. Returns the values, as gate_up and down."""
    experts = layer.routed_experts
    pack = SCHEMES[scheme].pack if isinstance(scheme, str) else scheme
    width = experts.moe_config.intermediate_size
    shards = {"w1": (width, H), "w3": (width, H), "w2": (H, width)}
    if not experts.moe_config.is_act_and_mul:
        del shards["w3"]
    values = {shard: [] for shard in shards}
    for expert in range(E):
        for shard, shape in shards.items():
            matrix = (torch.randn(shape) / (6 if shard == "w1" else 9)).to(dtype)  # scales apart
            parts, decoded = pack(matrix) if pack else ({"weight": matrix}, matrix)
            values[shard].append(decoded.to(DEVICE, torch.float32))
            for last, part in parts.items():
                name = ("w2_" if shard == "w2" else "w13_") + last
                if last == "g_idx" and not hasattr(experts, name):
                    continue  # as later versions' models do
                parameter = getattr(experts, name)
                parameter.weight_loader(parameter, part, name, shard, expert)
    if is_first:
        experts.quant_method.process_weights_after_loading(experts)
    *first, down = map(torch.stack, values.values())
    return torch.cat(first, 1), down


def inputs(dtype=torch.bfloat16):
    return torch.randn(T, H, dtype=dtype, device=DEVICE), torch.randn(T, E, device=DEVICE)


def routes(logits, top_k=K, renormalize=True, num_expert_group=1, topk_group=1, **options):
    options.pop("use_grouped_topk", None)
    return grouped_topk(logits, logits, top_k, renormalize, num_expert_group, topk_group, **options)


def gated(function):
    return lambda x: function(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1]


SWIGLU = gated(F.silu)


def expected(x, weights, ids, gate_up, down, activation=SWIGLU, biases=None):
    first, second = (0, 0) if biases is None else (bias[ids] for bias in biases)
    hidden = activation(torch.einsum("th,tknh->tkn", x.float(), gate_up[ids]) + first)
    return ((torch.einsum("tkn,tkhn->tkh", hidden, down[ids]) + second) * weights[..., None]).sum(1)


def assert_near(y, reference):
    # Three roundings to 8 or 11 bits, against each token's largest value.
    bound = 3 * torch.finfo(y.dtype).eps * reference.abs().amax(-1, keepdim=True)
    assert ((y.float() - reference).abs() <= bound).all()


def clamped(limit, alpha=1.0, offset=0.0):
    def activation(x):
        gate, up = x.chunk(2, -1)
        gate = gate.clamp(max=limit)
        return gate * (alpha * gate).sigmoid() * (up.clamp(-limit, limit) + offset)

    return activation
