"""`ExpertParallel.expert_ffn` on tensors, with `moekit.expert_ffn`'s autocast and gradient rule."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from moekit._core.execute import execute
from moekit._core.table import OPERATIONS, Arguments, Operation, Outputs
from moekit._ep.end import End
from moekit._ep.ffn import FORWARD, run_plain
from moekit._ep.gradients import first_order
from moekit._ops.dispatch import materialize
from moekit._torch import autograd, gate
from moekit._torch.hosts import ADMITTED, EAGER, KIND


def admit_all(operation: Operation, arguments: Arguments) -> list[Any]:
    values = list(arguments)
    for place in operation.tensors:
        if values[place] is not None or not operation.parameters[place].optional:
            values[place] = gate.admit_array(operation.labels[place], values[place])
    return values


def _run(end: End, name: str, arguments: Arguments) -> Outputs:
    return run_plain(end, name, tuple(materialize(OPERATIONS[name].labels, *arguments)))


class _ExpertFfn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, end: End, *arguments: Any) -> Outputs:
        outputs = run_plain(end, FORWARD.name, arguments)
        ctx.end = end
        autograd.setup_context(FORWARD, ctx, arguments, outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        def run(name: str, arguments: Arguments) -> Outputs:
            sources = [value for value in arguments if isinstance(value, Tensor)]
            found = ctx.end.in_turn(_run, ctx.end, name, arguments)
            return tuple(first_order(gradient, *sources) for gradient in found)

        return None, *autograd.backward(run, FORWARD, ctx, grads)


def run_forward(end: End, arguments: Arguments, out: Tensor | None) -> Any:
    plain = (*arguments[:-1], end.address)
    result = execute(EAGER, FORWARD.name, plain, None if out is None else (out,))
    if type(result) is tuple:
        end.follow_stream(KIND, ADMITTED, arguments[0])
        return result[0]
    if out is not None:
        raise TypeError("out: expected a call on plain tensors, outside any mode or transform")
    arguments = gate.autocast(FORWARD, tuple(admit_all(FORWARD, arguments)))
    arguments, is_needed = tuple(materialize(FORWARD.labels, *arguments)), False
    if torch.is_grad_enabled():
        arguments, is_needed = autograd.prepare(FORWARD, arguments)
    if is_needed:
        return _ExpertFfn.apply(end, *arguments)[0]
    return run_plain(end, FORWARD.name, arguments)[0]
