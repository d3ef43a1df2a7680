"""GGUF files of the families whose tensors llama.cpp cuts, joins or changes.

They are written here as its converter does, which tests/real/gguf_files.py itself runs.
"""

import re

import pytest
import torch
from small_models import small_model
from test_load import assert_twins
from test_load_gguf import FAMILIES, Type, gguf
from test_load_linears import packed_layers

import moekit

COMMON = {
    "context_length": 64,
    "attention.head_count": 4,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "expert_count": 8,
    "expert_used_count": 2,
}


def recurrence(heads, inner, groups):
    sizes = {"time_step_rank": heads, "inner_size": inner, "group_count": groups}
    return {f"ssm.{key}": n for key, n in (sizes | {"state_size": 8, "conv_kernel": 4}).items()}


METADATA = {
    "qwen3_next": recurrence(4, 64, 2) | {"rope.dimension_count": 8},
    "granitemoehybrid": recurrence(1, 64, 1)
    | {"attention.scale": 3.0, "expert_shared_feed_forward_length": 64},
    "nemotron_h": recurrence(4, 64, 2)
    | {"expert_count": 16, "expert_used_count": 4, "expert_shared_count": 1}
    | {"expert_group_count": 4, "expert_group_used_count": 2, "expert_weights_norm": True}
    | {"expert_weights_scale": 2.5, "moe_latent_size": 32}
    | {"attention.layer_norm_rms_epsilon": 1e-5},
    "lfm2_moe": {"shortconv.l_cache": 3, "leading_dense_block_count": 1, "rope.freq_base": 1e6}
    | {"feed_forward_length": 64, "attention.layer_norm_rms_epsilon": 1e-5},
    "gemma4_text": {"attention.sliding_window_pattern": [True, False], "rope.freq_base": 1e6}
    | {"attention.head_count_kv": [2, 1], "attention.sliding_window": 4}
    | {"attention.key_length": 16, "attention.key_length_swa": 8}
    | {"feed_forward_length": 64, "final_logit_softcapping": 3.0},
}
# Those that the gguf package's map of names lacks, by their endings.
NAMES = {
    "dt_bias": "ssm_dt.bias",
    "e_score_correction_bias": "exp_probs_b.bias",
    "expert_bias": "exp_probs_b.bias",
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.weight": "ffn_gate_inp.weight",
    "per_expert_scale": "ffn_down_exps.scale",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.up_proj": "ffn_up_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
    "output_linear.weight": "ffn_down_shexp.weight",
}


def in_the_file(name, tensor, architecture, names):
    layer = "blk." + "".join(filter(str.isdigit, name.split(".")))
    if name.endswith("in_proj_qkvz.weight"):
        parts = tensor.unflatten(0, (2, -1)).split([8, 8, 32, 32], 1)
        *qkv, z = (part.flatten(0, 1) for part in parts)
        return {f"{layer}.attn_qkv.weight": torch.cat(qkv), f"{layer}.attn_gate.weight": z}
    if name.endswith("input_linear.weight"):
        gate, up = tensor.chunk(2)
        return {f"{layer}.ffn_gate_shexp.weight": gate, f"{layer}.ffn_up_shexp.weight": up}
    if name.endswith("A_log"):
        tensor = -tensor.exp()
    elif re.search(r"(conv1d|conv\.conv)\.weight", name):
        tensor = tensor.squeeze(1)
    elif architecture == "qwen3next" and re.search(r"(?<!linear_attn\.)norm\.weight", name):
        tensor = tensor + 1
    elif architecture in ("granitehybrid", "nemotron_h_moe") and re.search(r"\.[qk]_proj", name):
        size = len(tensor) // (4 if "q_proj" in name or architecture == "granitehybrid" else 2)
        tensor = tensor.unflatten(0, (-1, 2, size // 2)).transpose(1, 2).flatten(0, 2)
    if architecture == "nemotron_h_moe":
        name = name.replace("model.", "backbone.")
    own = next((f"{layer}.{new}" for end, new in NAMES.items() if name.endswith(end)), None)
    return {own or names.get_name(name, try_suffixes=(".weight", ".bias")): tensor}


def is_quantised(name, tensor):
    return tensor.ndim > 1 and tensor.shape[-1] % 32 == 0 and "gate_inp" not in name


@torch.no_grad()
def write(family, path):
    """Returns the model, whose matrices are exact in Q8_0."""
    architecture, sizes = FAMILIES[family]
    twin = small_model(family, **sizes)
    for tensor in twin.state_dict().values():
        if is_quantised("", tensor):
            data = gguf.quantize(tensor.numpy(), Type.Q8_0)
            tensor.copy_(torch.tensor(gguf.dequantize(data, Type.Q8_0)))
        elif tensor.ndim == 1:  # or the norms could change places unnoticed
            tensor += torch.randn_like(tensor) / 10
    layers, writer = twin.config.num_hidden_layers, gguf.GGUFWriter(path, architecture)
    for key, value in (COMMON | METADATA[family] | {"block_count": layers}).items():
        writer.add_key_value(f"{architecture}.{key}", value, gguf.GGUFValueType.get_type(value))
    arch = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors = gguf.get_tensor_name_map(arch, layers), {}
    for name, tensor in twin.state_dict().items():
        if name not in twin.all_tied_weights_keys:
            tensors |= in_the_file(name, tensor, architecture, names)
    if architecture == "gemma4":
        twin.model.embed_tokens.embed_scale.fill_(32**0.5)  # which `small_model` draws
        tensors["rope_freqs.weight"] = torch.tensor([1.0] * 2 + [1e30] * 6)
    for name, tensor in tensors.items():
        kind = Type.Q8_0 if is_quantised(name, tensor) else Type.F32
        writer.add_tensor(name, gguf.quantize(tensor.numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return twin


@pytest.mark.parametrize(
    ("family", "packed"),
    [
        ("qwen3_next", "in_proj_qkvz"),
        ("granitemoehybrid", "input_linear"),
        ("nemotron_h", "in_proj"),
        ("lfm2_moe", "out_proj"),
        ("gemma4_text", "k_proj"),
    ],
)
def test_a_file_gives_its_twin(tmp_path, family, packed):
    twin = write(family, tmp_path / "m.gguf")
    model = moekit.load(tmp_path / "m.gguf", dtype=torch.float32)
    assert type(model) is type(twin) and "on q8_0 weights" in moekit.describe(model)
    assert packed in packed_layers(model)
    assert_twins(model, twin, 1e-4)
