"""Recorded ids: a tensor whose tokens follow it through copies, slices, joins and files."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moekit._transformers.routes.sequences import Origins, Sequences

# In a file, the ids are a plain tensor with this attribute, so `torch.load` needs no class of ours.
_ATTRIBUTE = "moekit_sequences"
_TORCH_SAVE_PROTOCOL = 2

_COPIES = {
    *("clone", "contiguous", "detach", "data", "pin_memory", "to", "cpu", "cuda", "type"),
    *("type_as", "byte", "char", "short", "int", "long", "half", "float", "double"),
}
_EDITS = {
    *("masked_fill", "where", "clamp", "clip", "clamp_min", "clamp_max", "minimum", "maximum"),
    *("add", "radd", "sub", "rsub", "mul", "rmul", "remainder", "mod", "floordiv"),
}
_MOVES = {
    *("getitem", "select", "narrow", "index_select", "gather", "take_along_dim", "flip", "roll"),
    *("reversed", "split", "split_with_sizes", "tensor_split", "chunk", "unbind"),
    *("cat", "concat", "concatenate", "stack", "vstack", "hstack", "pad", "pad_sequence"),
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("permute", "transpose", "swapaxes", "movedim", "moveaxis", "T", "mT"),
    *("expand", "repeat", "tile", "repeat_interleave", "view_as", "reshape_as", "expand_as"),
}
_WRITES = {"setitem", "copy", "index_copy", "index_put"}


def origins_of(ids: Any) -> Origins | None:
    """Each part has the shape of the ids, but mostly a last dimension of 1."""
    stored = vars(ids).get(_ATTRIBUTE) if isinstance(ids, Tensor) else None
    if stored is None:
        return None
    first, second = (part.cpu() for part in stored)
    if second.dtype != torch.int8:
        return Origins(first, second)
    # 0.1.0 stored tokens and marks, and not whether `generate` had made them.
    origins = Sequences(first, second).origins(has_sequel=True)
    vars(ids)[_ATTRIBUTE] = tuple(origins)
    return origins


def _carry(ids: Tensor, origins: Any) -> None:
    vars(ids)[_ATTRIBUTE] = tuple(origins)
    ids.__class__ = RecordedIds


def carrying(ids: Tensor, origins: Any) -> Tensor:
    _carry(ids, origins)
    return ids


def _narrowed(part: Tensor) -> Tensor:
    is_alike = part.ndim > 0 and (part.stride(-1) == 0 or bool((part == part[..., :1]).all()))
    return (part[..., :1] if is_alike else part).clone()


def _each(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, (tuple, list)):
        parts = [_each(part, change) for part in value]
        return parts if isinstance(value, list) else tuple(parts)
    return change(value) if isinstance(value, Tensor) else value


def _move(func: Any, args: Any, kwargs: Any, data: set[int], copies: bool) -> list[Any]:
    """Does to each part of the origins what `func` does to the arguments at the places `data`."""

    def run(which: int) -> Any:
        def part_of(ids: Tensor) -> Tensor:
            origins = origins_of(ids)
            part = torch.tensor(0, device="cpu") if origins is None else origins[which]
            return part.expand(ids.shape).clone() if copies else part.expand(ids.shape)

        given = [_each(a, part_of if n in data else Tensor.cpu) for n, a in enumerate(args)]
        result = func(*given, **{name: _each(a, Tensor.cpu) for name, a in kwargs.items()})
        return given[0] if result is None else result

    return [_each(run(which), _narrowed) for which in range(len(Origins._fields))]


def _is_recorded(value: Any) -> bool:
    parts = value if isinstance(value, (tuple, list)) else [value]
    return any(isinstance(part, RecordedIds) for part in parts)


def _origins_after(name: str, func: Any, args: Any, kwargs: Any) -> Any:
    """Those of the result, or of each of several. None if the operation does not give ids."""
    if name == "view" and any(isinstance(each, torch.dtype) for each in args):
        name = "to"
    if name in _COPIES:
        return origins_of(args[0])
    if name in _MOVES and _is_recorded(args[0]):
        return _move(func, args, kwargs, {0}, copies=name.startswith("view"))
    if name in _EDITS or (name == "getitem" and args[0].ndim == 1):  # or a table of new numbers
        first, *others = map(origins_of, filter(_is_recorded, (*args, *kwargs.values())))
        is_one = all(all(map(torch.equal, first, other)) for other in others)  # type: ignore[arg-type]
        return first if is_one else [torch.zeros_like(part) for part in first]  # type: ignore[union-attr]
    sources = {place for place, value in enumerate(args) if place and _is_recorded(value)}
    is_written = name in _WRITES and sources and (name != "setitem" or 2 in sources)
    if not is_written or type(args[0]) not in (Tensor, RecordedIds):
        return None
    written, own = _move(func, args, kwargs, {0, *sources}, copies=True), origins_of(args[0])
    is_view = args[0].untyped_storage().nbytes() > args[0].nbytes
    if own and is_view and not all(map(torch.equal, own, written)):
        raise ValueError("routes: cannot write other tokens' ids into a slice; assign to the whole")
    return written


class RecordedIds(Tensor):
    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        name = getattr(func.__self__ if func.__name__ == "__get__" else func, "__name__", "")
        if not args and (first := {"input", "tensors"} & kwargs.keys()):
            args = (kwargs.pop(first.pop()),)
        options = {key: value for key, value in kwargs.items() if key != "out"}
        origins = _origins_after(name.strip("_"), func, args, options) if args else None
        result = Tensor.__torch_function__(func, (Tensor,), args, kwargs)
        if origins is not None:
            results = args[0] if result is None else result
            is_many = isinstance(results, (tuple, list))
            for ids, *parts in (
                zip(results, *origins, strict=True) if is_many else [(results, *origins)]
            ):
                if type(ids) in (Tensor, RecordedIds) and ids.shape[:-1] == parts[0].shape[:-1]:
                    _carry(ids, parts)
        return result

    def __format__(self, spec: str) -> str:
        return format(self.as_subclass(Tensor), spec)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Other pickles name this module, so the process that opens one is sure to import it."""
        plain, stored = self.as_subclass(Tensor), vars(self)[_ATTRIBUTE]
        if protocol != _TORCH_SAVE_PROTOCOL:
            return carrying, (plain, stored)
        vars(plain)[_ATTRIBUTE] = stored
        return plain.__reduce_ex__(protocol)


# `torch.load` sets the attribute, and so turns the plain tensor into recorded ids again.
setattr(Tensor, _ATTRIBUTE, property(fset=_carry))
