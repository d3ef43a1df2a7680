"""Small random models of each family, built from their configs."""

from unittest import mock

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import moekit

COMMON = dict(
    vocab_size=96,
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=4,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=2,
)
LATENT_ATTENTION = dict(
    kv_lora_rank=8, q_lora_rank=8, qk_rope_head_dim=8, qk_nope_head_dim=8, v_head_dim=8
)
GROUPED = dict(
    n_routed_experts=16,
    num_experts_per_tok=4,
    n_group=4,
    topk_group=2,
    moe_intermediate_size=16,
    routed_scaling_factor=2.5,
)
FAMILIES = {
    "mixtral": dict(num_local_experts=8),
    "qwen3_moe": dict(
        num_experts=16, num_experts_per_tok=4, moe_intermediate_size=16, norm_topk_prob=True
    ),
    "deepseek_v3": dict(**GROUPED, **LATENT_ATTENTION, first_k_dense_replace=0),
    "gpt_oss": dict(num_local_experts=8, num_experts_per_tok=4, head_dim=8),
    "qwen2_moe": dict(num_experts=8, moe_intermediate_size=16, shared_expert_intermediate_size=20),
    "olmoe": dict(num_experts=16, num_experts_per_tok=4),
    "granitemoe": dict(num_local_experts=8, num_experts_per_tok=2),
    "nemotron_h": dict(
        **GROUPED,
        layers_block_type=["attention", "moe", "moe"],
        num_hidden_layers=3,
        head_dim=8,
        moe_shared_expert_intermediate_size=16,
    ),
    "deepseek_v2": dict(
        **GROUPED, **LATENT_ATTENTION, first_k_dense_replace=0, topk_method="group_limited_greedy"
    ),
    "deepseek_v4": dict(
        n_routed_experts=8,
        num_experts_per_tok=2,
        moe_intermediate_size=16,
        num_key_value_heads=1,
        head_dim=64,
        q_lora_rank=8,
        o_lora_rank=8,
        o_groups=2,
        swiglu_limit=0.5,
        layer_types=["sliding_attention"] * 2,
        mlp_layer_types=["hash_moe", "moe"],
    ),
    "ernie4_5_moe": dict(
        moe_num_experts=8, moe_k=2, moe_intermediate_size=16, moe_layer_start_index=0
    ),
    "phimoe": dict(num_local_experts=4),
    "minimax_m2": dict(num_local_experts=8, num_experts_per_tok=2, head_dim=8),
    "llama4_text": dict(
        num_local_experts=4, num_experts_per_tok=2, head_dim=8, intermediate_size_mlp=16
    ),
    "gemma4_text": dict(
        enable_moe_block=True,
        num_experts=8,
        top_k_experts=2,
        moe_intermediate_size=16,
        head_dim=8,
        global_head_dim=8,
        hidden_size_per_layer_input=0,
    ),
}
UNKNOWN_ROUTERS = {"phimoe"}
# Routers with neither, with a bias, and with a selection bias.
ROUTER_KINDS = "qwen3_moe", "gpt_oss", "deepseek_v3"


@torch.no_grad()
def small_model(family, device="cpu", **changes):
    config = AutoConfig.for_model(family, **COMMON | FAMILIES.get(family, {}) | changes)
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    # The default values are so small, or zero, that the experts would hardly show in the logits.
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if "tid2eid" in name:
            tensor.copy_(
                torch.rand(len(tensor), config.n_routed_experts).argsort()[:, : tensor.shape[1]]
            )
        elif "correction_bias" in name:
            tensor.normal_(0, 0.05)
        elif ".experts." in name or "router" in name or "gate.weight" in name or "embed" in name:
            tensor.normal_(0, 0.3)
    return model.to(device).eval()


def logits_and_gradients(model, tokens, **inputs):
    model.zero_grad()
    output = model(input_ids=tokens, labels=tokens, use_cache=False, **inputs)
    output.loss.backward()
    return output.logits.detach(), {
        name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None
    }


def operations_run(action):
    names, run = set(), moekit._native.run

    def noting(host, name, *rest):
        names.add(name)
        return run(host, name, *rest)

    with mock.patch.object(moekit._native, "run", noting):
        action()
    return names


def runs_moekit(action):
    """Whether both a router and experts did."""
    names = operations_run(action)
    return "route" in names and bool(names & {"expert_ffn", "combine"})


def random_tokens(device="cpu", batch=2, length=9):
    return torch.randint(3, COMMON["vocab_size"], (batch, length), device=device)
