"""Experts spread over ranks."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, wraps
from typing import Any, Generic, TypeVar, cast

from moekit._core import native
from moekit._core.kinds import is_torch
from moekit._core.table import Arguments, Outputs
from moekit._core.types import Array, Rows, ScaleFormat, split_rows
from moekit._ep.creation import create_end, end_for, gpu_of
from moekit._ep.end import End, Handle, shape_of, with_shape
from moekit._ep.engine import LocalEngine
from moekit._ep.ffn import GROUPS, run_plain, run_without_torch
from moekit._ep.moving import fetch_experts
from moekit._ep.options import Options
from moekit._ops import lazy
from moekit._ops.dispatch import is_traced, materialize, needs_gradient, with_defaults
from moekit._ops.ffn import FFN_DEFAULTS
from moekit._ops.rows import split_source
from moekit._ops.weights import spell_out

Result = TypeVar("Result")
Method = TypeVar("Method", bound=Callable[..., Any])


_NUMBERS = itertools.count()


class Pending(Generic[Result]):
    """A dispatch or combine that has started. Leave its arguments as they are until `wait`."""

    def __init__(self, end: End, finish: Callable[[], Result]) -> None:
        self._end: End | None = end
        self._finish = finish

    def wait(self) -> Result:
        if self._end is not None:
            self._end.alone(self._end.on_stream, "ep_wait")
            self._end.in_flight, self._end = (), None
            self._result = self._finish()
        return self._result


def _collective(method: Method) -> Method:
    """Whatever goes wrong in the method, even in binding its arguments, reaches all ranks."""

    may_be_traced = method.__name__ == "expert_ffn"

    @wraps(method)
    def call(self: ExpertParallel, /, *arguments: Any, **keywords: Any) -> Any:
        first = arguments[0] if arguments else keywords.get("x", keywords.get("ids"))
        if may_be_traced and is_traced(first):
            return method(self, *arguments, **keywords)
        if self._may_move:
            self._settle_on(first)
        return self._end.in_turn(method, self, *arguments, **keywords)

    return cast(Method, call)


def _check_handle(handle: Handle) -> None:
    if not isinstance(handle, Handle):
        raise TypeError(f"handle: expected what dispatch returned, got {type(handle).__name__}")


class ExpertParallel:
    """One rank's end of a group of ranks that share a layer's experts.

    `group` is a torch.distributed process group, an mpi4py communicator, or None for a single rank.
    Creating it and its calls are collective: all ranks make the same ones, in the same order.

    `max_tokens` bounds a rank's tokens, and `max_rows` (default: the worst case) the rows that it
    receives. Each local expert starts at a multiple of `align`. `placement` lists each rank's
    experts, and may repeat one. `max_sms` caps the multiprocessors that move rows. Only runs of
    `window_ranks` ranks share memory. Without a `device`, the first dispatch's tokens decide it.

    A wait of more than `timeout` seconds raises TimeoutError; the group can then only be closed.
    """

    def __init__(
        self,
        group: Any,
        num_experts: int,
        top_k: int,
        hidden: int,
        max_tokens: int,
        dtype: Any,
        timeout: float = 300.0,
        *,
        device: Any = None,
        align: int = 1,
        max_rows: int | None = None,
        placement: Sequence[Sequence[int]] | None = None,
        max_sms: int | None = None,
        window_ranks: int | None = None,
    ) -> None:
        options = Options(
            num_experts=num_experts,
            top_k=top_k,
            hidden=hidden,
            max_tokens=max_tokens,
            dtype=dtype,
            timeout=timeout,
            align=align,
            max_rows=max_rows,
            placement=placement,
            max_sms=max_sms,
            window_ranks=window_ranks,
        )
        may_move = device is None and not hasattr(group, "Dup")
        self._adopt(create_end(group, device, options), group, may_move)

    def _adopt(self, end: End, group: Any, may_move: bool) -> None:
        self._end, self._group, self._may_move = end, group, may_move
        self._number = next(_NUMBERS)
        self._for_experts = {
            "max_tokens": end.options.count("max_tokens"),
            "max_rows": end.rows,
            "group": self._number,
        }
        GROUPS[self._number] = self

    @classmethod
    def local(cls, ranks: int, *, device: Any = "cpu", **options: Any) -> list[ExpertParallel]:
        """All the ends of a group in this process. `device` may be a list, with one for each rank.

        CPU ranks need a thread each, and GPU ranks a stream each.
        """
        cls.window_bytes(ranks, **options)
        gpus = [
            gpu_of(each)
            for each in (device if isinstance(device, (list, tuple)) else [device] * ranks)
        ]
        if len(gpus) != ranks or len({gpu is None for gpu in gpus}) != 1:
            raise ValueError(f"device: expected one device, or {ranks} of one kind, got {device!r}")
        if options.get("window_ranks") is not None:
            raise ValueError("window_ranks: ranks in one process always share memory")
        windows: list[Any] = []
        ends = [cls.__new__(cls) for _ in gpus]
        for rank, ep in enumerate(ends):
            ep._adopt(End(LocalEngine(rank, gpus, windows), Options(**options)), None, False)
        return ends

    @staticmethod
    def window_bytes(ranks: int, **options: Any) -> int:
        """The memory that each rank of such a group would allocate."""
        options.pop("device", None)
        return native.ep_measure(Options(**options).for_c(ranks), 0, ranks)[0]

    @property
    def rank(self) -> int:
        return self._end.engine.rank

    @property
    def ranks(self) -> int:
        return self._end.engine.ranks

    @property
    def experts(self) -> list[int]:
        """This rank's experts, in the order of their rows."""
        return self._end.options.table(self.ranks)[self.rank]

    @property
    def engine(self) -> str:
        """How rows reach the other ranks: "threads", "shared memory", "gloo", "mpi", "symmetric
        memory" or "nccl"; or two of them, joined by " + "."""
        return self._end.engine.name

    def _settle_on(self, first: Any) -> None:
        before = self._end
        suited = before.alone(lambda: before.address and end_for(first, self._group, before))
        self._end, self._may_move = suited or before, not suited
        if self._end is not before:
            before.close()

    def _for_autocast(self, rows: Array) -> Array:
        """Under autocast a tensor's float type is not the caller's choice, so any will do."""
        return (
            lazy.torch_gate.convert_under_autocast(rows, self._end.dtype)
            if is_torch(rows)
            else rows
        )

    def _dispatch(
        self, x: Rows, ids: Array, scale_format: ScaleFormat | None, borrow: bool, defer: bool
    ) -> tuple[Rows, Handle]:
        x, scales, count = split_source(x, scale_format)
        x, scales, ids = materialize(("x", "x's scales", "ids"), x, scales, ids)
        if count == 1:
            x = self._for_autocast(x)
        if count == 2 or not needs_gradient(x):
            rows, handle = self._end.dispatch(x, scales, ids, scale_format, borrow, defer)
            return rows[0] if count == 1 else tuple(rows), handle
        if borrow:
            raise ValueError("borrow: borrowed rows have no gradients; try torch.no_grad()")
        from moekit._ep.gradients import Dispatch

        handles: list[Handle] = []
        received, handles[0]._link = Dispatch.apply(self._end, x, ids, defer, handles)
        return received, handles[0]

    def _combine(
        self, rows: Rows, handle: Handle, weights: Array | None, sum_per_rank: bool, defer: bool
    ) -> Callable[[], Array]:
        """Starts the call. What it returns gives the result, once the call has finished."""
        rows, scales = split_rows("rows", rows)
        _check_handle(handle)
        labels = "rows", "rows' scales", "weights"
        given, scales, weights = materialize(labels, rows, scales, weights)
        rows = given if scales is not None else self._for_autocast(given)
        y = self._send_home(rows, scales, handle, weights, sum_per_rank, defer)
        shape = (*handle._tokens, self._end.options.hidden)
        if not is_torch(y):  # for some libraries a new shape is a copy
            return lambda: with_shape(y, shape)
        y = with_shape(y, shape)
        return (lambda: y) if rows is given else partial(y.to, given.dtype)

    def _send_home(
        self,
        rows: Array,
        scales: Array | None,
        handle: Handle,
        weights: Array | None,
        sum_per_rank: bool,
        defer: bool,
    ) -> Array:
        if not needs_gradient(rows if scales is None else None, weights, handle._link):
            return self._end.combine(rows, scales, handle, weights, sum_per_rank, defer)
        if handle.output is not None:
            raise ValueError("handle: borrowed rows have no gradients; try torch.no_grad()")
        from moekit._ep.gradients import Combine

        return Combine.apply(
            self._end, rows, scales, weights, handle._link, handle, sum_per_rank, defer
        )

    def _done(self, result: Result) -> Result:
        self._end.in_flight = ()
        return result

    @_collective
    def dispatch(
        self, x: Rows, ids: Array, *, scale_format: ScaleFormat | None = None, borrow: bool = False
    ) -> tuple[Rows, Handle]:
        """Sends each token of `x` [..., H] to its experts. Returns this rank's rows [R, H], of
        which those past `handle.offsets[-1]` are not written.

        With `scale_format`, tokens are quantised before they are sent. With `borrow`, the rows are
        a view of the window until their combine, which must be the group's next call.
        """
        return self._done(self._dispatch(x, ids, scale_format, borrow, False))

    @_collective
    def start_dispatch(
        self, x: Rows, ids: Array, *, scale_format: ScaleFormat | None = None, borrow: bool = False
    ) -> Pending[tuple[Rows, Handle]]:
        """Returns once all ranks have started and this rank's tokens are on their way."""
        started = self._dispatch(x, ids, scale_format, borrow, True)
        return Pending(self._end, lambda: started)

    @_collective
    def combine(
        self,
        rows: Rows,
        handle: Handle,
        weights: Array | None = None,
        *,
        sum_per_rank: bool = False,
    ) -> Array:
        """Brings each row home and sums each token's, with the bits of `moekit.combine`.

        `rows` may stop at `handle.offsets[-1]`. With `sum_per_rank`, each rank returns one sum for
        a token, which sends fewer bytes but rounds twice.
        """
        return self._done(self._combine(rows, handle, weights, sum_per_rank, False)())

    @_collective
    def start_combine(
        self,
        rows: Rows,
        handle: Handle,
        weights: Array | None = None,
        *,
        sum_per_rank: bool = False,
    ) -> Pending[Array]:
        """Returns once this rank's rows are on their way."""
        return Pending(self._end, self._combine(rows, handle, weights, sum_per_rank, True))

    @_collective
    def combine_backward(
        self, grad_y: Array, rows: Array, handle: Handle, weights: Array | None = None
    ) -> tuple[Array, Array | None]:
        """The gradients of `combine`'s rows and, in float32, of its weights if it had any."""
        _check_handle(handle)
        labels = "grad_y", "rows", "weights"
        grad_y, rows, weights = materialize(labels, grad_y, rows, weights)
        return self._done(
            self._end.combine_backward(grad_y, rows, shape_of("rows", rows), handle, weights)
        )

    @_collective
    def expert_ffn(
        self,
        x: Array,
        ids: Array,
        weights: Array | None,
        gate_up: Any,
        down: Any,
        activation: Any = "swiglu",
        *,
        pieces: int | None = None,
        scale_format: ScaleFormat | None = None,
        out: Array | None = None,
        **options: Any,
    ) -> Array:
        """`moekit.expert_ffn`, where the matrices and biases are those of `self.experts`. It takes
        the same `options`, but for `expert_map`, and with `batch_invariant` gives the same bits.

        More than `max_tokens` tokens go in even pieces, or in at least `pieces`. GPUs that map each
        other must all have the same number. With `scale_format`, tokens travel in FP8.
        """
        arguments = {"x": x, "ids": ids, "weights": weights, "gate_up": gate_up, "down": down}
        arguments |= with_defaults(FFN_DEFAULTS, options) | self._for_experts
        arguments = spell_out(
            arguments | {"activation": activation, "pieces": pieces, "scale_format": scale_format}
        )
        if not is_torch(x):
            return run_without_torch(self._end, arguments, out)
        if is_traced(x):
            from moekit._ep.ffn_operators import trace_forward

            return trace_forward(arguments, out)
        from moekit._ep.ffn_gradients import run_forward

        return run_forward(self._end, arguments, out)

    @_collective
    def _run_compiled(self, first: Array, name: str, arguments: Arguments) -> Outputs:
        return run_plain(self._end, name, arguments)

    @_collective
    def restore(self, ids: Array, sources: Array) -> Handle:
        """A handle for `combine`, from the `ids` of an earlier dispatch and the `sources` of its
        rows, in whatever order the rows are now. No row is sent."""
        ids, sources = materialize(("ids", "sources"), ids, sources)
        return self._done(self._end.restore(ids, sources))

    @_collective
    def move_experts(self, array: Array, placement: Sequence[Sequence[int]]) -> Array:
        """From `array` [L, ...], which has an entry for each of `self.experts`, makes this rank's
        for another `placement`, bit for bit. It serves weights, scales and optimiser states of any
        dtype, in NumPy or PyTorch. Then create a group with that placement."""
        (array,) = materialize(["array"], array)
        if shape_of("array", array)[:1] != (len(self.experts),):
            raise ValueError(
                f"array: expected rank {self.rank}'s {len(self.experts)} experts, "
                f"got shape {list(array.shape)}"
            )
        options = replace(self._end.options, placement=placement)
        native.ep_measure(options.for_c(self.ranks), self.rank, self.ranks)  # only to check it
        table = options.table(self.ranks)
        return self._done(
            fetch_experts(self._end, array.detach() if is_torch(array) else array, table)
        )

    @_collective
    def refuse(self) -> None:
        """Stands in for a call that this rank cannot make, as when its own experts have failed.
        Whichever call the other ranks make raises ValueError, and the group stays usable."""
        self._end.on_stream("ep_refuse")

    def check(self) -> None:
        """Waits for the stream, and raises any error that a GPU kernel has met. Not collective."""
        self._end.alone(self._end.on_stream, "ep_check")

    def close(self) -> None:
        """Frees the window. It needs no call from the other ranks, so it works after any error.
        From another thread, it first ends a call that is waiting."""
        self._end.close()

    def __enter__(self) -> ExpertParallel:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
