"""The experts. vLLM's own method makes and loads the parameters, and never gets to repack them."""

from __future__ import annotations

from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

import moekit
from moekit._ops.weights import Matrices
from moekit.compat._vllm import SWITCH, caching, parameters
from moekit.compat._vllm.storage import storage_of
from moekit.compat._vllm.support import Unsupported, activation_of, check_layer


class MoekitMethod(FusedMoEMethodBase):
    def __init__(self, layer: Any, stock: Any) -> None:
        super().__init__(layer.moe_config)
        check_layer(layer)
        self.stock, self.storage = stock, storage_of(layer, stock)
        self.weight_dtype = getattr(stock, "weight_dtype", None)  # gpt-oss's loader asks
        self._read_options(layer)

    def _read_options(self, layer: Any) -> None:
        self.options = activation_of(layer) | {"batch_invariant": envs.VLLM_BATCH_INVARIANT}
        self.options["quantize_tokens"] = self.storage.format == "fp8"  # as stock does

    def create_weights(self, layer: Any, **arguments: Any) -> None:
        if self.storage.format == "int4":  # vLLM passes this only to methods that it knows by name
            arguments["intermediate_size_full"] = self.moe.intermediate_size
        self.host = caching.host_for(get_current_vllm_config())
        if self.storage.rounding:
            parameters.make_rounded(layer, self.storage.rounding, self.storage.multiple == 1)
        else:
            self.stock.create_weights(layer=layer, **arguments)
            parameters.lay_out(layer, self.storage)
        if self.host:
            self.host.add(layer, parameters.names_of(self.storage))
        self._names = {name for name, _ in layer.named_parameters(recurse=False)}

    def process_weights_after_loading(self, layer: Any) -> None:
        """A model may have changed the layer since. It is then too late to leave it to vLLM."""
        try:
            check_layer(layer)
            self._read_options(layer)
            for name, _ in layer.named_parameters(recurse=False):
                if name not in self._names:
                    raise Unsupported(f"the model added the parameter {name}")
        except Unsupported as reason:
            message = f"moekit cannot run {layer.layer_name}: {reason}. Unset {SWITCH}."
            raise ValueError(message) from None
        if self.host:
            self.host.finish(layer)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """That describes weights to vLLM's kernels, none of which should be set up."""

    def maybe_make_prepare_finalize(self, routing_tables: Any = None) -> None:
        """vLLM's runner then gathers the tokens of data-parallel ranks itself."""

    def matrices(self, layer: Any) -> tuple[Matrices, Matrices]:
        """Read at each call, as reloading and offloading replace parameters."""
        halves = self.moe.is_act_and_mul and not self.options.get("interleaved")  # loaded apart
        gate_up = parameters.matrices_of(layer, self.storage, "w13_", halves)
        return gate_up, parameters.matrices_of(layer, self.storage, "w2_", False)

    def arguments(self, layer: Any) -> dict[str, Any]:
        """Those of `expert_ffn` after the routes."""
        gate_up, down = self.matrices(layer)
        return self.options | {
            "gate_up": gate_up,
            "down": down,
            "gate_up_bias": parameters.bias_of(layer, "w13_"),
            "down_bias": parameters.bias_of(layer, "w2_"),
            "cache": self.host.cache if self.host else None,
            "expert_map": layer.expert_map,
            "weights_on_input": layer.apply_router_weight_on_input,
        }

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: Any = None,
        shared_experts_input: torch.Tensor | None = None,
    ) -> Any:
        """vLLM's runner calls the shared experts itself, and sums over the ranks."""
        return moekit.expert_ffn(x, topk_ids, topk_weights, **self.arguments(layer))


class MoekitModelOptMethod(MoekitMethod):
    """vLLM's loader knows ModelOpt's tensors by that word in the name of the layer's method."""

    def uses_weight_scale_2_pattern(self) -> bool:
        return self.storage.format == "nvfp4"


def method_for(layer: Any, stock: Any) -> MoekitMethod:
    is_modelopt = "ModelOpt" in type(stock).__name__
    return (MoekitModelOptMethod if is_modelopt else MoekitMethod)(layer, stock)
