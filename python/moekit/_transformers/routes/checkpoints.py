"""Activation checkpoints around a whole pass, which will repeat it during the backward pass."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from inspect import currentframe
from traceback import walk_stack
from typing import Any

from torch.autograd.function import BackwardCFunction
from torch.utils import checkpoint

from moekit._torch import shortcuts


def checkpoints_around() -> tuple[list[Any], bool]:
    """The nodes of reentrant ones, and whether there is any other. Only the stack tells."""
    nodes, has_others = [], False
    for frame, _ in walk_stack(currentframe()):
        code = frame.f_code
        has_others |= frame.f_globals is vars(checkpoint)
        if code.co_name == "forward" and code.co_argcount:
            first = frame.f_locals.get(code.co_varnames[0])
            if isinstance(first, BackwardCFunction) and any(first.needs_input_grad):  # type: ignore[attr-defined]
                nodes.append(first)
    return nodes, has_others


def while_pending(node: Any, undo: Callable[[], None]) -> None:
    """Calls `undo` once no backward pass can reach `node` any more."""

    def reached(gradients: Any) -> None:
        if not shortcuts.KEEPS_GRAPH():
            shortcuts.AFTER_BACKWARD_PASS(undo)

    node.register_prehook(reached)
    weakref.finalize(reached, undo)
