"""torchtitan's routed experts: `--override moekit.compat.torchtitan.experts`."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import Any

import torch
import torch_remat as remat
from torch import Tensor
from torchtitan.config.override import derive, override
from torchtitan.distributed.batch_invariant import is_in_batch_invariant_mode
from torchtitan.distributed.spmd_types import maybe_set_sparse_mesh
from torchtitan.models.common.activation import ClampedSwiGLU, SwiGLU
from torchtitan.models.common.linear import GroupedLinear
from torchtitan.models.common.moe import RoutedExperts
from torchtitan.models.common.moe.token_dispatcher import (
    AllToAllTokenDispatcher,
    LocalTokenDispatcher,
)
from torchtitan.models.gpt_oss.moe import GptOssGroupedLinear

import moekit

__all__ = ["experts"]

_LINEARS = GroupedLinear.Config, GptOssGroupedLinear.Config
_SUPPORTED = {
    "w13": _LINEARS,
    "w2": _LINEARS,
    "activation_fn": (SwiGLU.Config, ClampedSwiGLU.Config),
}


class MoekitExperts(RoutedExperts):
    """Has the stock module's parameters, sharding and dispatcher."""

    @dataclass(kw_only=True, slots=True)
    class Config(RoutedExperts.Config):
        pass

    def _run(self, operation: Any, x: Tensor, *routes: Tensor) -> Tensor:
        """In bfloat16, as stock, and kept or recomputed as its second product would be."""
        options: dict[str, Any] = {"batch_invariant": is_in_batch_invariant_mode()}
        if isinstance(clamp := self.activation_fn, ClampedSwiGLU):
            options.update(limit=clamp.limit, alpha=clamp.alpha, up_offset=1.0)

        def run(x: Tensor, *routes: Tensor) -> Any:
            gate_up, down = self.w13.weight.flatten(1, 2).bfloat16(), self.w2.weight.bfloat16()
            biases = {
                name: linear.bias.flatten(1).bfloat16()
                for name, linear in (("gate_up_bias", self.w13), ("down_bias", self.w2))
                if hasattr(linear, "bias")
            }
            return operation(x.bfloat16(), *routes, gate_up, down, **biases, **options).type_as(x)

        recompute = self.w2.remat_should_recompute("grouped_mm")
        y: Tensor = remat.region(run, self.remat_region_name("moekit"), recompute=recompute)(
            x, *routes
        )
        return y

    def forward(
        self,
        x_TD: Tensor,
        topk_scores_TK: Tensor,
        topk_expert_ids_TK: Tensor,
        num_local_tokens_per_expert_E: Tensor,
        *,
        padding_mask_T: Tensor | None = None,
    ) -> Any:
        """The arguments have torchtitan's names, by which it shards them."""
        dispatcher = self.token_dispatcher
        stays_here = type(dispatcher) is LocalTokenDispatcher or (
            type(dispatcher) is AllToAllTokenDispatcher and dispatcher.ep_mesh is None
        )
        if stays_here and self.output_postprocess is None:
            y = self._run(moekit.expert_ffn, x_TD, topk_expert_ids_TK, topk_scores_TK)
            remat.recompute_needs_tensor(y)
            return y
        rows, counts, metadata = dispatcher.dispatch(
            x_TD, topk_scores_TK, topk_expert_ids_TK, num_local_tokens_per_expert_E
        )
        offsets = torch.nn.functional.pad(counts.cumsum(0, dtype=torch.int32), (1, 0))
        with maybe_set_sparse_mesh():
            rows = self._run(moekit.experts, rows, offsets)
            if self.output_postprocess is not None:
                remat.recompute_needs_tensor(rows)
                rows = self.output_postprocess(rows)
        return dispatcher.combine(rows, metadata, x_TD)


@override(target=RoutedExperts.Config, exact=True, description="Run the experts with moekit.")
def experts(config: Any) -> Any:
    for name, supported in _SUPPORTED.items():
        if (kind := type(getattr(config, name))) not in supported:
            logging.getLogger(__name__).warning(
                "moekit leaves a layer to torchtitan: its %s is a %s", name, kind.__qualname__
            )
            return config
    return derive(config, MoekitExperts.Config)
