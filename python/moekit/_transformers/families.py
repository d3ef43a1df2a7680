"""Each known router family as logits and options for `route`."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import linear

from moekit._ops.routing import route
from moekit._torch.shortcuts import has_parameter, parameter_of

Rule: TypeAlias = Callable[..., tuple[Tensor, dict[str, Any]]]
"""From a router, its tokens [T, H] and its other arguments, to logits and `route`'s options."""

_DEEPSEEK_EPSILON = 1e-20


def _float_logits(router: Any, x: Tensor) -> Tensor:
    return linear(x.float(), router.weight.float())


def _softmax(router: Any, x: Tensor) -> tuple[Tensor, dict[str, Any]]:
    bias = router.bias if has_parameter(router, "bias") else None
    logits = linear(x, parameter_of(router, "weight"), bias)
    return logits, {"normalize": bool(getattr(router, "norm_topk_prob", True))}


def _granite(router: Any, x: Tensor) -> tuple[Tensor, dict[str, Any]]:
    return linear(x, router.weight).float(), {}


def _deepseek_v2(router: Any, x: Tensor) -> tuple[Tensor, dict[str, Any]]:
    options = {"normalize": False, "scale": router.routed_scaling_factor}
    if router.topk_method == "group_limited_greedy":
        options |= {
            "groups": router.num_group,
            "top_groups": router.topk_group,
            "group_score": "max",
        }
    return _float_logits(router, x), options


def _deepseek_v3(router: Any, x: Tensor) -> tuple[Tensor, dict[str, Any]]:
    return _float_logits(router, x), {
        "score": "sigmoid",
        "normalize": bool(router.norm_topk_prob),
        "epsilon": _DEEPSEEK_EPSILON,
        "bias": router.e_score_correction_bias,
        "groups": router.num_group,
        "top_groups": router.topk_group,
        "scale": router.routed_scaling_factor,
    }


def _deepseek_v4(
    router: Any, x: Tensor, input_ids: Tensor | None = None
) -> tuple[Tensor, dict[str, Any]]:
    score = "sigmoid" if isinstance(router.score_fn, torch.nn.Sigmoid) else "sqrt_softplus"
    options = {"score": score, "epsilon": _DEEPSEEK_EPSILON, "scale": router.routed_scaling_factor}
    if input_ids is None:
        return linear(x, router.weight), options | {"bias": router.e_score_correction_bias}
    return linear(x, router.weight), options | {"ids": router.tid2eid[input_ids.reshape(-1)]}


def _ernie(router: Any, x: Tensor) -> tuple[Tensor, dict[str, Any]]:
    with torch.autocast(x.device.type, enabled=False):
        return _float_logits(router, x), {"bias": router.moe_statics.e_score_correction_bias}


_RULES: dict[str, Rule] = {
    "Mixtral|MiniMax|GptOss|Olmoe|FlexOlmo|Qwen(2|3|3_5)Moe|Qwen3Next|Qwen3VLMoeText": _softmax,
    "GraniteMoe(Hybrid|Shared|SWA)?": _granite,
    "DeepseekV2": _deepseek_v2,
    "DeepseekV32?|KimiLinear|NemotronH|Dots1|ExaoneMoe": _deepseek_v3,
    "Glm4Moe(Lite)?|Glm4vMoeText|GlmMoeDsa": _deepseek_v3,
    "DeepseekV4": _deepseek_v4,
    "Ernie4_5_Moe": _ernie,
}


class Family(NamedTuple):
    rule: Rule
    order: tuple[int, ...]
    """Which of (logits, weights, ids) the stock router returns in each place."""


def _stand_in(module: Any, generator: torch.Generator) -> Any:
    """A copy on the CPU with random float32 values, as the real ones may be offloaded."""
    twin = copy.copy(module)

    def fresh(tensor: Tensor | None) -> Tensor | None:
        if tensor is None:
            return None
        if not tensor.is_floating_point():
            return torch.arange(tensor.shape[-1], device="cpu").expand(tensor.shape)
        values = torch.randn(tensor.shape, generator=generator, dtype=torch.float32, device="cpu")
        return values.mul(tensor.shape[-1] ** -0.5)

    twin._parameters = {name: fresh(tensor) for name, tensor in module._parameters.items()}
    twin._buffers = {name: fresh(tensor) for name, tensor in module._buffers.items()}
    twin._modules = {name: _stand_in(child, generator) for name, child in module._modules.items()}
    twin.__dict__.pop("forward", None)
    return twin


def _by_expert(logits: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    return torch.zeros_like(logits).scatter_add(1, ids.long(), weights)


def _place_of(result: Tensor, logits: Tensor) -> int:
    """Which of (logits, weights, ids) a stock router's result is."""
    if not result.is_floating_point():
        return 2
    return 0 if result.shape == logits.shape and result.allclose(logits) else 1


@torch.no_grad()
def family_of(router: Any) -> Family | None:
    """None unless the router's name is known and it really does what that family's rule does.

    Versions of transformers differ, even in the order of the results, hence the trial run.
    """
    name = type(router).__name__
    rules = [
        rule
        for names, rule in _RULES.items()
        if re.fullmatch(f"({names})(Top[kK]|Hash)Router", name)
    ]
    if not rules or not type(router).__module__.startswith("transformers.models."):
        return None
    generator = torch.Generator().manual_seed(0)
    twin = _stand_in(router, generator)
    x = torch.randn(4, twin.weight.shape[1], generator=generator, dtype=torch.float32, device="cpu")
    extra = [torch.zeros(4, dtype=torch.long, device="cpu")] if "Hash" in name else []
    with torch.autocast("cpu", enabled=False):
        theirs = twin.forward(x, *extra)
        try:
            logits, options = rules[0](twin, x, *extra)
            ids, weights = route(logits, twin.top_k, **options)
        except (AttributeError, ValueError):  # an attribute renamed, or sizes that moekit refuses
            return None
    order = tuple(_place_of(part, logits) for part in theirs)
    if sorted(order) != [0, 1, 2]:
        return None
    their_weights = _by_expert(logits, theirs[order.index(2)], theirs[order.index(1)])
    agrees = their_weights.allclose(_by_expert(logits, ids, weights), rtol=1e-4, atol=1e-6)
    return Family(rules[0], order) if agrees else None
