"""The tensors that the extension's gate turns away: made usable, or refused by name."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.compiler import is_dynamo_compiling
from torch.utils.dlpack import from_dlpack

from moekit._core.kinds import kind_of
from moekit._core.table import Arguments, Operation

_PLAIN = (Tensor, torch.nn.Parameter)
AUTOCAST_TYPES = (torch.float32, torch.float16, torch.bfloat16)


def are_plain(*values: Any) -> bool:
    return all(type(value) in _PLAIN for value in values if isinstance(value, Tensor))


def is_transformed(value: Any) -> bool:
    """Whether it is one of torch.func's wrappers, whose type is that of a plain tensor."""
    return isinstance(value, Tensor) and torch.func.debug_unwrap(value, recurse=False) is not value


def refuse_tangent(label: str, tensor: Tensor) -> None:
    if unpack_dual(tensor).tangent is not None:
        raise NotImplementedError(f"{label}: has a tangent, but moekit has no forward mode")


def _local_part(label: str, tensor: Any) -> Tensor:
    for axis, placement in enumerate(tensor.placements):
        if not placement.is_replicate() and tensor.device_mesh.size(axis) > 1:
            raise ValueError(
                f"{label}: expected a DTensor whose data are all local, got one placed as "
                f"{tensor.placements}; pass its to_local() or full_tensor()"
            )
    local: Tensor = tensor.to_local()
    return local


def admit(label: str, tensor: Tensor) -> Tensor:
    """A tensor that the dispatcher can take: it deals with other subclasses, and with lazy bits."""
    if type(tensor) not in _PLAIN and hasattr(tensor, "placements"):
        tensor = _local_part(label, tensor)
    if is_dynamo_compiling():  # which has no sparse tensors, and sees no memory
        refuse_tangent(label, tensor)
        return tensor
    if tensor.is_nested or tensor.layout != torch.strided:
        kind = "a nested one" if tensor.is_nested else tensor.layout
        raise TypeError(f"{label}: expected a strided tensor, got {kind}")
    if is_transformed(tensor):  # whose tangents `Transformable` refuses
        return tensor
    refuse_tangent(label, tensor)
    # PyTorch's own operations, such as a cast, crash on these.
    if type(tensor) in _PLAIN and not tensor.untyped_storage().nbytes() and tensor.numel():
        raise ValueError(f"{label}: expected a tensor with data, got one with no storage")
    return tensor


def _admit_array(label: str, array: Any) -> Tensor:
    if isinstance(array, Tensor):
        return admit(label, array)
    if not hasattr(array, "__dlpack__"):
        raise TypeError(f"{label}: expected an array, got {type(array).__name__}")
    return from_dlpack(kind_of(label, array).contiguous(array))


def admit_all(operation: Operation, arguments: Arguments) -> Arguments:
    """Other libraries' arrays may come along with tensors."""
    arrays = operation.arrays(arguments).items()
    return arguments | {name: _admit_array(operation.labels[name], a) for name, a in arrays}


def materialize(label: str, tensor: Tensor) -> Tensor:
    """A tensor that is what its memory says, for calls that the dispatcher never sees."""
    tensor = admit(label, tensor)
    if is_transformed(tensor):
        raise TypeError(
            f"{label}: expected a tensor with data, got one that torch.func has wrapped"
        )
    if tensor.untyped_storage().device.type == "meta":
        raise ValueError(f"{label}: expected a tensor with data, got a meta or fake one")
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        plain = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        plain.copy_(tensor)
        return plain
    tensor = tensor if type(tensor) in _PLAIN else tensor.as_subclass(Tensor)
    return tensor.resolve_neg() if tensor.is_neg() else tensor


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """What autocast would round a product's operands to on this tensor's device, if it is on."""
    device = "cuda" if tensor.is_cuda else "cpu"
    if tensor.is_meta or not torch.is_autocast_enabled(device):
        return None
    return torch.get_autocast_dtype(device)


def autocast(operation: Operation, arguments: Arguments) -> Arguments:
    """As for `linear`: float64 and FP8 stay as they are, and the casts carry the gradients back."""
    dtype = autocast_dtype(arguments[operation.first]) if operation.autocast else None
    if dtype is None:
        return arguments
    arguments = dict(arguments)
    for name in operation.autocast:
        tensor = arguments.get(name)
        if isinstance(tensor, Tensor) and tensor.dtype != dtype and tensor.dtype in AUTOCAST_TYPES:
            arguments[name] = tensor.to(dtype)
    return arguments


def convert_under_autocast(tensor: Tensor, dtype: str) -> Tensor:
    wanted = getattr(torch, dtype)
    converts = tensor.dtype != wanted and {tensor.dtype, wanted} <= set(AUTOCAST_TYPES)
    return tensor.to(wanted) if converts and autocast_dtype(tensor) else tensor
