"""`ExpertParallel.expert_ffn` on arrays with data.

Its arguments are `moekit.expert_ffn`'s and the group's, whose number becomes the end's address.
"""

from __future__ import annotations

import weakref
from typing import Any

from moekit._core.execute import execute
from moekit._core.kinds import is_torch
from moekit._core.table import OPERATIONS, Arguments, Outputs
from moekit._core.types import Array
from moekit._ep.end import End
from moekit._ops.dispatch import kind_and_host, without_gradients

FORWARD, BACKWARD = OPERATIONS["ep_expert_ffn"], OPERATIONS["ep_expert_ffn_backward"]

GROUPS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""Each `ExpertParallel` by its number, which is what a compiled graph holds of it."""


def run_plain(end: End, name: str, arguments: Arguments, out: Outputs | None = None) -> Outputs:
    """Any tensors must have been materialised."""
    kind, host = kind_and_host("x", arguments["x"])
    outputs: Outputs = execute(host, name, arguments | {"group": end.address}, out)
    end.follow_stream(kind, host, arguments["x"])
    return outputs


def run_without_torch(end: End, arguments: Arguments, out: Array | None) -> Array:
    if is_torch(out):
        raise TypeError("out: expected an array of the same kind as x, got a tensor")
    arguments = without_gradients(FORWARD, arguments)
    return run_plain(end, FORWARD.name, arguments, None if out is None else (out,))[0]
