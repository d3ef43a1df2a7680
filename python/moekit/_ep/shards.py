"""A block's experts as DTensors, which PyTorch's checkpoints and FSDP know how to cut anew."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from moekit._ep.lockstep import Lockstep
from moekit._ep.mixed import extend_unscaling
from moekit._ep.torch_engines import default_gpu
from moekit._torch.gate import autocast_dtype

_WINDOWS: dict[tuple[Any, ...], Lockstep] = {}
"""Never dropped: ranks collect garbage at different times, and would disagree on what to create."""


class _Averaged(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrices: Tensor, ranks: int) -> Tensor:
        ctx.ranks = ranks
        return matrices.view_as(matrices)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad / ctx.ranks, None


def _mesh_of(group: Any, device: Any) -> DeviceMesh:
    if isinstance(group, DeviceMesh) and group.ndim == 1:
        return group
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"group: expected a process group or a device mesh of one dimension, got {group!r}"
        )
    kind = torch.device(torch.get_default_device() if device is None else device).type
    if kind == "meta" or (kind == "cpu" and device is None):
        kind = "cpu" if default_gpu(group) is None else "cuda"
    return DeviceMesh.from_group(group, kind)


def group_for(
    mesh: DeviceMesh,
    num_experts: int,
    top_k: int,
    hidden: int,
    max_tokens: int,
    dtype: torch.dtype,
    timeout: float = 300.0,
    max_rows: int | None = None,
) -> Lockstep:
    """One group for all layers of these sizes, with the experts cut as a DTensor is."""
    group, kind = mesh.get_group(), mesh.device_type
    sizes = num_experts, top_k, hidden, max_tokens, dtype, timeout
    key = group, *sizes, max_rows, kind
    if key not in _WINDOWS or not _WINDOWS[key]._end.is_usable:
        each = -(-num_experts // mesh.size())
        placement = [range(num_experts)[r * each : (r + 1) * each] for r in range(mesh.size())]
        # A block may be being built on the meta device, or first be run for inference.
        with torch.device("cpu"), torch.inference_mode(False):
            _WINDOWS[key] = Lockstep(
                group, *sizes, device=kind, max_rows=max_rows, placement=placement
            )
    return _WINDOWS[key]


class Shards:
    def __init__(
        self,
        group: Any,
        num_experts: int,
        top_k: int,
        hidden: int,
        max_tokens: int,
        max_rows: int | None,
        timeout: float,
        device: Any,
        dtype: torch.dtype,
    ) -> None:
        self.mesh = _mesh_of(group, device)
        self.group, self.ranks = self.mesh.get_group(), self.mesh.size()
        sizes = num_experts, top_k, hidden, max_tokens, dtype, timeout, max_rows
        self.ep = group_for(self.mesh, *sizes)
        self.local_experts = len(self.ep.experts)
        extend_unscaling()

    def __deepcopy__(self, memo: object) -> Shards:
        return self

    def empty(self, shape: tuple[int, ...], **factory: Any) -> Tensor:
        local = torch.empty(self.local_experts, *shape[1:], **factory)
        strides = shape[1] * shape[2], shape[2], 1
        return DTensor.from_local(
            local, self.mesh, [Shard(0)], shape=torch.Size(shape), stride=strides
        )

    def expert_ffn(
        self, x: Tensor, ids: Tensor, weights: Tensor, gate_up: Any, down: Any, **options: Any
    ) -> Any:
        gate_up, down = (_Averaged.apply(m.to_local(), self.ranks) for m in (gate_up, down))
        if x.dtype.itemsize < gate_up.dtype.itemsize and autocast_dtype(x) is None:
            # FSDP's mixed precision casts x, but not the parameters that it is told to ignore.
            gate_up, down = gate_up.to(x.dtype), down.to(x.dtype)
        return self.ep.expert_ffn(x, ids, weights, gate_up, down, **options)


def share_of(whole: Tensor, parameter: Tensor) -> Tensor:
    """What this rank would hold of a tensor that is cut like the parameter."""
    if not isinstance(parameter, DTensor):
        return whole
    mesh, placements = parameter.device_mesh, parameter.placements
    return distribute_tensor(whole, mesh, placements, src_data_rank=None).to_local()


def local_part(parameter: Tensor) -> Tensor:
    return parameter.to_local() if isinstance(parameter, DTensor) else parameter


def experts_and_matrices(parameter: Tensor) -> tuple[list[int], Tensor]:
    """The part of a parameter that is on this rank, however FSDP has cut its experts further."""
    numbers = torch.arange(len(parameter), device=parameter.device)
    return share_of(numbers, parameter).tolist(), local_part(parameter)
