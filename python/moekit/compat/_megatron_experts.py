"""Megatron-Core's experts as stacks of matrices, which it saves as it would its own."""

from __future__ import annotations

import copy
import dataclasses
import importlib
from typing import Any

import torch
from torch import Tensor, nn

import moekit

_LINEARS = "linear_fc1", "linear_fc2"
# By the function's name, and whether it is gated.
_ACTIVATIONS: dict[tuple[str, bool], dict[str, Any]] = {
    ("silu", True): {"activation": "swiglu"},
    ("quick_gelu", True): {"activation": "swiglu", "alpha": 1.702},
    ("gelu", True): {"activation": "geglu"},
    ("silu", False): {"activation": "silu"},
    ("gelu", False): {"activation": "gelu"},
    ("relu", False): {"activation": "relu"},
    ("squared_relu", False): {"activation": "relu2"},
}
# These change the experts' arithmetic, or reach into their parameters.
_REFUSED = (
    *("fp8", "fp4", "use_kitchen", "use_te_activation_func", "activation_func_tanh_clamp_scale"),
    *("moe_mlp_glu_interleave_size", "moe_megakernel_backend", "moe_virtual_expert_load_balance"),
    *("moe_ncclep_zero_copy", "moe_paged_stash", "moe_training_matches_inference"),
    *("delay_wgrad_compute", "overlap_dispatch_backward_with_experts_wgrad"),
)


def _megatron(name: str) -> Any:
    return importlib.import_module(f"megatron.core.{name}")


def _options(config: Any) -> dict[str, Any]:
    """For `expert_ffn`."""
    allowed = dict.fromkeys(_REFUSED, (None, False)) | {
        "expert_gtp_weight_remat_size": (None, 1),
        "transformer_impl": ("local", "transformer_engine"),
    }
    for name, values in allowed.items():
        if getattr(config, name, None) not in values:
            raise ValueError(f"{name}: moekit's experts cannot run with {getattr(config, name)!r}")
    function, gated = config.activation_func, config.gated_linear_unit
    known = {getattr(nn.functional, name): name for name in ("silu", "gelu", "relu")} | {
        _megatron("activations").squared_relu: "squared_relu",
        _megatron("activations").quick_gelu: "quick_gelu",
        _megatron("fusions.fused_bias_geglu").quick_gelu: "quick_gelu",
    }
    name = known.get(function, "")
    if (name, gated) not in _ACTIVATIONS:
        names = ", ".join(name for name, is_gated in _ACTIVATIONS if is_gated == gated)
        raise ValueError(f"activation_func: expected one of {names}, got {function!r}")
    options = _ACTIVATIONS[name, gated] | {
        "weights_on_input": config.moe_apply_probs_on_input,
        "batch_invariant": config.batch_invariant_mode,
    }
    if gated:
        options.update(limit=config.activation_func_clamp_value, up_offset=config.glu_linear_offset)
    return options


def _new_expert(config: Any, group: Any) -> Any:
    """One of Megatron's own, which knows how an expert is split, initialised and saved."""
    mlp, layers = _megatron("transformer.mlp"), _megatron("tensor_parallel.layers")
    config, width = copy.copy(config), config.moe_ffn_hidden_size
    config.ffn_hidden_size, config.gradient_accumulation_fusion = width, False
    parts = mlp.MLPSubmodules(
        linear_fc1=layers.ColumnParallelLinear, linear_fc2=layers.RowParallelLinear
    )
    return mlp.MLP(config, parts, ffn_hidden_size=width, is_expert=True, tp_group=group)


class _Stack(nn.Module):
    """One linear layer of every expert."""

    weight: Tensor
    bias: Tensor | None

    def __init__(self, linear: nn.Module, count: int) -> None:
        super().__init__()
        self.register_parameter("bias", None)
        for name, one in linear.named_parameters():
            stack: Any = nn.Parameter(one.new_empty(count, *one.shape))
            vars(stack).update(vars(one))  # how its gradient is reduced, and how it is split
            if getattr(one, "tensor_model_parallel", False):
                stack.partition_dim += 1
            self.register_parameter(name, stack)

    def forward(self) -> tuple[Tensor, Tensor | None]:
        """Megatron waits for a module's parameters to be gathered when that module is called."""
        return self.weight, self.bias


class Experts(nn.Module):
    """For `MoESubmodules(experts=Experts)`, in place of `SequentialMLP` or `TEGroupedMLP`."""

    linear_fc1: _Stack
    linear_fc2: _Stack

    def __init__(
        self, num_local_experts: int, config: Any, *, pg_collection: Any, name: str | None = None
    ) -> None:
        super().__init__()
        self.config, self.num_local_experts = config, num_local_experts
        self._options, self._groups = _options(config), pg_collection
        for index in range(num_local_experts):
            expert = _new_expert(config, pg_collection.expt_tp)
            if index == 0:
                for linear in _LINEARS:
                    self.add_module(linear, _Stack(getattr(expert, linear), num_local_experts))
            for path, one in expert.named_parameters():
                self.get_parameter(path).data[index] = one.data
                one.data = one.new_zeros(()).expand_as(one)
        # It now holds only shapes, and is kept out of this module's children.
        self._describe_expert = expert.sharded_state_dict

    def forward(
        self, dispatched_input: Tensor, tokens_per_expert: Tensor, permuted_probs: Tensor
    ) -> tuple[Tensor, None]:
        # As tokens of one slot, rows get their probabilities without being kept for backward.
        device = dispatched_input.device
        ends = tokens_per_expert.to(device, non_blocking=True).cumsum(0)
        rows = torch.arange(len(dispatched_input), device=device)
        ids = torch.searchsorted(ends, rows, right=True, out_int32=True)
        (gate_up, gate_up_bias), (down, down_bias) = self.linear_fc1(), self.linear_fc2()
        y = moekit.expert_ffn(
            dispatched_input,
            ids[:, None],
            permuted_probs.float()[:, None],
            gate_up,
            down,
            gate_up_bias=gate_up_bias,
            down_bias=down_bias,
            **self._options,
        )
        return y, None

    def backward_dw(self) -> None:
        """Nothing is left to do: the backward pass gives the weights' gradients."""

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple[Any, ...] = (), metadata: Any = None
    ) -> dict[str, Any]:
        """Names each expert's shards as Megatron's own experts do."""
        metadata = _megatron("transformer.utils").ensure_metadata_has_dp_cp_group(metadata)
        count, ranks = self.num_local_experts, self._groups.ep
        stacks, result = dict(self.named_parameters()), {}
        shards: dict[str, list[Any]] = {path: [] for path in stacks}
        for index in range(count):
            number = ranks.rank() * count + index
            if metadata.get("singleton_local_shards"):
                offsets, label = sharded_offsets, f"{number}."
            else:
                axis = len(sharded_offsets), number, ranks.size() * count
                offsets, label = (*sharded_offsets, axis), ""
            for path, shard in self._describe_expert("", offsets, metadata).items():
                shard.key = label + shard.key
                shard.replica_id = (*shard.replica_id[:2], self._groups.expt_dp.rank())
                if path in stacks:
                    shards[path].append(shard)
                else:  # the empty extra state, which Megatron's experts look for
                    shard.key = f"{prefix}experts.{shard.key}"
                    result[f"{prefix}local_experts.{index}.{path}"] = shard
        for path, stack in stacks.items():
            result[prefix + path] = _as_shards(f"{prefix}experts.", path, stack, shards[path])
        return result

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Drops the extra state, and takes a `SequentialMLP`'s state too."""
        start = f"{prefix}local_experts."
        apart = {key: state_dict.pop(key) for key in list(state_dict) if key.startswith(start)}
        for path, _ in self.named_parameters():
            keys = [f"{start}{index}.{path}" for index in range(self.num_local_experts)]
            if all(key in apart for key in keys):
                state_dict[prefix + path] = torch.stack([apart.pop(key) for key in keys])
        state_dict.update({k: v for k, v in apart.items() if not k.endswith("_extra_state")})
        super()._load_from_state_dict(state_dict, prefix, *rest)


def _as_shards(prefix: str, path: str, stack: Tensor, shards: list[Any]) -> Any:
    """A factory, as the optimiser finds a parameter by identity and splits its state alike."""
    factory = _megatron("dist_checkpointing.mapping").ShardedTensorFactory

    def split(key: str, data: Tensor, replica_id: Any, flattened_range: slice | None) -> list[Any]:
        if flattened_range is not None:
            raise ValueError(f"{key}: moekit's experts cannot be saved as flattened ranges")
        parts = []
        for shard, one in zip(shards, data.detach(), strict=True):
            new = {"key": key.removesuffix(path) + shard.key, "data": one, "replica_id": replica_id}
            if isinstance(shard, factory):
                parts.append(dataclasses.replace(shard, **new).build())
            else:
                parts.append(dataclasses.replace(shard, **new, dtype=one.dtype))
        return parts

    def join(parts: list[Any]) -> Tensor:
        pairs = zip(shards, parts, strict=True)
        return torch.stack(
            [s.merge_fn(part) if isinstance(s, factory) else part for s, part in pairs]
        )

    return factory(prefix + path, stack, split, join, shards[0].replica_id)
