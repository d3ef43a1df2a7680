"""The experts under autocast. Casting every matrix for a few rows would cost many times their
products, so those read the matrices as they are, in float32."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moekit._core.table import Arguments, Operation, Outputs
from moekit._core.types import count_rows, dtype_name
from moekit._torch import gate

# On an H100 a cast takes about as long as 40 rows of float32 arithmetic, going by its peak rates.
_FEW_ROWS = 16
_MANY_WEIGHTS = 1 << 20  # fewer are cast in no time


def _holds(condition: Any) -> bool:
    if type(condition) is bool and not torch.compiler.is_dynamo_compiling():
        return condition
    from moekit._torch import traced_sizes

    return traced_sizes.holds(condition)


def is_few(rows: int, matrices: Tensor) -> bool:
    """Whether this many rows, of all experts together, are not worth a cast of `matrices`."""
    experts = matrices.shape[0]
    if _holds(matrices.numel() >= _MANY_WEIGHTS):
        return _holds(rows <= _FEW_ROWS * experts)
    return _holds(rows < experts)


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in gate.AUTOCAST_TYPES


def _to_cast(operation: Operation, arguments: Arguments, dtype: torch.dtype) -> Tensor | None:
    """One of the stacks that autocast would cast."""
    for name in operation.autocast:
        stack: Any = arguments.get(name) if operation.parameters[name].stack else None
        if _is_float(stack) and stack.dtype != dtype and stack.ndim == 3:
            return stack  # type: ignore[no-any-return]
    return None


def _cast_tokens(operation: Operation, arguments: Arguments, dtype: torch.dtype) -> Arguments:
    names = [name for name in (operation.first, "shared") if _is_float(arguments.get(name))]
    cast = {name: arguments[name].to(dtype) for name in names}
    gates, ups = arguments.get("gate_up"), arguments.get("up")
    if _is_float(gates) and _is_float(ups):  # C takes them in one type
        cast["up"] = ups.to(gates.dtype)  # type: ignore[union-attr]
    return arguments | cast


def _in_float32(operation: Operation, arguments: Arguments) -> Arguments:
    return _cast_tokens(operation, arguments, torch.float32) | operation.pick({"dtype": "float32"})


def for_group(operation: Operation, arguments: Arguments) -> Arguments:
    """Ranks cannot agree on wider tokens, so on a CPU one with a small batch widens the rows that
    it gets. Gradients cost as much as a cast in any case."""
    x, ids = arguments["x"], arguments["ids"]
    dtype = gate.autocast_dtype(x)
    if dtype and x.is_cpu and not (arguments["batch_invariant"] or arguments["scale_format"]):
        arrays = operation.arrays(arguments).values()
        learns = torch.is_grad_enabled() and any(getattr(a, "requires_grad", 0) for a in arrays)
        stack = None if learns else _to_cast(operation, arguments, dtype)
        if stack is not None and is_few(count_rows((*ids.shape, 1)), stack):
            return _cast_tokens(operation, arguments, dtype)
    return gate.autocast(operation, arguments)


def _select(stack: Tensor, chosen: Tensor) -> Tensor:
    """It keeps the layout, on which the order of the sums may depend."""
    if stack.ndim == 3 and stack.stride(1) == 1 and stack.stride(2) != 1:
        return stack.mT.index_select(0, chosen).mT
    return stack.index_select(0, chosen)


def _with_fewer_experts(
    operation: Operation, arguments: Arguments, experts: int, count: int
) -> Arguments:
    """The same call with only `count` of the experts, among which are all that have rows. One that
    C would refuse, or that has quantised matrices too, stays as it is."""
    ids, offsets, expert_map = (arguments.get(name) for name in ("ids", "offsets", "expert_map"))
    arrays = operation.arrays(arguments)
    stacked = {
        n: a for n, a in arrays.items() if n in operation.autocast or operation.parameters[n].stack
    }
    first, _ = stacked.pop(operation.first), stacked.pop("shared", None)
    if not (
        all(isinstance(a, Tensor) and a.device == first.device for a in arrays.values())
        and all(_is_float(a) and a.shape[:1] == (experts,) for a in stacked.values())
        and (ids is not None or (offsets is not None and offsets.shape == (experts + 1,)))
        and (expert_map is None or (expert_map.ndim == 1 and len(expert_map)))
    ):
        return arguments
    numbers = torch.arange(experts, device=first.device)
    if ids is None:
        has_rows = (offsets.diff() != 0).int()  # type: ignore[union-attr]
    else:
        local = numbers if expert_map is None else expert_map.long()
        asked = local[ids.flatten().long().clamp(0, len(local) - 1)].clamp(0, experts - 1)
        has_rows = torch.zeros_like(numbers).index_fill(0, asked, 1)
    chosen = has_rows.argsort(descending=True, stable=True)[:count].sort().values
    arguments = arguments | {name: _select(stack, chosen) for name, stack in stacked.items()}
    if ids is None:
        return arguments | {"offsets": offsets[torch.cat([chosen, chosen[-1:] + 1])]}  # type: ignore[index]
    places = numbers.new_full((experts + 1,), -1).scatter(0, chosen, numbers[:count])
    within = local.clamp(0, experts)
    return arguments | {"expert_map": places[within].where(local == within, local)}


def apply(
    run: Callable[[Operation, Arguments], Outputs], operation: Operation, arguments: Arguments
) -> Outputs:
    """Does what autocast asks for, if it is on, around `run`."""
    first = arguments[operation.first]
    dtype = gate.autocast_dtype(first) if operation.autocast else None
    if dtype is None:
        return run(operation, arguments)
    stack, ids = _to_cast(operation, arguments, dtype), arguments.get("ids")
    rows = count_rows((*ids.shape, 1) if isinstance(ids, Tensor) else first.shape)
    asked = arguments.get("dtype") or dtype_name(dtype)
    may_widen = asked == dtype_name(dtype) and not arguments.get("batch_invariant")
    is_cached = arguments.get("cache") is not None  # whose matrices cannot be cast
    if stack is not None and (is_cached or (may_widen and is_few(rows, stack))):
        with torch.autocast(first.device.type, enabled=False):
            y, *rest = run(operation, _in_float32(operation, arguments))
        return y.to(dtype), *rest
    # Invariant bits must be those of a large batch. Selecting doubles the cost of a cast.
    if stack is not None and _holds(rows > 0) and _holds(2 * rows <= len(stack)):
        arguments = _with_fewer_experts(operation, arguments, len(stack), rows)
    return run(operation, gate.autocast(operation, arguments))
