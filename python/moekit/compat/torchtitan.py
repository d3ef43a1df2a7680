"""torchtitan's routed experts: `--override moekit.compat.torchtitan.experts`."""

from __future__ import annotations

import functools
import inspect
import logging
from dataclasses import dataclass, fields
from typing import Any

import torch
import torch_remat as remat
from torch import Tensor
from torchtitan.config.override import derive, override
from torchtitan.distributed.batch_invariant import is_in_batch_invariant_mode
from torchtitan.models.base.module import Module
from torchtitan.models.common import activation
from torchtitan.models.common.linear import GroupedLinear
from torchtitan.models.common.moe import RoutedExperts
from torchtitan.models.common.moe.token_dispatcher import (
    AllToAllTokenDispatcher,
    LocalTokenDispatcher,
)
from torchtitan.models.gpt_oss.moe import GptOssGroupedLinear

import moekit
from moekit._torch.shortcuts import hooks_of
from moekit.compat._rows import weighted_experts
from moekit.compat._settings import unknown_settings

__all__ = ["experts"]

_LINEARS = GroupedLinear, GptOssGroupedLinear
# Each with what it adds to the up projection. Versions differ in which they have.
_ACTIVATIONS = {
    getattr(activation, name): offset
    for name, offset in {"SwiGLU": 0.0, "LimitedSwiGLU": 0.0, "ClampedSwiGLU": 1.0}.items()
    if hasattr(activation, name)
}
_PARTS = {"w13": _LINEARS, "w2": _LINEARS, "activation_fn": tuple(_ACTIVATIONS)}
_SETTINGS = {
    *(field.name for field in fields(Module.Config)),
    *(*_PARTS, "token_dispatcher", "output_postprocess"),
    *("group_size", "in_features", "out_features", "num_linears"),
    *("alpha", "limit", "swiglu_alpha", "swiglu_limit"),
}
# Whether `forward` takes tokens and routes, and nothing else that could change their result.
_ARGUMENTS = list(inspect.signature(RoutedExperts.forward).parameters)[1:]
_TAKES_ONLY_ROUTES = _ARGUMENTS[:3] == ["x_TD", "topk_scores_TK", "topk_expert_ids_TK"] and {
    *_ARGUMENTS[3:]
} <= {"routing_map_TE", "num_local_tokens_per_expert_E", "padding_mask_T"}


def _leave(reason: str) -> None:
    logging.getLogger(__name__).warning("moekit leaves a layer to torchtitan: %s", reason)


class _Products:
    """The layer, as torchtitan's own `forward` sees it, with both products made at the second.

    So dispatching, scoring, postprocessing and combining are whatever this version does.
    """

    def __init__(self, layer: MoekitExperts) -> None:
        self._layer = layer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)

    def w13(self, rows: Tensor, ends: Tensor) -> Tensor:
        self._rows = rows
        return rows

    def activation_fn(self, rows: Tensor, *, offsets: Tensor) -> Tensor:
        return rows

    def w2(self, rows: Tensor, ends: Tensor, *, scores_R: Tensor | None = None) -> Tensor:
        if rows is not self._rows:
            raise NotImplementedError(
                "moekit cannot run this torchtitan's RoutedExperts: it does more between w13 and "
                "w2 than the activation"
            )
        if scores_R is not None:
            return self._layer._run(weighted_experts, rows, ends, scores_R)
        return self._layer._run(moekit.experts, rows, torch.nn.functional.pad(ends, (1, 0)))


class MoekitExperts(RoutedExperts):
    """Has the stock module's parameters, sharding and dispatcher."""

    @dataclass(kw_only=True, slots=True)
    class Config(RoutedExperts.Config):
        pass

    _last_obstacle: str | None = None

    def _obstacle(self) -> str | None:
        """Asked at each call, as parts can be replaced or wrapped after the override."""
        for name, kinds in _PARTS.items():
            part = getattr(self, name)
            if type(part) not in kinds:
                return f"its {name} is a {type(part).__qualname__}"
            if isinstance(part, torch.nn.Module) and hooks_of(part):
                return f"its {name} has hooks"
        return None

    def _run(self, operation: Any, x: Tensor, *routes: Tensor) -> Tensor:
        """In bfloat16, as stock, and kept or recomputed as its second product would be."""
        options = {
            "batch_invariant": is_in_batch_invariant_mode(),
            "limit": getattr(self.activation_fn, "limit", None),
            "alpha": getattr(self.activation_fn, "alpha", 1.0),
            "up_offset": _ACTIVATIONS[type(self.activation_fn)],
        }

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

    def _needs_no_dispatcher(self) -> bool:
        return (
            _TAKES_ONLY_ROUTES
            and type(self.token_dispatcher) in (LocalTokenDispatcher, AllToAllTokenDispatcher)
            and len(self.w13.weight) == self.token_dispatcher.num_experts
            and self.output_postprocess is None
        )

    @functools.wraps(RoutedExperts.forward)  # torchtitan shards the arguments by their names
    def forward(self, *arguments: Any, **options: Any) -> Any:
        if obstacle := self._obstacle():
            if not torch.compiler.is_compiling() and obstacle != self._last_obstacle:
                self._last_obstacle = obstacle
                _leave(obstacle)
            return RoutedExperts.forward(self, *arguments, **options)
        if not self._needs_no_dispatcher():
            return RoutedExperts.forward(_Products(self), *arguments, **options)
        given = dict(zip(_ARGUMENTS, arguments, strict=False)) | options
        x, scores, ids = (given[name] for name in _ARGUMENTS[:3])
        y = self._run(moekit.expert_ffn, x, ids, scores)
        remat.recompute_needs_tensor(y)
        return y


def _obstacle(config: Any) -> str | None:
    for name, kinds in _PARTS.items():
        if (kind := type(getattr(config, name))) not in [each.Config for each in kinds]:
            return f"its {name} is a {kind.__qualname__}"
    for part in config, *(getattr(config, name) for name in _PARTS):
        if unknown := unknown_settings(part, _SETTINGS):
            return f"moekit does not know its setting {unknown[0]}"
    return None


@override(target=RoutedExperts.Config, exact=True, description="Run the experts with moekit.")
def experts(config: Any) -> Any:
    if obstacle := _obstacle(config):
        _leave(obstacle)
        return config
    return derive(config, MoekitExperts.Config)
