"""What kind of pass a module is in. Each of these is computed whenever it is read:

IS_RECOMPUTING   the pass runs within a backward pass, and so repeats an earlier one
IS_IN_FUNCTION   an autograd function hides it from autograd, as a reentrant checkpoint does
THREAD           the thread's number

A compiled graph is guarded by the module attributes that it has read, so it follows them too.
"""

from __future__ import annotations

import threading
import weakref
from functools import partial
from typing import Any

from moekit._torch import shortcuts

HOLDERS: weakref.WeakSet[Any] = weakref.WeakSet()
"""Each has `recomputed`: None, or a THREAD and what its recomputed pass has left. That holds the
pass's activations, so it is dropped once autograd has moved on."""

_latest = threading.local()


def _drop_recomputed(thread: int) -> None:
    for holder in list(HOLDERS):
        if (holder.recomputed or (None,))[0] == thread:
            holder.recomputed = None


def _is_recomputing() -> bool:
    if shortcuts.RUNNING_BACKWARD_PASS() < 0:
        return False
    place = shortcuts.RUNNING_BACKWARD_PASS(), shortcuts.running_node_number()
    if place != getattr(_latest, "place", None):
        _latest.place, drop = place, partial(_drop_recomputed, threading.get_ident())
        drop()
        shortcuts.AFTER_BACKWARD_PASS(drop)
    return True


_FACTS = {
    "IS_RECOMPUTING": _is_recomputing,
    "IS_IN_FUNCTION": shortcuts.is_in_function,
    "THREAD": threading.get_ident,
}


def __getattr__(name: str) -> int:
    if name not in _FACTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _FACTS[name]()
