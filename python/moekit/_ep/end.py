"""One rank's end of a group in C: its turns, its calls on any kind of array, and its buffers."""

from __future__ import annotations

import contextlib
import math
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from moekit._core import native
from moekit._core.host import ROW_MAJOR, Host
from moekit._core.kinds import Kind, NumpyKind, kind_of
from moekit._core.table import OPERATIONS, Arguments, Outputs
from moekit._core.types import Array, Shape, count_rows, dtype_name
from moekit._ep.engine import Engine
from moekit._ep.options import Options
from moekit._ops.dispatch import kind_and_host

Result = TypeVar("Result")

_ROWS, _OUTPUT, _CODES = range(3)
_SCALES = {"float32": 3, "uint8": 4, "float8_e8m0fnu": 4, "int32": 5}
_SCALE_TYPES = {"ue8m0": "uint8", "ue8m0_packed": "int32"}
_NOWHERE = Host(0, None, False, lambda *wanted: None, True)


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
    """[]: how many of this rank's ids were out of range. The CPU refuses those."""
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


def with_shape(matrix: Array, shape: Shape) -> Array:
    return matrix if len(shape) == 2 else matrix.reshape(shape)


def _close(address: int, engine: Engine, host: Host, anchor: Array | None) -> None:
    try:
        native.run(host, "ep_close", {"window": anchor, "group": address}, None)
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
        self._lock, self._holder, self._has_left = threading.Lock(), 0, False
        try:
            self._address = native.ep_create(
                settings, *place, 1 if engine.gpu is None else 2, engine.gpu or 0, engine
            )
        except Exception as error:
            raise engine.meeting.failure or engine.raised or error from None
        self._closer = weakref.finalize(self, _forget, self._address, engine)
        self._closer.atexit = False
        _, self.rows, local_experts, route_length = native.ep_measure(settings, *place)
        self._handle_sizes = {
            "local_experts": local_experts,
            "ranks": engine.ranks,
            "route_length": route_length,
        }
        self._views: dict[tuple[Any, ...], Array] = {}
        self._host, self._anchor = _NOWHERE, None if engine.gpu is None else engine.window
        self.in_flight: Sequence[Any] = ()

    @property
    def address(self) -> int:
        if not self._closer.alive:
            raise ValueError("the group is closed")
        return self._address

    @property
    def is_usable(self) -> bool:
        return self._closer.alive and not self._has_left

    def close(self) -> None:
        """A call that is waiting ends with an error first."""
        self.engine.is_closing = True
        if self._holder == threading.get_ident():  # in a signal handler: the call will close
            return
        with self._lock:
            self.engine.is_closing = False
            if self._closer.detach():
                anchor, self._anchor, self._views = self._anchor, None, {}
                try:
                    _close(self._address, self.engine, self._host, anchor)
                except RuntimeError as error:
                    raise self.engine.raised or error from None

    def alone(self, body: Callable[..., Result], /, *arguments: Any, **keywords: Any) -> Result:
        """Runs `body` with the end to itself. All that reaches C must go through this."""
        if not self._lock.acquire(blocking=False):
            raise RuntimeError("the group is in another call; it takes one thread at a time")
        try:
            self._holder = threading.get_ident()
            return body(*arguments, **keywords)
        except BaseException:
            raised, self.engine.raised = self.engine.raised, None
            if self.is_usable and native.ep_turns(self._address)[1]:
                self._has_left = True
                with contextlib.suppress(Exception):  # the others still have their deadlines
                    self.engine.meeting.leave()
            if raised is None:
                raise
            raise raised from None
        finally:
            self._holder = 0
            self._lock.release()
            if self.engine.is_closing:
                self.close()

    def in_turn(self, body: Callable[..., Result], /, *arguments: Any, **keywords: Any) -> Result:
        """Runs a collective call. If it fails before C has seen it, the others' calls fail too."""
        return self.alone(lambda: self.run_or_refuse(partial(body, *arguments, **keywords)))

    def run_or_refuse(self, body: Callable[[], Result]) -> Result:
        before = native.ep_turns(self.address)
        try:
            return body()
        except BaseException:
            if native.ep_turns(self._address) == before:
                with contextlib.suppress(Exception):  # a group that this breaks says so next time
                    self.on_stream("ep_refuse")
            raise

    def on_stream(self, name: str) -> None:
        """Runs a call that has no arrays where the latest one with arrays ran."""
        native.run(self._host, name, {"window": self._anchor, "group": self.address}, None)

    def follow_stream(self, kind: Kind, host: Host, first: Array) -> None:
        if self._anchor is not None and host != self._host:
            self._host, self._anchor = host, kind.allocate(first, (1,), "uint8", ROW_MAJOR)

    def _call(self, name: str, arguments: Arguments) -> Outputs:
        """The arrays must have been materialised."""
        operation, arguments = OPERATIONS[name], arguments | {"group": self.address}
        kind, host = kind_and_host(operation.first, arguments[operation.first])
        try:
            outputs: Outputs = native.run(host, name, arguments, None)
        except native.LayoutError:  # nothing has been sent
            for each, array in operation.arrays(arguments).items():
                if not each.startswith("borrowed"):
                    arguments[each] = kind_of(each, array).contiguous(array)
            outputs = native.run(host, name, arguments, None)
        self.follow_stream(kind, host, arguments[operation.first])
        self.in_flight = (arguments, outputs)
        return outputs

    def _view(self, kind: Kind, which: int, dtype: Any) -> Array:
        key = (kind.namespace, which, dtype)
        if key not in self._views:
            address, shape, stride = native.ep_buffer(self.address, which)
            start = address - self.engine.addresses[self.engine.rank]
            self._views[key] = kind.view_bytes(self.engine.window, start, shape, stride, dtype)
        view = self._views[key]
        return view[...] if isinstance(kind, NumpyKind) else view.detach()

    def _borrow(
        self, kind: Kind, x: Array, scales: Array | None, scale_format: str | None
    ) -> tuple[Array, Array | None]:
        if scale_format is not None:
            codes = kind.dtype("codes")
            of_scales = kind.dtype(_SCALE_TYPES.get(scale_format, "float32"))
        elif scales is not None:
            codes, of_scales = x.dtype, scales.dtype
        else:
            return self._view(kind, _ROWS, kind.dtype(self.dtype)), None
        which = _SCALES.get(str(dtype_name(of_scales)), _SCALES["float32"])
        return self._view(kind, _CODES, codes), self._view(kind, which, of_scales)

    def dispatch(
        self,
        x: Array,
        scales: Array | None,
        ids: Array,
        scale_format: str | None,
        borrow: bool,
        defer: bool,
    ) -> tuple[list[Array], Handle]:
        kind, tokens = kind_and_host("x", x)[0], shape_of("ids", ids)[:-1]
        borrowed = self._borrow(kind, x, scales, scale_format) if borrow else (None, None)
        arguments = {
            "x": x,
            "scales": scales,
            "ids": ids,
            "scale_format": scale_format,
            "defer": defer,
        }
        arguments |= {"borrowed_rows": borrowed[0], "borrowed_scales": borrowed[1]}
        counts, offsets, cumulative, invalid, route, sources, *rows = self._call(
            "ep_dispatch", arguments | self._handle_sizes | {"row_count": self.rows}
        )
        handle = Handle(counts, offsets, sources, cumulative, invalid, route, tokens)
        if borrow:
            rows = [part for part in borrowed if part is not None]
            handle.output = self._view(kind, _OUTPUT, kind.dtype(self.dtype))
        return rows, handle

    def restore(self, ids: Array, sources: Array) -> Handle:
        counts, offsets, cumulative, invalid, route = self._call(
            "ep_restore", {"ids": ids, "sources": sources} | self._handle_sizes
        )
        return Handle(counts, offsets, sources, cumulative, invalid, route, tuple(ids.shape)[:-1])

    def combine(
        self,
        rows: Array,
        scales: Array | None,
        handle: Handle,
        weights: Array | None,
        sum_per_rank: bool,
        defer: bool,
    ) -> Array:
        """The result is [T, H]."""
        arguments = {"rows": rows, "scales": scales, "weights": weights, "route": handle._route}
        arguments |= {"tokens": math.prod(handle._tokens), "hidden": self.options.hidden}
        arguments |= {"dtype": self.dtype, "sum_per_rank": sum_per_rank, "defer": defer}
        return self._call("ep_combine", arguments)[0]

    def combine_backward(
        self,
        grad_y: Array,
        rows: Array | None,
        row_shape: Shape,
        handle: Handle,
        weights: Array | None,
    ) -> tuple[Array, Array | None]:
        arguments = {"grad_y": grad_y, "rows": rows, "weights": weights, "route": handle._route}
        sizes = {"row_count": count_rows(row_shape), "hidden": row_shape[-1] if row_shape else 0}
        grad_rows, *rest = self._call("ep_combine_backward", arguments | sizes)
        return with_shape(grad_rows, row_shape), rest[0] if rest else None
