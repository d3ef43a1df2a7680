"""A group whose ranks leave a block's pass, forward or backward, all well or all with an error.

A pass makes one call of the experts, and ends in a barrier. So wherever a rank fails, the others
still have a call ahead of them, which it can refuse.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moekit._core import native
from moekit._core.table import Arguments, Outputs
from moekit._ep.end import End
from moekit._ep.group import ExpertParallel
from moekit._torch import shortcuts


class _Pass:
    """It ends once, by `finish` or `fail`. To drop it before that is to fail."""

    def __init__(self, group: Lockstep) -> None:
        self._lock, self._is_open = threading.Lock(), False
        self._group, self._end = group, group._end
        self._failures_before = self._count_failures()
        self._is_open = True
        group.open_passes.add(self)

    def _count_failures(self) -> int:
        return native.ep_turns(self._end.address)[2]

    def _hear_from_gpu(self) -> None:
        """Mapped GPUs do not tell the host, and a later call that met the error would break the
        group."""
        engine = self._end.engine
        is_mapped = engine.gpu is not None and all(engine.addresses)
        if is_mapped and not torch.cuda.is_current_stream_capturing():
            self._group.check()

    def _finish(self) -> None:
        self._hear_from_gpu()
        self._end.in_turn(self._end.on_stream, "ep_barrier")
        self._hear_from_gpu()

    def _fail(self) -> None:
        with suppress(Exception):  # a group that this breaks says so next time
            self._hear_from_gpu()
            if self._count_failures() == self._failures_before:  # else all ranks know
                self._group.refuse()

    def _close(self, how: Callable[[_Pass], None]) -> None:
        with self._lock:
            was_open, self._is_open = self._is_open, False
            if was_open:
                try:
                    how(self)
                finally:
                    self._group.open_passes.discard(self)

    def finish(self) -> None:
        self._close(_Pass._finish)

    def fail(self) -> None:
        self._close(_Pass._fail)

    __del__ = fail


class _Backward:
    """The hooks around one forward pass's part of a backward pass."""

    def __init__(self, group: Lockstep) -> None:
        self._group = group
        self._pass: Callable[[], _Pass | None] = lambda: None

    def begin(self, grad_y: Tensor) -> None:
        """Autograd has no hook for failures, but it drops its callbacks after one."""
        begun = _Pass(self._group)
        self._pass = weakref.ref(begun)
        shortcuts.AFTER_BACKWARD_PASS(begun.finish)

    def finish(self, grad_x: Tensor) -> None:
        if begun := self._pass():
            begun.finish()


class Lockstep(ExpertParallel):
    def _adopt(self, end: End, group: Any, may_move: bool) -> None:
        super()._adopt(end, group, may_move)
        self.open_passes: weakref.WeakSet[_Pass] = weakref.WeakSet()

    def _together(self, body: Callable[[], Any]) -> Any:
        if shortcuts.RUNNING_BACKWARD_PASS() < 0:
            for failed in list(self.open_passes):  # a GPU's autograd thread may be slow to drop it
                failed.fail()
        begun = _Pass(self)
        try:
            result = body()
        except BaseException as error:
            begun.finish() if shortcuts.ends_recomputation(error) else begun.fail()
            raise
        begun.finish()
        return result

    def run_pass(self, body: Callable[[Tensor], tuple[Any, ...]], x: Tensor) -> Any:
        """Of what `body` returns, y comes first."""
        if torch.compiler.is_compiling():
            return body(x)
        return self._together(partial(self._with_hooks, body, x))

    def _with_hooks(self, body: Callable[[Tensor], tuple[Any, ...]], x: Tensor) -> Any:
        backward = _Backward(self)
        if isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled():
            x = x.view_as(x)
            x.register_hook(backward.finish)
        results = body(x)
        if results[0].requires_grad:
            results[0].register_hook(backward.begin)
        return results

    def _run_compiled(self, first: Tensor, name: str, arguments: Arguments) -> Outputs:
        """In a graph the call is the whole pass, so ranks keep step whichever are compiled."""
        call = partial(super()._run_compiled, first, name, arguments)
        return call() if self.open_passes else self._together(call)  # type: ignore[no-any-return]
