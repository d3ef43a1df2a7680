"""The gradient rules under PyTorch's autograd."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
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


def _asks(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _takes_gradient(operation: Operation, name: str, tensor: Tensor) -> bool:
    return name in operation.differentiable and tensor.element_size() > 1  # not FP8 codes


def prepare(operation: Operation, arguments: Arguments) -> tuple[Arguments, Arguments]:
    """The arguments for a call in grad mode, and those of them that will get a gradient."""
    asking = {n: a for n, a in arguments.items() if _asks(a)}
    inputs = {n: a for n, a in asking.items() if _takes_gradient(operation, n, a)}
    arguments = arguments | {n: a.detach() for n, a in asking.items() if n not in inputs}
    return for_backward(operation, arguments) if inputs else arguments, inputs


def setup_context(operation: Operation, ctx: Any, arguments: Arguments, output: Outputs) -> None:
    ctx.set_materialize_grads(False)
    ctx.operation, ctx.shapes = operation, {}
    if not operation.differentiable:
        ctx.mark_non_differentiable(*output)
        return
    if constants := count_constant_outputs(operation, arguments):
        ctx.mark_non_differentiable(*output[-constants:])
    rule = RULES.get(operation.name)
    kept = rule.keep(arguments, output) if rule else {}
    for name, array in kept.items():
        if array is not None and not isinstance(array, Tensor):
            raise TypeError(
                f"{operation.labels[name]}: expected a tensor, as another argument needs a "
                f"gradient, got {type(array).__name__}"
            )
    ctx.save_for_backward(*kept.values())
    ctx.kept_names, ctx.options = tuple(kept), {}
    for name, value in arguments.items():
        if name not in operation.labels:
            ctx.options[name] = value
        elif _asks(value) and _takes_gradient(operation, name, value):
            ctx.shapes[name] = value.shape


def backward(run: Callable[[str, Arguments], Outputs], ctx: Any, grads: Grads) -> Arguments:
    """The gradients by name, in the order of `prepare`'s inputs. `run` runs an operation as the
    caller's would be, so that transforms see it too."""
    results = dict.fromkeys(ctx.shapes)
    if not results or all(grad is None for grad in grads):
        return results
    if ctx.operation.name not in RULES:
        raise missing_derivative(ctx.operation.name)
    saved = ctx.options | dict(zip(ctx.kept_names, ctx.saved_tensors, strict=True))
    found = RULES[ctx.operation.name].backward(Backward(run, saved, ctx.shapes), grads)
    for name, shape in ctx.shapes.items():
        if (grad := found.get(name)) is not None:
            # An argument may have had other leading dimensions than the plan's.
            is_alike = type(grad) is Tensor and grad.shape == shape
            results[name] = grad if is_alike else grad.reshape(shape)
    return results


def register(
    path: str, operation: Operation, run: Callable[[str, Arguments], Outputs], library: Any
) -> None:
    """Gives an operator its gradients."""

    def setup(ctx: Any, inputs: Outputs, output: Outputs) -> None:
        setup_context(operation, ctx, operation.by_name(inputs), output)

    def differentiate(ctx: Any, grads: Grads) -> Outputs:
        found = backward(run, ctx, grads)
        return tuple(map(found.get, operation.parameters))[: len(ctx.needs_input_grad)]

    torch.library.register_autograd(path, differentiate, setup_context=setup, lib=library)
