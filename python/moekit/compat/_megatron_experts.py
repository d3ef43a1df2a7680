"""Megatron-Core's experts as stacks of matrices, which it saves as it would its own."""

from __future__ import annotations

import copy
import dataclasses
import importlib
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from moekit.compat._megatron_state import IS_STACK, check_master_weights, guard_flat_state
from moekit.compat._rows import weighted_experts
from moekit.compat._settings import unknown_settings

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
_OF_ACTIVATION = (
    *("activation_func", "activation_func_clamp_value", "activation_func_fp8_input_store"),
    "glu_linear_offset",
)
_FSDP = (
    "Megatron-FSDP, which finds experts by their class, and saves them by the numbers in their "
    "names (fsdp_dtensor); use Megatron's DistributedDataParallel"
)
# What each of these leaves on the parameters that it manages.
_MARKS = {
    "__fsdp_param__": _FSDP,
    "_mfsdp_parameter_group": _FSDP,
    "expert_tp": "Muon and its kin, which would leave stacks of matrices to Adam",
}


def _megatron(name: str) -> Any:
    return importlib.import_module(f"megatron.core.{name}")


def _functions() -> dict[Any, str]:
    return {getattr(nn.functional, name): name for name in ("silu", "gelu", "relu")} | {
        _megatron("activations").squared_relu: "squared_relu",
        _megatron("activations").quick_gelu: "quick_gelu",
        _megatron("fusions.fused_bias_geglu").quick_gelu: "quick_gelu",
    }


def _check_activation_settings(config: Any) -> None:
    """Megatron names all that shapes the activation alike."""
    names = (field.name for field in dataclasses.fields(config))
    others = [name for name in names if not name.startswith(("activation_func", "glu_"))]
    for name in unknown_settings(config, {*others, *_OF_ACTIVATION}):
        raise ValueError(f"{name}: moekit's experts cannot run with {getattr(config, name)!r}")


def _options(config: Any, functions: dict[Any, str]) -> dict[str, Any]:
    """For `expert_ffn`. Read at each pass, as Megatron's own experts read the configuration."""
    allowed = dict.fromkeys(_REFUSED, (None, False)) | {
        "expert_gtp_weight_remat_size": (None, 1),
        "transformer_impl": ("local", "transformer_engine"),
    }
    for name, values in allowed.items():
        if getattr(config, name, None) not in values:
            raise ValueError(f"{name}: moekit's experts cannot run with {getattr(config, name)!r}")
    function, gated = config.activation_func, config.gated_linear_unit
    name = functions.get(function, "")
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
            setattr(stack, IS_STACK, count > 1)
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
    _was_loaded = False

    def __init__(
        self, num_local_experts: int, config: Any, *, pg_collection: Any, name: str | None = None
    ) -> None:
        super().__init__()
        self.config, self.num_local_experts = config, num_local_experts
        self._functions, self._groups = _functions(), pg_collection
        _options(config, self._functions)
        _check_activation_settings(config)
        guard_flat_state()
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
        self._check_owners()
        ends = tokens_per_expert.to(dispatched_input.device, non_blocking=True).cumsum(0)
        (gate_up, gate_up_bias), (down, down_bias) = self.linear_fc1(), self.linear_fc2()
        if self._was_loaded and self.training and torch.is_grad_enabled():
            check_master_weights(gate_up, down)
            self._was_loaded = False
        y = weighted_experts(
            dispatched_input,
            ends,
            permuted_probs,
            gate_up,
            down,
            gate_up_bias=gate_up_bias,
            down_bias=down_bias,
            **_options(self.config, self._functions),
        )
        return y, None

    def _check_owners(self) -> None:
        """What takes hold of the stacks after they are built, and would take them for matrices."""
        for name in _LINEARS:
            if not isinstance(stack := getattr(self, name), _Stack):
                raise ValueError(f"{name}: moekit's experts cannot run a {type(stack).__name__}")
            for mark, reason in _MARKS.items():
                if getattr(stack.weight, mark, False):
                    raise ValueError(f"moekit's experts cannot be used with {reason}")

    def _save_to_state_dict(self, *arguments: Any) -> None:
        """A job that resumes asks for the state before its first pass."""
        self._check_owners()
        super()._save_to_state_dict(*arguments)

    def backward_dw(self) -> None:
        """Nothing is left to do: the backward pass gives the weights' gradients."""

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple[Any, ...] = (), metadata: Any = None
    ) -> dict[str, Any]:
        """Names each expert's shards as Megatron's own experts do."""
        self._check_owners()
        metadata = _megatron("transformer.utils").ensure_metadata_has_dp_cp_group(metadata)
        count, ranks = self.num_local_experts, self._groups.ep
        stacks, result = dict(self.named_parameters()), {}
        if any(isinstance(stack, DTensor) for stack in stacks.values()):
            raise ValueError(
                "moekit's experts cannot make sharded checkpoints under PyTorch's FSDP2"
            )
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
        self._was_loaded = True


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
