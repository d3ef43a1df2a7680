"""transformers' config for a GGUF file, from its metadata and the shapes of its tensors.

transformers' own reader knows few of these families, and leaves some sizes at their defaults.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from transformers import AutoConfig, GenerationConfig

from moekit._checkpoints.gguf.files import GgufFile

Settings = dict[str, Any]

# Settings that repeat a tensor's shape, or that change no result.
_IMPLIED = {
    "attention.causal",
    "attention.key_length",
    "attention.key_length_mla",
    "attention.recurrent_layers",
    "attention.value_length",
    "attention.value_length_swa",
    "expert_feed_forward_length",
    "expert_gating_func",
    "expert_shared_feed_forward_length",
    "feed_forward_length",
    "full_attention_interval",
    "rope.dimension_count",
    "rope.dimension_count_swa",
    "rope.scaling.finetuned",
    "vocab_size",
}
_FULL = "full_attention"
_OF_YARN = {
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}


def _first_shape(file: GgufFile, kind: str) -> tuple[int, ...]:
    """In the first layer that has such a matrix."""
    layers = range(file.settings["block_count"])
    return file.shape(f"blk.{next((n for n in layers if _has(file, n, kind)), 0)}.{kind}.weight")


def _has(file: GgufFile, layer: int, kind: str) -> bool:
    return f"blk.{layer}.{kind}.weight" in file.tensors


def _width(file: GgufFile, kind: str = "exps") -> int:
    return _first_shape(file, f"ffn_down_{kind}")[-1]


def _rope(given: Settings) -> Settings:
    kind = given.pop("rope.scaling.type", "none")
    rope = {"rope_type": "default" if kind == "none" else kind}
    rope["rope_theta"] = given.pop("rope.freq_base", 10000.0)
    found = {ours: given.pop(f"rope.scaling.{key}", None) for key, ours in _OF_YARN.items()}
    return rope | {key: value for key, value in found.items() if value is not None}


def _common(file: GgufFile, given: Settings) -> Settings:
    heads, (vocabulary, hidden) = given.pop("attention.head_count"), file.shape("token_embd.weight")
    given.pop("embedding_length", None)
    epsilon = given.pop("attention.layer_norm_epsilon", None)  # Nemotron's
    return {
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": given.get("feed_forward_length") or _width(file),
        "num_hidden_layers": given.pop("block_count") - given.pop("nextn_predict_layers", 0),
        "max_position_embeddings": given.pop("context_length"),
        "num_attention_heads": heads,
        "num_key_value_heads": given.pop("attention.head_count_kv", heads),
        "head_dim": _first_shape(file, "attn_output")[1] // heads,
        "attention_bias": "blk.0.attn_q.bias" in file.tensors,
        "rms_norm_eps": given.pop("attention.layer_norm_rms_epsilon", *filter(None, [epsilon])),
        "rope_parameters": _rope(given),
        "num_experts_per_tok": given.pop("expert_used_count"),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "bos_token_id": file.metadata.get("tokenizer.ggml.bos_token_id"),
        "eos_token_id": file.metadata.get("tokenizer.ggml.eos_token_id"),
        "pad_token_id": None,  # as an embedding's padding, it would stop that row's training
    }


def _plain(model_type: str, file: GgufFile, given: Settings) -> Settings:
    count = "num_experts" if model_type.startswith(("qwen", "olmoe")) else "num_local_experts"
    width = "moe_intermediate_size" if model_type.startswith("qwen") else "intermediate_size"
    return {"model_type": model_type, count: given.pop("expert_count"), width: _width(file)}


def _granite(file: GgufFile, given: Settings, common: Settings) -> Settings:
    own = _plain("granitemoe", file, given)
    if given.get("expert_shared_feed_forward_length"):
        own |= {"model_type": "granitemoeshared", "shared_intermediate_size": _width(file, "shexp")}
    return own | {
        "attention_multiplier": given.pop("attention.scale", 0) or common["head_dim"] ** -0.5,
        "embedding_multiplier": given.pop("embedding_scale", 1.0),
        "residual_multiplier": given.pop("residual_scale", 1.0),
        "logits_scaling": given.pop("logit_scale", 1.0),
    }


def _qwen2(file: GgufFile, given: Settings, common: Settings) -> Settings:
    return _plain("qwen2_moe", file, given) | {
        "norm_topk_prob": given.pop("expert_weights_norm", False),
        "shared_expert_intermediate_size": _width(file, "shexp"),
        "qkv_bias": common["attention_bias"],
    }


def _qwen3(file: GgufFile, given: Settings, common: Settings) -> Settings:
    return _plain("qwen3_moe", file, given) | {
        "norm_topk_prob": given.pop("expert_weights_norm", True)
    }


def _gpt_oss(file: GgufFile, given: Settings, common: Settings) -> Settings:
    if common["rope_parameters"]["rope_type"] == "yarn":  # as in all of its releases
        common["rope_parameters"].setdefault("truncate", False)
    window = given.pop("attention.sliding_window")
    return _plain("gpt_oss", file, given) | {"sliding_window": window}


def _rotate_part(given: Settings, common: Settings) -> Settings:
    part = given["rope.dimension_count"] / common["head_dim"]
    common["rope_parameters"]["partial_rotary_factor"] = part
    return {"partial_rotary_factor": part}


def _minimax(file: GgufFile, given: Settings, common: Settings) -> Settings:
    return _plain("minimax_m2", file, given) | _rotate_part(given, common)


def _grouped(file: GgufFile, given: Settings) -> Settings:
    return {
        "n_routed_experts": given.pop("expert_count"),
        "n_shared_experts": given.pop("expert_shared_count"),
        "moe_intermediate_size": _width(file),
        "first_k_dense_replace": given.pop("leading_dense_block_count", 0),
        "routed_scaling_factor": given.pop("expert_weights_scale", 1.0),
        "norm_topk_prob": given.pop("expert_weights_norm", False),
        "n_group": given.pop("expert_group_count", 0) or 1,
        "topk_group": given.pop("expert_group_used_count", 0) or 1,
    }


def _glm(file: GgufFile, given: Settings, common: Settings) -> Settings:
    own = {"model_type": "glm4_moe", "use_qk_norm": "blk.0.attn_q_norm.weight" in file.tensors}
    return own | _grouped(file, given) | _rotate_part(given, common)


def _deepseek(file: GgufFile, given: Settings, common: Settings) -> Settings:
    if (log_multiplier := given.pop("rope.scaling.yarn_log_multiplier", None)) is not None:
        scale = 10 * log_multiplier
        common["rope_parameters"] |= {"mscale": scale, "mscale_all_dim": scale}
    rotated = given["rope.dimension_count"]
    key_length = given.get("attention.key_length_mla") or given["attention.key_length"]
    given.pop("attention.value_length_mla", None)
    own = _grouped(file, given) | {
        "q_lora_rank": given.pop("attention.q_lora_rank", None) or None,
        "kv_lora_rank": given.pop("attention.kv_lora_rank"),
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": key_length - rotated,
        "v_head_dim": common.pop("head_dim"),
        "num_key_value_heads": common["num_attention_heads"],
    }
    if any(name.endswith("exp_probs_b.bias") for name in file.tensors):
        return own | {"model_type": "deepseek_v3"}
    method = "group_limited_greedy" if own["n_group"] != 1 else "greedy"
    return own | {"model_type": "deepseek_v2", "topk_method": method}


def _layer_types(file: GgufFile, common: Settings, **kinds: str) -> list[str]:
    """`kinds` names the type of a layer that has each matrix. It also finds how many heads have
    keys, for which a hybrid's file has a list."""
    common["num_key_value_heads"] = _first_shape(file, "attn_k")[0] // common["head_dim"]
    types = []
    for layer in range(common["num_hidden_layers"]):
        if not (found := [name for kind, name in kinds.items() if _has(file, layer, kind)]):
            raise ValueError(f"blk.{layer}.{next(iter(kinds))}.weight: missing from {file.path!r}")
        types.append(found[0])
    return types


def _recurrence(given: Settings, *names: str) -> Settings:
    """By the names of its heads, their size, its groups, its state and its convolution's length."""
    heads = given.pop("ssm.time_step_rank")
    others = (given.pop(f"ssm.{key}") for key in ("group_count", "state_size", "conv_kernel"))
    return dict(zip(names, (heads, given.pop("ssm.inner_size") // heads, *others), strict=True))


def _qwen3_next(file: GgufFile, given: Settings, common: Settings) -> Settings:
    sizes = "num_value_heads", "value_head_dim", "num_key_heads", "key_head_dim", "conv_kernel_dim"
    own = _qwen3(file, given, common) | _recurrence(given, *(f"linear_{size}" for size in sizes))
    return _rotate_part(given, common) | own | {
        "model_type": "qwen3_next",
        "shared_expert_intermediate_size": _width(file, "shexp"),
        "layer_types": _layer_types(file, common, attn_q=_FULL, ssm_out="linear_attention"),
    }  # fmt: skip


def _granite_hybrid(file: GgufFile, given: Settings, common: Settings) -> Settings:
    own = {"mamba_expand": given["ssm.inner_size"] // common["hidden_size"]}
    sizes = "n_heads", "d_head", "n_groups", "d_state", "d_conv"
    own |= _recurrence(given, *(f"mamba_{size}" for size in sizes))
    return _granite(file, given, common) | own | {
        "model_type": "granitemoehybrid",
        "layer_types": _layer_types(file, common, attn_q="attention", ssm_out="mamba"),
        "position_embedding_type": "rope" if given.get("rope.scaling.finetuned") else "nope",
    }  # fmt: skip


def _nemotron(file: GgufFile, given: Settings, common: Settings) -> Settings:
    sizes = "mamba_num_heads", "mamba_head_dim", "n_groups", "ssm_state_size", "conv_kernel"
    types = _layer_types(file, common, attn_q="attention", ssm_out="mamba", ffn_down_exps="moe")
    return _grouped(file, given) | _recurrence(given, *sizes) | {
        "model_type": "nemotron_h",
        "layers_block_type": types,
        "layer_norm_epsilon": common.pop("rms_norm_eps"),
        "intermediate_size": _width(file),
        "moe_shared_expert_intermediate_size": _width(file, "shexp"),
        "moe_latent_size": given.pop("moe_latent_size", None) or None,
    }  # fmt: skip


def _lfm2(file: GgufFile, given: Settings, common: Settings) -> Settings:
    return {
        "model_type": "lfm2_moe",
        "layer_types": _layer_types(file, common, attn_q=_FULL, **{"shortconv.conv": "conv"}),
        "norm_eps": common.pop("rms_norm_eps"),
        "conv_L_cache": given.pop("shortconv.l_cache"),
        "num_experts": given.pop("expert_count"),
        "moe_intermediate_size": _width(file),
        "num_dense_layers": given.pop("leading_dense_block_count", 0),
        "routed_scaling_factor": given.pop("expert_weights_scale", 1.0),
        "use_expert_bias": any(name.endswith("exp_probs_b.bias") for name in file.tensors),
    }


def _gemma4(file: GgufFile, given: Settings, common: Settings) -> Settings:
    slides = given.pop("attention.sliding_window_pattern")
    local, full, heads = slides.index(True), slides.index(False), common["num_key_value_heads"]
    heads = heads if isinstance(heads, list) else [heads] * len(slides)
    divisors: Any = file.tensors["rope_freqs.weight"]  # 1 for each pair that is rotated
    rope = {"rope_type": "proportional", "rope_theta": common["rope_parameters"]["rope_theta"]}
    rope["partial_rotary_factor"] = (divisors.read() == 1).float().mean().item()
    plain = {"rope_type": "default", "rope_theta": given.pop("rope.freq_base_swa", 10000.0)}
    return {
        "model_type": "gemma4_text",
        "layer_types": ["sliding_attention" if each else _FULL for each in slides],
        "sliding_window": given.pop("attention.sliding_window"),
        "rope_parameters": {_FULL: rope, "sliding_attention": plain},
        "head_dim": given.pop("attention.key_length_swa"),
        "global_head_dim": given["attention.key_length"],
        "num_key_value_heads": heads[local],
        "num_global_key_value_heads": heads[full],
        "attention_k_eq_v": not _has(file, full, "attn_v"),
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": given.pop("final_logit_softcapping", None),
        "enable_moe_block": True,
        "num_experts": given.pop("expert_count"),
        "top_k_experts": common.pop("num_experts_per_tok"),
        "moe_intermediate_size": _width(file),
    }


FAMILIES: dict[str, Callable[[GgufFile, Settings, Settings], Settings]] = {
    "deepseek2": _deepseek,
    "gemma4": _gemma4,
    "glm4moe": _glm,
    "gpt-oss": _gpt_oss,
    "granitehybrid": _granite_hybrid,
    "granitemoe": _granite,
    "lfm2moe": _lfm2,
    "llama": lambda file, given, _: _plain("mixtral", file, given),
    "minimax-m2": _minimax,
    "nemotron_h_moe": _nemotron,
    "olmoe": lambda file, given, _: _plain("olmoe", file, given),
    "qwen2moe": _qwen2,
    "qwen3moe": _qwen3,
    "qwen3next": _qwen3_next,
}


def rules_of_transformers(file: GgufFile) -> tuple[Any, Any]:
    """For any other family: its functions that make the config, and the tensors' conversions."""
    try:
        from transformers.integrations.gguf.gguf_config_mapping import GGUF_CONFIG_ARCHS
        from transformers.integrations.gguf.gguf_conversion_mapping import GGUF_ARCHS

        return GGUF_CONFIG_ARCHS[file.architecture], GGUF_ARCHS[file.architecture]
    except (ImportError, KeyError):
        raise ValueError(
            f"{file.path}: expected the architecture {', '.join(FAMILIES)} or, with a recent "
            f"transformers, qwen35moe; got {file.architecture!r}"
        ) from None


def _settings(file: GgufFile) -> Settings:
    if file.architecture not in FAMILIES:
        return rules_of_transformers(file)[0](file.metadata, tuple(file.tensors))  # type: ignore[no-any-return]
    given = dict(file.settings)
    common = _common(file, given)
    own = FAMILIES[file.architecture](file, given, common)
    if unknown := sorted(key for key, value in given.items() if value and key not in _IMPLIED):
        raise ValueError(
            f"{file.path}: moekit does not know what {file.architecture}.{unknown[0]} changes; "
            "pass the model's `config`"
        )
    return common | own


def config_of(file: GgufFile) -> Any:
    if not file.settings.get("expert_count"):
        raise ValueError(f"{file.path}: expected experts, got a {file.architecture} without any")
    try:
        return AutoConfig.for_model(**_settings(file))
    except KeyError as error:
        raise ValueError(f"{file.path}: its metadata lacks {error}") from error


def generation_config_of(file: GgufFile, config: Any) -> Any:
    generation = GenerationConfig.from_model_config(config)
    ends = [file.metadata.get(f"tokenizer.ggml.{end}_token_id") for end in ("eos", "eot")]
    if ends[1] is not None:  # a chat's turn ends on its own token
        generation.eos_token_id = [end for end in ends if end is not None]
    generation.pad_token_id = file.metadata.get("tokenizer.ggml.padding_token_id")
    return generation
