"""A few tokens go through `layer`, which makes the router's product and routes in one launch."""

from __future__ import annotations

import types
from typing import Any

import torch

import moekit
from moekit._ops.layer import FEW_TOKENS
from moekit._torch.shortcuts import hooks_of
from moekit.compat._vllm import routing
from moekit.compat._vllm.method import MoekitMethod

_GATES = "ReplicatedLinear", "GateLinear"


def _is_plain_product(gate: Any, x: torch.Tensor) -> bool:
    return (
        type(gate).__name__ in _GATES  # a LoRA's wrapper has the same `weight`
        and type(gate.quant_method).__name__ == "UnquantizedLinearMethod"
        and gate.bias is None
        and gate.weight.dtype == x.dtype == (getattr(gate, "out_dtype", None) or x.dtype)
        and "forward" not in vars(gate)
        and not hooks_of(gate)
    )


def _fits(runner: Any, x: torch.Tensor) -> bool:
    """Whether the layer is only a plain linear router and routed experts. All is asked at each
    call, as vLLM sets or replaces these after it has built the layer."""
    gate, router, method = runner.gate, runner.router, runner.routed_experts.quant_method
    return (
        isinstance(method, MoekitMethod)
        and not method.options["batch_invariant"]  # larger batches have vLLM's product
        and not runner.do_naive_dispatch_combine
        and runner.shared_experts is None
        and runner.shared_expert_gate is None
        and _is_plain_product(gate, x)
        and routing.is_only_route(router)
        and gate.weight.shape == (router.global_num_experts, x.shape[1])
    )


def _forward(runner: Any, x: torch.Tensor, *arguments: Any, **options: Any) -> Any:
    # vLLM traces this only on a CPU, and then once for all sizes.
    if torch.compiler.is_compiling() or len(x) > FEW_TOKENS or not _fits(runner, x):
        return type(runner)._forward_impl(runner, x, *arguments, **options)
    experts, router = runner.routed_experts, runner.router
    return moekit.layer(
        x,
        runner.gate.weight.data,
        top_k=router.top_k,
        mask=routing.real_tokens(len(x)),
        **routing.options_of(router),
        **experts.quant_method.arguments(experts),
    )


def take_over(runner: Any) -> None:
    if type(runner).__name__ == "MoERunner":
        runner._forward_impl = types.MethodType(_forward, runner)
