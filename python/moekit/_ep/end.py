"""One rank's end of a group in C: its options, its calls on any kind of array, and its buffers."""

from __future__ import annotations

import array
import operator
import sys
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from moekit import _native
from moekit._dispatch import kind_and_host
from moekit._ep.engine import Engine
from moekit._fp8 import dtype_name
from moekit._kinds import Array, Host, Kind, NumpyKind, Shape
from moekit._operations import allocate_rows

_DTYPES = {"float32": (2, 32), "float16": (2, 16), "bfloat16": (4, 16), "int32": (0, 32)}
_ROWS, _OUTPUT, _CODES = range(3)
_SCALES = {"float32": 3, "uint8": 4, "float8_e8m0fnu": 4, "int32": 5}
_NOWHERE = Host(0, None, lambda like, size: None, False)


@dataclass(frozen=True, kw_only=True)
class Options:
    num_experts: int
    top_k: int
    hidden: int
    max_tokens: int
    dtype: Any
    timeout: float = 300.0
    align: int = 1
    max_rows: int | None = None
    placement: Sequence[Sequence[int]] | None = None
    max_sms: int | None = None
    window_ranks: int | None = None

    def count(self, name: str) -> int:
        """An option for which C's 0 is spelled None."""
        value = getattr(self, name)
        if value is not None and not hasattr(value, "__index__"):
            raise TypeError(f"{name}: expected an integer, got {value!r}")
        if value == 0 and name in ("align", "max_rows", "max_sms", "window_ranks"):
            raise ValueError(f"{name}: expected at least 1, got 0")
        return 0 if value is None else operator.index(value)

    def table(self, ranks: int) -> list[list[int]]:
        """Each rank's experts."""
        if self.placement is None:
            each, spare = divmod(self.num_experts, ranks)
            starts = [rank * each + min(rank, spare) for rank in range(ranks + 1)]
            return [list(range(starts[rank], starts[rank + 1])) for rank in range(ranks)]
        if len(self.placement) != ranks:
            raise ValueError(
                f"placement: expected a list for each of {ranks} ranks, got {len(self.placement)}"
            )
        return [
            [operator.index(expert) for expert in experts if expert != -1]
            for experts in self.placement
        ]

    def for_c(self, ranks: int) -> tuple[Any, ...]:
        if dtype_name(self.dtype) not in _DTYPES:
            raise TypeError(
                f"dtype: expected float32, float16, bfloat16 or int32, got {self.dtype}; "
                "FP8 rows fit a group of any float type"
            )
        if not self.timeout > 0:
            raise ValueError(f"timeout: expected a positive number, got {self.timeout}")
        cells = None
        if self.placement is not None:
            table = self.table(ranks)
            width = max(1, *map(len, table))
            cells = array.array(
                "q", [e for row in table for e in row + [-1] * (width - len(row))]
            ).tobytes()
        counts = (
            "num_experts",
            "top_k",
            "hidden",
            "max_tokens",
            "max_rows",
            "align",
            "window_ranks",
        )
        return (
            *map(self.count, counts),
            self.timeout,
            *_DTYPES[str(dtype_name(self.dtype))],
            self.count("max_sms"),
            cells,
        )


@dataclass(eq=False)
class Handle:
    """What a dispatch leaves for the experts and for combine. The arrays are int32.

    Rows are ordered by local expert, source rank, token, slot.
    """

    counts: Array
    """[L]: each local expert's rows, without padding."""
    offsets: Array
    """[L + 1]: each local expert's first row, then the end of the last."""
    sources: Array
    """[R, 3]: each row's source rank, token and slot; -1s for padding."""
    cumulative: Array
    """[L, ranks]: the running total of rows, by local expert and source rank."""
    invalid: Array
    """[]: how many of this rank's ids were out of range, and skipped."""
    _route: Array = field(repr=False)
    _tokens: Shape = field(repr=False)
    output: Array | None = field(default=None, repr=False)
    """If the rows are borrowed: [R, H] in the window, for the experts to write to."""
    _link: Any = field(default=None, repr=False)

    @property
    def ends(self) -> Array:
        """[L]: the end of each expert's rows, padding included: `offs` for `torch._grouped_mm`."""
        return self.offsets[1:]


def shape_of(name: str, value: Array) -> Shape:
    if not hasattr(value, "shape"):
        raise TypeError(f"{name}: expected an array, got {type(value).__name__}")
    return tuple(value.shape)


def _close(address: int, engine: Engine, host: Host, anchor: Array | None) -> None:
    try:
        _native.ep_close(host, anchor, address)
    finally:
        engine.close()


def _forget(address: int, engine: Engine) -> None:
    anchor = None if engine.gpu is None else engine.window
    if anchor is not None and all(engine.addresses):
        sys.modules["torch"].cuda.synchronize(engine.gpu)  # nobody says which stream was in use
    _close(address, engine, _NOWHERE, anchor)


class End:
    def __init__(self, engine: Engine, options: Options) -> None:
        settings, place = options.for_c(engine.ranks), (engine.rank, engine.ranks)
        self.engine, self.options, self.dtype = engine, options, str(dtype_name(options.dtype))
        self._address = _native.ep_create(
            settings, *place, 1 if engine.gpu is None else 2, engine.gpu or 0, engine
        )
        self._closer = weakref.finalize(self, _forget, self._address, engine)
        self._closer.atexit = False
        _, self.rows, self.local_experts, self.route_length = _native.ep_measure(settings, *place)
        self._views: dict[tuple[Any, ...], Array] = {}
        self._host, self._anchor = _NOWHERE, None if engine.gpu is None else engine.window
        self.in_flight: Sequence[Any] = ()

    @property
    def address(self) -> int:
        if not self._closer.alive:
            raise ValueError("the group is closed")
        return self._address

    def close(self) -> None:
        if self._closer.detach():
            anchor, self._anchor, self._views = self._anchor, None, {}
            _close(self._address, self.engine, self._host, anchor)

    def on_stream(self, call: Callable[..., None]) -> None:
        """Runs a call that has no arrays where the latest one with arrays ran."""
        call(self._host, self._anchor, self.address)

    def _call(
        self, call: Callable[..., None], kind: Kind, host: Host, inputs: Sequence[Array], *rest: Any
    ) -> None:
        try:
            call(host, *inputs, self.address, *rest)
        except _native.LayoutError:  # nothing has been sent
            inputs = [value if value is None else kind.contiguous(value) for value in inputs]
            call(host, *inputs, self.address, *rest)
        if self._anchor is not None and host is not self._host:
            self._host, self._anchor = host, kind.workspace(inputs[0], 1)
        self.in_flight = (inputs, rest)

    def _view(self, kind: Kind, which: int, dtype: Any) -> Array:
        key = (kind.namespace, which, dtype)
        if key not in self._views:
            address, shape, stride = _native.ep_buffer(self.address, which)
            start = address - self.engine.addresses[self.engine.rank]
            self._views[key] = kind.view_bytes(self.engine.window, start, shape, stride, dtype)
        view = self._views[key]
        return view[...] if isinstance(kind, NumpyKind) else view.detach()

    def _new_handle(self, kind: Kind, ids: Array, sources: Array | None) -> Handle:
        def ints(*shape: int) -> Array:
            return kind.empty(ids, shape, kind.int32)

        local, tokens = self.local_experts, shape_of("ids", ids)[:-1]
        sources = ints(self.rows, 3) if sources is None else sources
        return Handle(
            ints(local),
            ints(local + 1),
            sources,
            ints(local, self.engine.ranks),
            ints(),
            ints(self.route_length),
            tokens,
        )

    def _borrow(self, kind: Kind, like: Sequence[Array]) -> list[Array]:
        if len(like) == 1:
            return [self._view(kind, _ROWS, getattr(kind.namespace, self.dtype))]
        which = _SCALES.get(str(dtype_name(like[1].dtype)), _SCALES["float32"])
        return [self._view(kind, _CODES, like[0].dtype), self._view(kind, which, like[1].dtype)]

    def dispatch(
        self,
        x: Array,
        scales: Array | None,
        ids: Array,
        scale_format: str | None,
        borrow: bool,
        defer: bool,
    ) -> tuple[list[Array], Handle]:
        kind, host = kind_and_host("x", x)
        shape_of("ids", ids)
        h = self._new_handle(kind, ids, None)
        rows = allocate_rows(kind, x, scales, scale_format, False, 0 if borrow else self.rows)
        if borrow:
            rows = self._borrow(kind, rows)
            h.output = self._view(kind, _OUTPUT, getattr(kind.namespace, self.dtype))
        outputs = (h._route, h.counts, h.offsets, h.sources, h.cumulative, h.invalid, *rows)
        self._call(_native.ep_dispatch, kind, host, (x, scales, ids), scale_format, defer, *outputs)
        return rows, h

    def restore(self, ids: Array, sources: Array) -> Handle:
        kind, host = kind_and_host("ids", ids)
        shape_of("sources", sources)
        h = self._new_handle(kind, ids, sources)
        self._call(
            _native.ep_restore,
            kind,
            host,
            (ids, sources),
            h._route,
            h.counts,
            h.offsets,
            None,
            h.cumulative,
            h.invalid,
        )
        return h

    def combine(
        self,
        rows: Array,
        scales: Array | None,
        handle: Handle,
        weights: Array | None,
        sum_per_rank: bool,
        defer: bool,
    ) -> Array:
        kind, host = kind_and_host("rows", rows)
        y = kind.empty(
            rows, (*handle._tokens, self.options.hidden), getattr(kind.namespace, self.dtype)
        )
        self._call(
            _native.ep_combine,
            kind,
            host,
            (rows, scales, weights),
            handle._route,
            sum_per_rank,
            defer,
            y,
        )
        return y

    def combine_backward(
        self,
        grad_y: Array,
        rows: Array | None,
        row_shape: Shape,
        handle: Handle,
        weights: Array | None,
    ) -> tuple[Array, Array | None]:
        kind, host = kind_and_host("grad_y", grad_y)
        grad_rows = kind.empty(grad_y, row_shape, grad_y.dtype)
        grad_weights = (
            None
            if weights is None
            else kind.empty(grad_y, shape_of("weights", weights), kind.float32)
        )
        self._call(
            _native.ep_combine_backward,
            kind,
            host,
            (grad_y, rows, weights),
            handle._route,
            grad_rows,
            grad_weights,
        )
        return grad_rows, grad_weights
