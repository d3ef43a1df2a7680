"""Running an operation on tensors: directly if they are plain, and else as `torch.ops.moekit`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from moekit._core import native
from moekit._core.execute import execute, execute_on_copies
from moekit._core.host import NEEDS_AUTOCAST, NEEDS_GRADIENT
from moekit._core.table import OPERATIONS, Arguments, Operation, Outputs
from moekit._torch import autocast, autograd, gate, shortcuts
from moekit._torch.hosts import ADMITTED, AUTOCAST_DONE, EAGER


def run(name: str, arguments: Arguments, out: Outputs | None = None) -> Outputs:
    if is_dynamo_compiling():
        return _run_unusual(OPERATIONS[name], arguments, out)
    try:  # `execute`, without its frame
        result = native.run(EAGER, name, arguments, out)
    except native.LayoutError as error:
        result = str(error)
    if type(result) is tuple:
        return result
    if type(result) is str:
        return execute_on_copies(EAGER, name, arguments, out, result)  # type: ignore[no-any-return]
    return _take_detour(OPERATIONS[name], arguments, out, result)


def try_directly(name: str, arguments: Arguments) -> Outputs | None:
    """None unless the tensors are plain, lie as C takes them, and need no gradient or cast."""
    try:
        result = native.run(EAGER, name, arguments, None)
    except native.LayoutError:
        return None
    return result if type(result) is tuple else None


def _run_after_autocast(operation: Operation, arguments: Arguments) -> Outputs:
    result = execute(AUTOCAST_DONE, operation.name, arguments)
    return _take_detour(operation, arguments, None, result)


def _take_detour(
    operation: Operation, arguments: Arguments, out: Outputs | None, result: Any
) -> Outputs:
    if result == NEEDS_AUTOCAST:
        return autocast.apply(_run_after_autocast, operation, arguments)
    if type(result) is tuple:
        return result
    if result == NEEDS_GRADIENT:
        arguments, inputs = autograd.prepare(operation, arguments)
        if inputs:
            return _Direct.apply(operation, arguments, *inputs.values())  # type: ignore[no-any-return]
        return execute(ADMITTED, operation.name, arguments)  # type: ignore[no-any-return]
    if shortcuts.may_skip_function_modes() and gate.are_plain(*arguments.values(), *out or ()):
        with shortcuts.WITHOUT_FUNCTION_MODES():
            return run(operation.name, arguments, out)
    return _run_unusual(operation, arguments, out)


class _Direct(torch.autograd.Function):
    """The registered gradients without the dispatcher, which costs more than a small kernel."""

    @staticmethod
    def forward(ctx: Any, operation: Operation, arguments: Arguments, *inputs: Tensor) -> Outputs:
        outputs: Outputs = execute(ADMITTED, operation.name, arguments)
        autograd.setup_context(operation, ctx, arguments, outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *autograd.backward(run, ctx, grads).values()


class Transformable(torch.autograd.Function):
    """The same for torch.func, which takes only this slower form."""

    @staticmethod
    def forward(operation: Operation, *values: Any) -> Outputs:
        return dispatch(operation, values)

    @staticmethod
    def setup_context(ctx: Any, inputs: Outputs, output: Outputs) -> None:
        autograd.setup_context(inputs[0], ctx, inputs[0].by_name(inputs[1:]), output)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *map(autograd.backward(run, ctx, grads).get, ctx.operation.parameters)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        raise NotImplementedError(f"{ctx.operation.name}: moekit has no forward mode")

    @staticmethod
    def vmap(info: Any, dims: tuple[int | None, ...], operation: Operation, *values: Any) -> Any:
        """One call for each member of the batch."""
        if not info.batch_size:
            raise ValueError(f"{operation.name}: expected a batch of at least one under vmap")
        pairs = list(zip(values, dims[1:], strict=True))
        members = (
            [a if dim is None else a.select(dim, i) for a, dim in pairs]
            for i in range(info.batch_size)
        )
        results = [run(operation.name, operation.by_name(member)) for member in members]
        outputs = tuple(torch.stack(parts) for parts in zip(*results, strict=True))
        return outputs, (0,) * len(outputs)


def dispatch(operation: Operation, values: Sequence[Any]) -> Outputs:
    return tuple(getattr(torch.ops.moekit, operation.name)(*values))


def _run_unusual(operation: Operation, arguments: Arguments, out: Outputs | None) -> Outputs:
    arguments = gate.admit_all(operation, arguments)
    if out is not None:
        return _copy_out(operation, arguments, out)
    return autocast.apply(_run_admitted, operation, arguments)


def _run_admitted(operation: Operation, arguments: Arguments) -> Outputs:
    if torch.is_grad_enabled():
        arguments = autograd.prepare(operation, arguments)[0]
    values = operation.in_order(arguments)
    if not is_dynamo_compiling() and any(map(gate.is_transformed, values)):
        return Transformable.apply(operation, *values)  # type: ignore[no-any-return]
    return dispatch(operation, values)


def _copy_out(operation: Operation, arguments: Arguments, out: Outputs) -> Outputs:
    targets = []
    for target in out:
        if not isinstance(target, Tensor):
            raise TypeError(f"out: expected a tensor, got {type(target).__name__}")
        targets.append(gate.admit("out", target))
    if not is_dynamo_compiling() and torch.is_grad_enabled():  # noqa: SIM102
        if any(isinstance(t, Tensor) and t.requires_grad for t in (*arguments.values(), *out)):
            raise ValueError(
                "out: cannot be used with tensors that need gradients; try torch.no_grad()"
            )
    with torch.autocast("cuda" if arguments[operation.first].is_cuda else "cpu", enabled=False):
        results = _run_admitted(operation, arguments)[: len(targets)]
    for target, result in zip(targets, results, strict=True):
        if target.dtype != result.dtype:
            raise TypeError(f"out: expected {result.dtype}, got {target.dtype}")
        if target.device != result.device:
            raise ValueError(f"out: expected a tensor on {result.device}, got {target.device}")
        if target.numel() != result.numel():
            raise ValueError(f"out: expected shape {list(result.shape)}, got {list(target.shape)}")
    for target, result in zip(targets, results, strict=True):
        target.copy_(result.view(target.shape))
    return out
