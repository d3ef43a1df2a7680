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
    "attention.value_length",
    "expert_feed_forward_length",
    "expert_gating_func",
    "expert_shared_feed_forward_length",
    "feed_forward_length",
    "rope.dimension_count",
    "rope.scaling.finetuned",
    "vocab_size",
}
_OF_YARN = {
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}


def _width(file: GgufFile, kind: str = "exps") -> int:
    """Of the first layer that has such a block."""
    ending = f".ffn_down_{kind}.weight"
    return file.shape(next((n for n in file.tensors if n.endswith(ending)), f"blk.0{ending}"))[-1]


def _rope(given: Settings) -> Settings:
    kind = given.pop("rope.scaling.type", "none")
    rope = {"rope_type": "default" if kind == "none" else kind}
    rope["rope_theta"] = given.pop("rope.freq_base", 10000.0)
    found = {ours: given.pop(f"rope.scaling.{key}", None) for key, ours in _OF_YARN.items()}
    return rope | {key: value for key, value in found.items() if value is not None}


def _common(file: GgufFile, given: Settings) -> Settings:
    heads, (vocabulary, hidden) = given.pop("attention.head_count"), file.shape("token_embd.weight")
    given.pop("embedding_length", None)
    return {
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": given.get("feed_forward_length") or _width(file),
        "num_hidden_layers": given.pop("block_count") - given.pop("nextn_predict_layers", 0),
        "max_position_embeddings": given.pop("context_length"),
        "num_attention_heads": heads,
        "num_key_value_heads": given.pop("attention.head_count_kv", heads),
        "head_dim": file.shape("blk.0.attn_output.weight")[1] // heads,
        "attention_bias": "blk.0.attn_q.bias" in file.tensors,
        "rms_norm_eps": given.pop("attention.layer_norm_rms_epsilon"),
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
    return _plain("granitemoe", file, given) | {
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


FAMILIES: dict[str, Callable[[GgufFile, Settings, Settings], Settings]] = {
    "deepseek2": _deepseek,
    "glm4moe": _glm,
    "gpt-oss": _gpt_oss,
    "granitemoe": _granite,
    "llama": lambda file, given, _: _plain("mixtral", file, given),
    "minimax-m2": _minimax,
    "olmoe": lambda file, given, _: _plain("olmoe", file, given),
    "qwen2moe": _qwen2,
    "qwen3moe": _qwen3,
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
