"""Experts spread over ranks."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

from moekit._core import native
from moekit._core.kinds import is_torch
from moekit._core.types import Array, Rows, ScaleFormat, split_rows
from moekit._ep.end import End, Handle, Options, shape_of, with_shape
from moekit._ep.engine import Engine, LocalEngine, MpiEngine
from moekit._ops import lazy
from moekit._ops.dispatch import materialize, needs_gradient
from moekit._ops.rows import split_source

Result = TypeVar("Result")


class Pending(Generic[Result]):
    """A dispatch or combine that has started. Leave its arguments as they are until `wait`."""

    def __init__(self, end: End, finish: Callable[[], Result]) -> None:
        self._end: End | None = end
        self._finish = finish

    def wait(self) -> Result:
        if self._end is not None:
            self._end.on_stream("ep_wait")
            self._end.in_flight, self._end = (), None
            self._result = self._finish()
        return self._result


def _gpu_of(device: Any) -> int | None:
    kind, _, index = (
        ("cuda", "", str(device)) if isinstance(device, int) else str(device).partition(":")
    )
    if kind not in ("cpu", "cuda"):
        raise ValueError(f"device: expected the CPU or a CUDA device, got {device!r}")
    if kind == "cpu" or index:
        return None if kind == "cpu" else int(index)
    import torch

    return torch.cuda.current_device()


def _engine_for(group: Any, device: Any, window_ranks: int) -> Engine:
    gpu = None if device is None else _gpu_of(device)
    if group is None:
        return LocalEngine(0, [gpu], [])
    if hasattr(group, "Dup"):
        if gpu is not None:
            raise ValueError("group: GPUs need a torch.distributed group, not an MPI communicator")
        return MpiEngine(group, window_ranks)
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not isinstance(group, distributed.ProcessGroup):
        raise TypeError(
            f"group: expected a torch.distributed group, an mpi4py communicator or None, "
            f"got {type(group).__name__}"
        )
    from moekit._ep import torch_engines

    gpu = torch_engines.default_gpu(group) if device is None else gpu
    engine = torch_engines.GlooEngine if gpu is None else torch_engines.CudaEngine
    return engine(group, gpu, window_ranks)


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
        self._group, self._may_move = group, device is None
        self._end = End(_engine_for(group, device, options.count("window_ranks")), options)

    @classmethod
    def local(cls, ranks: int, *, device: Any = "cpu", **options: Any) -> list[ExpertParallel]:
        """All the ends of a group in this process. `device` may be a list, with one for each rank.

        CPU ranks need a thread each, and GPU ranks a stream each.
        """
        cls.window_bytes(ranks, **options)
        gpus = [
            _gpu_of(each)
            for each in (device if isinstance(device, (list, tuple)) else [device] * ranks)
        ]
        if len(gpus) != ranks or len({gpu is None for gpu in gpus}) != 1:
            raise ValueError(f"device: expected one device, or {ranks} of one kind, got {device!r}")
        if options.get("window_ranks") is not None:
            raise ValueError("window_ranks: ranks in one process always share memory")
        windows: list[Any] = []
        ends = [cls.__new__(cls) for _ in gpus]
        for rank, ep in enumerate(ends):
            ep._group, ep._may_move = None, False
            ep._end = End(LocalEngine(rank, gpus, windows), Options(**options))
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

    def _settle_on(self, first: Array) -> None:
        if not self._may_move or not hasattr(first, "__dlpack_device__"):
            return
        kind, index = first.__dlpack_device__()
        gpu, end = int(index) if kind == 2 else None, self._end
        if gpu != end.engine.gpu and end.address:
            device = "cpu" if gpu is None else gpu
            engine = _engine_for(self._group, device, end.options.count("window_ranks"))
            self._end = End(engine, end.options)
            end.close()
        self._may_move = False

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
        self._settle_on(x)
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

    def dispatch(
        self, x: Rows, ids: Array, *, scale_format: ScaleFormat | None = None, borrow: bool = False
    ) -> tuple[Rows, Handle]:
        """Sends each token of `x` [..., H] to its experts. Returns this rank's rows [R, H], of
        which those past `handle.offsets[-1]` are not written.

        With `scale_format`, tokens are quantised before they are sent. With `borrow`, the rows are
        a view of the window until their combine, which must be the group's next call.
        """
        return self._done(self._dispatch(x, ids, scale_format, borrow, False))

    def start_dispatch(
        self, x: Rows, ids: Array, *, scale_format: ScaleFormat | None = None, borrow: bool = False
    ) -> Pending[tuple[Rows, Handle]]:
        """Returns once all ranks have started and this rank's tokens are on their way."""
        started = self._dispatch(x, ids, scale_format, borrow, True)
        return Pending(self._end, lambda: started)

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

    def restore(self, ids: Array, sources: Array) -> Handle:
        """A handle for `combine`, from the `ids` of an earlier dispatch and the `sources` of its
        rows, in whatever order the rows are now. No row is sent."""
        ids, sources = materialize(("ids", "sources"), ids, sources)
        self._settle_on(ids)
        return self._done(self._end.restore(ids, sources))

    def check(self) -> None:
        """Waits for the stream, and raises any error that a GPU kernel has met. Not collective."""
        self._end.on_stream("ep_check")

    def close(self) -> None:
        """Frees the window. It needs no call from the other ranks, so it works after any error."""
        self._end.close()

    def __enter__(self) -> ExpertParallel:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
