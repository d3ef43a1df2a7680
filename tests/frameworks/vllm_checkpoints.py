"""Small random checkpoints in the layouts that models ship in. Only the experts are quantised."""

import json
import re

import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from vllm_schemes import SCHEMES

import moekit

SIZES = {
    "vocab_size": 512,
    "hidden_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "intermediate_size": 256,
    "num_experts_per_tok": 4,
    "max_position_embeddings": 256,
    "initializer_range": 0.05,
    "pad_token_id": None,
    "eos_token_id": 1,
}
FAMILIES = {
    "qwen3": lambda: hf.Qwen3MoeConfig(
        **SIZES, num_experts=8, moe_intermediate_size=256, norm_topk_prob=True
    ),
    # A shared expert with a gate, and weights that are not normalised.
    "qwen2": lambda: hf.Qwen2MoeConfig(
        **SIZES, num_experts=8, moe_intermediate_size=128, shared_expert_intermediate_size=128
    ),
    # DeepSeek-V3's routing and shared expert.
    "glm": lambda: hf.Glm4MoeConfig(
        **SIZES,
        n_routed_experts=16,
        moe_intermediate_size=128,
        n_group=4,
        topk_group=2,
        routed_scaling_factor=2.5,
        first_k_dense_replace=0,
    ),
    "granite": lambda: hf.GraniteMoeConfig(**SIZES, num_local_experts=8),
    "gpt-oss": lambda: hf.GptOssConfig(**SIZES, num_local_experts=8),
}


def _quantize(tensors, scheme):
    packed, decoded = {}, dict(tensors)
    for name, tensor in tensors.items():
        if re.search(r"experts\.\d+\..*weight$", name):
            parts, decoded[name] = SCHEMES[scheme].pack(tensor)
            packed |= {name.removesuffix("weight") + last: part for last, part in parts.items()}
        elif name.endswith(("experts.gate_up_proj", "experts.down_proj")):  # gpt-oss
            weights = moekit.quantize_weights(tensor.mT, "mxfp4")
            decoded[name] = weights.dequantize(torch.float32).mT
            packed[name + "_blocks"] = weights.codes.unflatten(-1, (-1, 16))
            packed[name + "_scales"] = weights.scales
        else:
            packed[name] = tensor
    return packed, decoded


def write(folder, family, scheme=None):
    """Saves a checkpoint, and returns transformers' model of its values in float32."""
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(FAMILIES[family](), dtype=torch.bfloat16)
    for name, tensor in model.state_dict().items():
        if "mlp" in name and name.endswith("bias"):
            tensor.normal_(std=0.1)
    model.save_pretrained(folder)

    def save(tensors):
        save_file({k: t.contiguous().clone() for k, t in tensors.items()}, folder / file)

    file = "model.safetensors"
    if scheme:
        packed, decoded = _quantize(load_file(folder / file), scheme)
        packed = {name: tensor.clone() for name, tensor in packed.items()}
        save(decoded)
    model = hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    if scheme:
        (folder / file).unlink()  # the model may still map it
        save(packed)
        config = json.loads((folder / "config.json").read_text())
        config["quantization_config"] = SCHEMES[scheme].config
        (folder / "config.json").write_text(json.dumps(config))
    return model
