"""Importing this offers moekit each MoE layer that vLLM builds from then on.

Two methods are wrapped. vLLM's registry of replacement layers would miss the models that subclass
these classes, and would change the class names that checkpoints' quantisation schemes select by.
"""

from __future__ import annotations

import functools
from typing import Any

from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from moekit._core.types import dtype_name
from moekit.compat._vllm import decoding, routing
from moekit.compat._vllm.method import MoekitMethod, method_for
from moekit.compat._vllm.support import Unsupported, check_engine, check_model

logger = init_logger("vllm.moekit")  # only loggers under "vllm" follow its configuration
_stock_method, _stock_init = RoutedExperts._get_quant_method, MoERunner.__init__


@functools.wraps(_stock_method)
def _choose_method(layer: Any, *arguments: Any, **options: Any) -> Any:
    stock = _stock_method(layer, *arguments, **options)
    try:
        check_engine(get_current_vllm_config())
        check_model()
        method = method_for(layer, stock)
    except Unsupported as reason:
        logger.warning("moekit leaves %s to vLLM: %s", layer.layer_name, reason)
        return stock
    form = method.storage.format
    logger.info_once("moekit runs the %s experts", form or dtype_name(layer.params_dtype))
    return method


@functools.wraps(_stock_init)
def _build_runner(runner: Any, *arguments: Any, **options: Any) -> None:
    _stock_init(runner, *arguments, **options)
    if isinstance(runner.routed_experts.quant_method, MoekitMethod):
        routing.take_over(runner.router)
        decoding.take_over(runner)
        if reason := routing.obstacle(runner.router):
            logger.info("moekit leaves the routing of %s to vLLM: %s", runner.layer_name, reason)


RoutedExperts._get_quant_method, MoERunner.__init__ = _choose_method, _build_runner
