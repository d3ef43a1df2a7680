"""`ExpertParallel.expert_ffn` on tensors, with `moekit.expert_ffn`'s autocast and gradient rule."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from moekit._core.execute import execute
from moekit._core.table import OPERATIONS, Arguments, Outputs
from moekit._ep.end import End
from moekit._ep.ffn import FORWARD, run_plain
from moekit._ep.gradients import first_order
from moekit._ops.dispatch import materialize_all
from moekit._torch import autocast, autograd, gate
from moekit._torch.hosts import ADMITTED, EAGER, KIND


def _run(end: End, name: str, arguments: Arguments) -> Outputs:
    return run_plain(end, name, materialize_all(OPERATIONS[name], arguments))


class _ExpertFfn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, end: End, arguments: Arguments, *inputs: Tensor) -> Outputs:
        outputs = run_plain(end, FORWARD.name, arguments)
        ctx.end = end
        autograd.setup_context(FORWARD, ctx, arguments, outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        def run(name: str, arguments: Arguments) -> Outputs:
            sources = [value for value in arguments.values() if isinstance(value, Tensor)]
            found = ctx.end.in_turn(_run, ctx.end, name, arguments)
            return tuple(first_order(gradient, *sources) for gradient in found)

        return None, None, *autograd.backward(run, ctx, grads).values()


def run_forward(end: End, arguments: Arguments, out: Tensor | None) -> Any:
    plain = arguments | {"group": end.address}
    result = execute(EAGER, FORWARD.name, plain, None if out is None else (out,))
    if type(result) is tuple:
        end.follow_stream(KIND, ADMITTED, arguments["x"])
        return result[0]
    if out is not None:
        raise TypeError("out: expected a call on plain tensors, outside any mode or transform")
    arguments = autocast.for_group(FORWARD, gate.admit_all(FORWARD, arguments))
    arguments = materialize_all(FORWARD, arguments)
    if torch.is_grad_enabled():
        arguments, inputs = autograd.prepare(FORWARD, arguments)
        if inputs:
            return _ExpertFfn.apply(end, arguments, *inputs.values())[0]
    return run_plain(end, FORWARD.name, arguments)[0]
