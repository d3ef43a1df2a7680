"""`moekit.load` of GGUF files that the gguf package names, quantises, writes and decodes.

tests/real/gguf_files.py takes the same families through llama.cpp's own converter.
"""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from small_models import GROUPED, random_tokens, small_model
from test_commands import save
from test_load import assert_twins, packed_experts
from test_load_linears import packed_layers
from test_saving import assert_same
from transformers import AutoModelForCausalLM

import moekit
from moekit._cli.main import main

gguf = pytest.importorskip("gguf")
Type = gguf.GGMLQuantizationType

YARN = dict(rope_type="yarn", rope_theta=500.0, factor=4.0, original_max_position_embeddings=16)
BASE = dict(intermediate_size=64, moe_intermediate_size=32, num_key_value_heads=2)
LATENT = BASE | dict(
    num_key_value_heads=4,
    first_k_dense_replace=1,
    max_position_embeddings=64,
    rope_parameters=YARN | dict(mscale=0.7, mscale_all_dim=0.7),
)
SHARED = dict(intermediate_size=32, shared_intermediate_size=64, attention_multiplier=3.0)
FAMILIES = {
    "mixtral": ("llama", BASE | dict(moe_intermediate_size=64)),
    "granitemoe": (
        "granitemoe",
        BASE
        | dict(
            moe_intermediate_size=64,
            attention_multiplier=3.0,
            embedding_multiplier=2.0,
            residual_multiplier=0.5,
            logits_scaling=4.0,
            tie_word_embeddings=True,
        ),
    ),
    "qwen2_moe": ("qwen2moe", BASE | dict(shared_expert_intermediate_size=96)),
    "qwen3_moe": ("qwen3moe", BASE | dict(head_dim=16)),
    "olmoe": ("olmoe", BASE | dict(num_key_value_heads=4)),
    "gpt_oss": ("gpt-oss", BASE | dict(sliding_window=4)),
    "minimax_m2": ("minimax-m2", BASE | dict(rotary_dim=4, partial_rotary_factor=0.5)),
    "glm4_moe": ("glm4moe", GROUPED | BASE | dict(num_nextn_predict_layers=0)),
    "deepseek_v2": ("deepseek2", LATENT),
    "deepseek_v3": ("deepseek2", LATENT),
    "qwen3_5_moe_text": (
        "qwen35moe",
        BASE
        | dict(num_experts=8, num_experts_per_tok=2, num_hidden_layers=4, head_dim=32)
        | dict(linear_num_key_heads=2, linear_num_value_heads=4, shared_expert_intermediate_size=32)
        | dict(linear_key_head_dim=8, linear_value_head_dim=8),
    ),
    "qwen3_next": (
        "qwen3next",
        BASE
        | dict(num_experts=8, num_experts_per_tok=2, num_hidden_layers=4, head_dim=32)
        | dict(linear_num_key_heads=2, linear_num_value_heads=4, shared_expert_intermediate_size=32)
        | dict(linear_key_head_dim=8, linear_value_head_dim=16),
    ),
    "gemma4_text": (
        "gemma4",
        BASE
        | dict(global_head_dim=16, attention_k_eq_v=True, num_global_key_value_heads=1)
        | dict(layer_types=["sliding_attention", "full_attention"], sliding_window=4)
        | dict(final_logit_softcapping=3.0),
    ),
    "nemotron_h": (
        "nemotron_h_moe",
        BASE
        | dict(layers_block_type=["mamba", "attention", "moe"], hidden_size=64, moe_latent_size=32)
        | dict(mamba_num_heads=4, mamba_head_dim=16, n_groups=2, ssm_state_size=8)
        | dict(moe_shared_expert_intermediate_size=64),
    ),
    "granitemoeshared": ("granitemoe", SHARED),
    "granitemoehybrid": (
        "granitehybrid",
        SHARED
        | dict(layer_types=["mamba", "attention"], position_embedding_type="nope")
        | dict(mamba_n_heads=1, mamba_d_head=64, mamba_d_state=8),
    ),
    "lfm2_moe": (
        "lfm2moe",
        BASE
        | dict(num_experts=8, num_experts_per_tok=2, num_dense_layers=1)
        | dict(layer_types=["conv", "full_attention"]),
    ),
}
KINDS = {"gate": Type.Q4_0, "up": Type.Q8_0, "down": Type.MXFP4}


def metadata_of(config):
    rope = config.rope_parameters
    found = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": float(rope["rope_theta"]),
        "expert_used_count": config.num_experts_per_tok,
        "expert_count": getattr(config, "num_local_experts", None) or config.num_experts,
    }
    if config.model_type == "gpt_oss":
        found["attention.sliding_window"] = config.sliding_window
        found["rope.scaling.type"], found["rope.scaling.factor"] = "yarn", rope["factor"]
        found["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    if config.model_type == "granitemoe":
        found["logit_scale"] = config.logits_scaling
        for name in "attention.", "embedding_", "residual_":
            found[f"{name}scale"] = getattr(config, f"{name[:-1]}_multiplier")
    return found


def tensors_of(model, architecture):
    """Views of the parameters, in llama.cpp's order, and their shapes there."""
    arch = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(arch, model.config.num_hidden_layers)
    for name, tensor in model.named_parameters():
        layer = "blk." + "".join(filter(str.isdigit, name.split(".")))
        ending = "bias" if name.endswith("bias") else "weight"
        if ".experts." in name:
            is_interleaved = architecture == "gpt-oss"
            tensor = tensor.mT if is_interleaved and ending == "weight" else tensor
            if "down" in name:
                sides = {"down": tensor}
            elif is_interleaved:
                sides = {"gate": tensor[:, ::2], "up": tensor[:, 1::2]}
            else:
                sides = dict(zip(("gate", "up"), tensor.chunk(2, 1), strict=True))
            for side, view in sides.items():
                yield f"{layer}.ffn_{side}_exps.{ending}", view, view.shape
        elif re.search(r"\.(gate|router)\.", name):
            yield f"{layer}.ffn_gate_inp.{ending}", tensor, tensor.shape
        else:
            view, head = tensor, model.config.hidden_size // model.config.num_attention_heads
            if architecture in ("llama", "granitemoe") and re.search("[qk]_proj", name):
                view = tensor.unflatten(0, (-1, 2, head // 2)).transpose(1, 2)
            yield f"{names.get_name(name.removesuffix(f'.{ending}'))}.{ending}", view, tensor.shape


@torch.no_grad()
def write(family, path, kinds=KINDS, more=None, leave_out=None, sizes=None, **splitting):
    """Returns the model, with the weights that the gguf package decodes from the file."""
    architecture = FAMILIES[family][0]
    twin = small_model(family, **FAMILIES[family][1] | (sizes or {}))
    writer = gguf.GGUFWriter(path, architecture, **splitting)
    for key, value in (metadata_of(twin.config) | (more or {})).items():
        add = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
        add[type(value)](f"{architecture}.{key}", value)
    writer.add_token_list([f"w{n}" for n in range(twin.config.vocab_size)])
    for name, view, shape in tensors_of(twin, architecture):
        kind = Type.F32 if len(shape) < 2 or re.search("inp|bias", name) else Type.Q8_0
        if match := re.search(r"ffn_(\w+)_exps.weight", name):
            kind = kinds[match[1]]
        data = gguf.quantize(np.ascontiguousarray(view.reshape(shape).detach()), kind)
        view.copy_(torch.tensor(gguf.dequantize(data, kind)).view(view.shape))
        if name != leave_out:
            writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return twin


@pytest.mark.parametrize("family", list(FAMILIES)[:6])
def test_a_file_gives_its_decoded_twin(tmp_path, device, family):
    kinds = KINDS | {"up": KINDS["gate"]} if family == "gpt_oss" else KINDS
    twin = write(family, tmp_path / "m.gguf", kinds)
    model = moekit.load(tmp_path / "m.gguf", dtype=torch.float32, device_map=device)
    assert type(model) is type(twin) and "on gguf_mxfp4 weights" in moekit.describe(model)
    assert_twins(model, twin, 1e-4)


@pytest.mark.parametrize("family", ["qwen2_moe", "granitemoe"])
def test_other_layers_stay_packed_and_all_is_saved(tmp_path, family):
    write(family, tmp_path / "m.gguf")
    model = moekit.load(tmp_path / "m.gguf")
    shared = {"gate_proj", "up_proj", "down_proj", "lm_head"} if family == "qwen2_moe" else set()
    assert packed_layers(model) == {"q_proj", "k_proj", "v_proj", "o_proj"} | shared
    assert not packed_layers(moekit.load(tmp_path / "m.gguf", expand_others=True))
    model.save_pretrained(tmp_path / "saved", max_shard_size="50KB")
    assert_same(model, moekit.load(tmp_path / "saved"))


def test_transformers_own_expansion(tmp_path):
    sizes = dict(num_experts_per_tok=2, moe_intermediate_size=768, num_hidden_layers=1)
    write("qwen3_moe", tmp_path / "m.gguf", more={"attention.key_length": 16}, sizes=sizes)
    options = dict(gguf_file="m.gguf", dtype=torch.float32)
    # It takes the experts' width and the weights' norm from its defaults.
    twin = AutoModelForCausalLM.from_pretrained(tmp_path, norm_topk_prob=True, **options)
    assert_twins(moekit.load(tmp_path, **options), twin, 1e-4)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's list of mappings")
def test_split_files_stay_in_place(tmp_path):
    twin = write("qwen3_moe", tmp_path / "m.gguf", split_max_tensors=7)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) > 2
    model = moekit.load(tmp_path, gguf_file=parts[1].name, dtype=torch.float32)
    assert_twins(model, twin, 1e-4)
    lines = [x for x in Path("/proc/self/maps").read_text().splitlines() if str(tmp_path) in x]
    spans = [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines]
    for experts in packed_experts(model):
        assert any(experts.down_proj.weights().codes.data_ptr() in span for span in spans)
    parts[-1].unlink()
    with pytest.raises(FileNotFoundError, match=parts[-1].name):
        moekit.load(parts[0])
    with pytest.raises(ValueError, match=f"expected {len(parts)} parts"):
        moekit.load(parts[0].rename(tmp_path / "alone.gguf"))


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("floats", [KINDS, ["down"], ["up"]], ids=["all", "down", "up"])
def test_floats_stay_floats_or_are_rounded(tmp_path, family, floats):
    twin = write(family, tmp_path / "m.gguf", KINDS | dict.fromkeys(floats, Type.BF16))
    model, tokens = moekit.load(tmp_path / "m.gguf", dtype=torch.float32), random_tokens()
    expected = twin(tokens).logits
    torch.testing.assert_close(model(tokens).logits, expected, rtol=1e-4, atol=1e-4)
    model = moekit.load(tmp_path / "m.gguf", "q8_0")
    assert model.dtype == torch.bfloat16 and len(packed_experts(model)) == 2


def test_what_is_wrong_with_a_file_is_named(tmp_path):
    path = tmp_path / "m.gguf"
    for changes, words in [
        (dict(leave_out="blk.1.ffn_gate_inp.weight"), r"layers\.1\.mlp\.gate\.weight: missing"),
        (dict(leave_out="blk.1.ffn_up_exps.weight"), r"blk\.1\.ffn_up_exps\.weight: .* lacks"),
        (dict(more={"attention.clamp_kqv": 8.0}), "llama.attention.clamp_kqv changes"),
        (dict(more={"expert_count": 0}), "expected experts"),
        (
            dict(kinds=KINDS | {"down": Type.TQ2_0}, sizes=dict(intermediate_size=256)),
            "ffn_down_exps.weight: .* got GGUF's TQ2_0",
        ),
    ]:
        write("mixtral", path, **changes)
        with pytest.raises(ValueError, match=words):
            moekit.load(path)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"m\.gguf: expected a whole GGUF file"):
        moekit.load(path)


def test_check_takes_a_file_that_transformers_cannot_open(tmp_path, capsys):
    tokenizer = save(write("granitemoe", tmp_path / "m.gguf"), tmp_path / "tokenizer")
    command = ["check", str(tmp_path / "m.gguf"), "--tokens", "2", "--dtype", "float32"]
    assert main(command) == 2 and "--tokenizer" in capsys.readouterr().err
    assert main([*command, "--tokenizer", tokenizer]) == 3
    assert capsys.readouterr().out.endswith("the loading is NOT checked.\n")
