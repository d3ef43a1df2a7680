"""Which of vLLM's layers moekit can run, and with what activation."""

from __future__ import annotations

import math
import traceback
from typing import Any

from moekit.compat._settings import unknown_settings

_MOST_EXPERTS, _MOST_SLOTS = 4096, 256
_GATHERING = "allgather_reducescatter"
# These differ only in how they read checkpoints.
_LAYERS = "RoutedExperts", "GptOssRoutedExperts", "TransformersRoutedExperts"
# The models in `vllm.models` have kernels of their own, and many hook into those of vLLM's experts
# or read the weights as those have repacked them. These do neither.
PLAIN_MODELS = (
    *("deepseek_v32", "deepseek_v4", "hy_v4", "inkling", "kimi_k3", "minicpm5_moe"),
    *("minimax_m3", "mistral", "nemotron_h", "qwen3_5", "qwen4_exp", "step5"),
)
# These fill the parameters as they were created. Others bring what a kernel of vLLM's repacked.
_LOADERS = (
    *("auto", "dummy", "fastsafetensors", "hf", "instanttensor", "mistral", "npcache", "pt"),
    *("runai_streamer", "runai_streamer_sharded", "safetensors", "sharded_state"),
)
# moekit follows these, or they do not change what the experts compute.
_SETTINGS = {
    *("num_experts", "num_local_experts", "num_logical_experts", "experts_per_token"),
    *("hidden_dim", "hidden_dim_unpadded", "intermediate_size", "intermediate_pad"),
    *("intermediate_size_per_partition", "intermediate_size_per_partition_unpadded"),
    *("activation", "swiglu_limit", "swiglu_alpha", "swiglu_beta", "has_bias"),
    *("activation_situ_beta", "activation_situ_linear_beta"),
    *("device", "in_dtype", "moe_parallel_config", "skip_final_all_reduce"),
    *("max_num_tokens", "max_capture_size", "elastic_ep_max_dp_size", "shared_expert_prefix"),
    *("routing_method", "router_logits_dtype", "has_hash_routing", "require_decomposed_backend"),
    # ROCm's, which are None elsewhere.
    *("rocm_aiter_fmoe_enabled", "aiter_fmoe_shared_expert_enabled"),
}
_ACTIVATIONS = {
    "silu": "swiglu",
    "gelu": "geglu",
    "gelu_tanh": "geglu_tanh",
    "swigluoai": "swiglu",
    "swigluoai_uninterleave": "swiglu",
    "swiglustep": "swiglu_step",
    "situ": "situ",
    "silu_no_mul": "silu",
    "gelu_no_mul": "gelu",
    "gelu_tanh_no_mul": "gelu_tanh",
    "relu2_no_mul": "relu2",
}


class Unsupported(Exception):
    """Says why something is left to vLLM."""


def check_engine(config: Any) -> None:
    draft = getattr(config.speculative_config, "draft_load_config", None)
    for loading in filter(None, (config.load_config, draft)):
        if loading.load_format not in _LOADERS:
            raise Unsupported(f"its weights are loaded by {loading.load_format}")
    if getattr(config, "model_share_config", None) is not None:
        raise Unsupported("its weights are shared with other engines")
    more = config.additional_config
    if isinstance(more, dict) and more.get("decode_backend", "auto") != "auto":
        raise Unsupported(f"the decoding back end {more['decode_backend']!r} was asked for")


def check_model() -> None:
    """Goes by the code that is building the layer, which may be a draft's or a subclass's."""
    for frame, _ in traceback.walk_stack(None):
        match frame.f_globals.get("__name__", "").split("."):
            case ["vllm", "models", model, *_] if model not in PLAIN_MODELS:
                raise Unsupported(f"the model, {model}, may rely on vLLM's own kernels")


def check_layer(layer: Any) -> None:
    moe, kind = layer.moe_config, type(layer).__name__
    parallel = moe.moe_parallel_config
    # vLLM's runner gathers the ranks' tokens for any method, but only through this back end.
    exchange = parallel.all2all_backend if parallel.dp_size * parallel.sp_size > 1 else _GATHERING
    for applies, reason in (
        (kind not in _LAYERS, f"the model has its own class, {kind}"),
        (moe.moe_backend != "auto", f"the back end {moe.moe_backend!r} was asked for"),
        (moe.is_lora_enabled, "LoRA is on"),
        (parallel.enable_eplb, "the expert load balancer is on"),
        (exchange != _GATHERING, f"tokens move between ranks by {exchange}"),
        (parallel.pcp_size > 1, "context parallelism is on"),
        (str(moe.device).partition(":")[0] not in ("cpu", "cuda"), f"it is on {moe.device}"),
        (moe.num_experts > _MOST_EXPERTS, f"it has over {_MOST_EXPERTS} experts"),
        (moe.experts_per_token > _MOST_SLOTS, f"a token has over {_MOST_SLOTS} experts"),
    ):
        if applies:
            raise Unsupported(reason)
    if unknown := unknown_settings(moe, _SETTINGS):
        raise Unsupported(f"moekit does not know its setting {unknown[0]}")


def activation_of(layer: Any) -> dict[str, Any]:
    """As options of `expert_ffn`."""
    name = layer.activation.value
    if name not in _ACTIVATIONS:
        raise Unsupported(f"its activation is {name}")
    given = {
        "limit": layer.swiglu_limit or None,
        "alpha": layer.swiglu_alpha,
        "up_offset": layer.swiglu_beta,
    }
    given = {option: value for option, value in given.items() if value is not None}
    options = {"limit": None, "alpha": 1.0, "up_offset": 0.0}
    if name == "swigluoai":
        options = {"limit": 7.0, "alpha": 1.702, "up_offset": 1.0, "interleaved": True}
    elif name == "swigluoai_uninterleave":
        options |= given
    elif name == "swiglustep":
        options["limit"] = given.get("limit", 7.0)
    elif name == "situ":
        moe = layer.moe_config
        up_limit = moe.activation_situ_linear_beta or math.inf
        options |= {"limit": moe.activation_situ_beta or 1.0, "up_limit": up_limit}
    elif name == "silu":
        options["limit"] = given.get("limit")
    if not given.items() <= options.items():  # some of vLLM's kernels would ignore them
        raise Unsupported(f"its activation is {name} with {given}")
    return {"activation": _ACTIVATIONS[name], **options}
