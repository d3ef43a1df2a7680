"""The gradient rules under PyTorch's autograd."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from moekit._core.gradients import (
    RULES,
    Backward,
    Grads,
    count_constant_outputs,
    for_backward,
    missing_derivative,
)
from moekit._core.table import Arguments, Operation, Outputs


def _takes_gradient(operation: Operation, place: int, tensor: Tensor) -> bool:
    return place in operation.differentiable and tensor.element_size() > 1  # not FP8 codes


def prepare(operation: Operation, arguments: Arguments) -> tuple[Arguments, bool]:
    """The arguments for a call in grad mode, and whether any of them will get a gradient."""
    values, is_needed = list(arguments), False
    for place in operation.tensors:
        tensor = values[place]
        if isinstance(tensor, Tensor) and tensor.requires_grad:
            if _takes_gradient(operation, place, tensor):
                is_needed = True
            else:
                values[place] = tensor.detach()
    return for_backward(operation, tuple(values)) if is_needed else tuple(values), is_needed


def setup_context(operation: Operation, ctx: Any, inputs: Arguments, output: Outputs) -> None:
    ctx.set_materialize_grads(False)
    if not operation.differentiable:
        ctx.mark_non_differentiable(*output)
        return
    arguments = dict(zip(operation.names, inputs, strict=True))
    if constants := count_constant_outputs(arguments):
        ctx.mark_non_differentiable(*output[-constants:])
    rule = RULES.get(operation.name)
    kept = rule.keep(arguments, output) if rule else {}
    ctx.save_for_backward(*kept.values())
    ctx.kept_names, ctx.shapes = tuple(kept), {}
    for place in operation.tensors:
        name, tensor = operation.names[place], inputs[place]
        if tensor is not None:
            del arguments[name]
            if getattr(tensor, "requires_grad", False) and _takes_gradient(
                operation, place, tensor
            ):
                ctx.shapes[name] = tensor.shape
    ctx.options = arguments


def backward(
    run: Callable[[str, Arguments], Outputs], operation: Operation, ctx: Any, grads: Grads
) -> list[Tensor | None]:
    """`run` runs an operation as the caller's would be, so that transforms see it too."""
    results: list[Tensor | None] = [None] * len(operation.names)
    if not operation.differentiable or not ctx.shapes or all(grad is None for grad in grads):
        return results
    if operation.name not in RULES:
        raise missing_derivative(operation.name)
    saved = ctx.options | dict(zip(ctx.kept_names, ctx.saved_tensors, strict=True))
    found = RULES[operation.name].backward(Backward(run, saved, ctx.shapes), grads)
    for name, shape in ctx.shapes.items():
        if (grad := found.get(name)) is not None:
            # An argument may have had other leading dimensions than the plan's.
            is_alike = type(grad) is Tensor and grad.shape == shape
            results[operation.names.index(name)] = grad if is_alike else grad.reshape(shape)
    return results
