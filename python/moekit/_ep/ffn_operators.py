"""`ExpertParallel.expert_ffn` in a compiled graph. C checks its arguments only when the graph runs,
so that one rank's mistake still reaches the others."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from moekit._core.table import OPERATIONS, Arguments, Operation, Outputs
from moekit._ep.ffn import BACKWARD, FORWARD, GROUPS
from moekit._torch import autocast, autograd, gate, operators, shortcuts

_LIBRARY = torch.library.Library("moekit_groups", "DEF")


def _kernel(operation: Operation, *values: Any) -> list[Tensor]:
    arguments = operation.by_name(values)
    group = GROUPS.get(arguments["group"])
    if group is None:
        raise ValueError("the group that this graph was compiled for no longer exists")
    return list(group._run_compiled(values[0], operation.name, arguments))


def _call(name: str, arguments: Arguments) -> Outputs:
    return tuple(getattr(torch.ops.moekit_groups, name)(*OPERATIONS[name].in_order(arguments)))


for _operation in FORWARD, BACKWARD:
    _path = f"moekit_groups::{_operation.name}"
    _LIBRARY.define(operators.schema(_operation))
    _LIBRARY.impl(_operation.name, partial(_kernel, _operation), "CompositeExplicitAutograd")
    torch.library.register_fake(_path, partial(operators.fake, _operation), lib=_LIBRARY)
    shortcuts.keep_in_order(_path, _LIBRARY)
autograd.register(f"moekit_groups::{FORWARD.name}", FORWARD, _call, _LIBRARY)


def trace_forward(arguments: Arguments, out: Tensor | None) -> Any:
    arguments = gate.admit_all(FORWARD, arguments)
    if out is None:
        arguments = autocast.for_group(FORWARD, arguments)
    if torch.is_grad_enabled():
        arguments = autograd.prepare(FORWARD, arguments)[0]
    y = _call(FORWARD.name, arguments)[0]
    return y if out is None else out.copy_(y)
