"""`moekit.replay`."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from moekit._torch import shortcuts
from moekit._transformers.layers import Layer, unwrapped_name
from moekit._transformers.routes.alignment import ByPosition, ByTokens, MisplacedError
from moekit._transformers.routes.checkpoints import checkpoints_around, while_pending
from moekit._transformers.routes.choices import Choice
from moekit._transformers.routes.ids import origins_of
from moekit._transformers.routes.runs import Inputs, Run
from moekit._transformers.routes.sequences import Origins, Sequences
from moekit._transformers.routes.watcher import (
    Call,
    Watcher,
    is_recomputing,
    name_of_visit,
    next_node_number,
    tensors_in,
)


def _plain_name(name: str) -> str:
    """A sampler and a trainer wrap the same model in different ways."""
    layer, at, visit = name.partition("@")
    return unwrapped_name(layer) + at + visit


def _stack_of(name: str) -> str:
    return re.split(r"\.\d+\.", name)[0]


def _as_tensor(given: Any) -> Tensor:
    return (
        given.as_subclass(Tensor)
        if isinstance(given, Tensor)
        else torch.tensor(given, device="cpu")
    )


def _stated(input_ids: Any, attention_mask: Any) -> Sequences | None:
    if input_ids is None:
        if attention_mask is not None:
            raise ValueError("attention_mask: expected none without input_ids, got one")
        return None
    tokens = _as_tensor(input_ids).cpu()
    if tokens.is_floating_point() or tokens.ndim != 2:
        got = f"{tokens.dtype} {list(tokens.shape)}"
        raise ValueError(f"input_ids: expected integers [batch, positions], got {got}")
    mask = torch.ones_like(tokens) if attention_mask is None else _as_tensor(attention_mask).cpu()
    if mask.shape != tokens.shape:
        raise ValueError(
            f"attention_mask: expected shape {list(tokens.shape)}, got {list(mask.shape)}"
        )
    return Sequences(tokens.long(), (mask != 0).to(torch.int8))


class _Routes:
    """One router's."""

    def __init__(self, name: str, given: Any, stated: Sequences | None) -> None:
        ids = _as_tensor(given)
        if ids.is_floating_point() or ids.dtype == torch.bool:
            raise TypeError(f"routes[{name!r}]: expected integers, got {ids.dtype}")
        if ids.ndim != 3:
            raise ValueError(
                f"routes[{name!r}]: expected shape [batch, positions, k], got {list(ids.shape)}"
            )
        self.name, self.shape = name, ids.shape
        wide = (
            ids.dtype if ids.dtype.is_signed else torch.int16 if ids.itemsize == 1 else torch.int64
        )
        # Place -1 is the added row.
        self.ids = pad(ids.flatten(0, 1).to(wide), (0, 0, 0, 1), value=-1)
        self.origins = origins_of(given) if stated is None else self._origins_in(stated)
        if self.origins is not None and self.origins.keys.shape != (*ids.shape[:2], 1):
            raise ValueError(f"routes[{name!r}]: its last dimension holds several tokens' ids")

    def _origins_in(self, stated: Sequences) -> Origins:
        rows, width = self.shape[:2]
        if stated.tokens.shape not in ((rows, width), (rows, width + 1)):
            raise ValueError(
                f"input_ids: expected shape [{rows}, {width}] or one more position, "
                f"like routes[{self.name!r}], got {list(stated.tokens.shape)}"
            )
        return Sequences(*(part[:, :width] for part in stated)).origins(stated.width > width)

    def lies_as(self, other: _Routes) -> bool:
        if self.origins is None or other.origins is None:
            return self.origins is other.origins and self.shape[:2] == other.shape[:2]
        return all(map(torch.equal, self.origins, other.origins))

    def aligner(self) -> ByPosition | ByTokens:
        return ByPosition(self.shape) if self.origins is None else ByTokens(self.origins)


def _may_repeat(again: Call, call: Call, node: int) -> bool:
    """For a checkpoint around a whole pass. A reentrant one's only node comes just before it."""
    tokens = [cast(Inputs, each.inputs).tokens for each in (again, call)]
    if tokens[0] is not None and tokens[1] is not None and not torch.equal(tokens[0], tokens[1]):
        return False
    return call.first_node <= node + (call.first_node == call.last_node)


class _Place:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.by_origin: dict[Any, Tensor] = {}


class _Player(Watcher):
    def __init__(self, model: Any, routes: Mapping[str, Any], stated: Sequences | None) -> None:
        super().__init__(model)
        self.routes = {_plain_name(n): _Routes(n, ids, stated) for n, ids in routes.items()}
        self._check_names()
        # Most routers have the same tokens, which are then looked for once.
        every = self.routes.values()
        self.first_alike = {each: next(filter(each.lies_as, every)) for each in every}
        self.aligners: dict[Any, ByPosition | ByTokens] = {}
        self.played: list[Call] = []
        self.last_node: int | None = None
        """Set on leaving the block."""
        self._resumed: ExitStack | None = None
        self._recomputed: dict[str, tuple[int, Call | None]] = {}

    def _check_names(self) -> None:
        """A whole stack of layers, such as that for images, may have had no part in recording."""
        given = {name.partition("@")[0] for name in self.routes}
        own = {unwrapped_name(layer.name) for layer in self.layers}
        stacks = set(map(_stack_of, given or own))
        missing = {name for name in own - given if _stack_of(name) in stacks}
        if unmatched := sorted(given - own | missing):
            raise ValueError(
                f"routes: expected the names of the model's routers; "
                f"{unmatched[0]!r} is not in both"
            )

    def place(self, run: Run, inputs: Inputs) -> _Place:
        return _Place(run)

    def _ids(self, name: str, call: Call) -> Tensor:
        routes = self.routes.get(_plain_name(name))
        if routes is None:
            raise ValueError(f"routes: expected ids for {name!r}, which this pass runs")
        place, inputs = self.locate(call), cast(Inputs, call.inputs)
        origin = call.module, self.first_alike[routes]
        if origin not in place.by_origin:
            if origin not in self.aligners:
                self.aligners[origin] = routes.aligner()
            try:
                places = self.aligners[origin].places(place.run)
            except MisplacedError as reason:
                raise ValueError(f"routes[{routes.name!r}]: {reason}") from None
            own = places[:, places.shape[1] - inputs.length :]
            place.by_origin[origin] = own.flatten().to(routes.ids.device, copy=True)
        return routes.ids[place.by_origin[origin]]

    def _original(self, layer: Layer, again: Call) -> Call | None:
        """The pass that is being recomputed, or None if that chose its own experts."""
        if not shortcuts.NUMBERS_NODES:
            raise RuntimeError("replay: cannot follow activation checkpointing in this PyTorch")
        node, backward_pass = shortcuts.running_node_number(), shortcuts.RUNNING_BACKWARD_PASS()
        outer = self._recomputed.get(layer.name)
        if outer and outer[0] != backward_pass:  # a checkpoint within a reentrant one
            return outer[1]
        calls = [call for call in reversed(self.played) if call.visits[layer.name]]
        found = [call for call in calls if call.first_node <= node < (call.last_node or 0)]
        if self.last_node is None or node < self.last_node:
            whole = [call for call in calls if call.module is again.module]
            found += [call for call in whole if _may_repeat(again, call, node)]
        if not self._recomputed:
            shortcuts.AFTER_BACKWARD_PASS(self._recomputed.clear)
        self._recomputed[layer.name] = backward_pass, found[0] if found else None
        return found[0] if found else None

    def visit(self, layer: Layer, call: Call, choice: Choice) -> Callable[[], object]:
        if is_recomputing():
            original = self._original(layer, call)
            if original is None:
                return lambda: None
            if original.visits[layer.name] > 1:
                raise ValueError(f"{layer.name}: cannot replay a looped layer under checkpointing")
            choice.forced = self._ids(layer.name, original)
            return lambda: None
        self._recomputed.clear()
        if self.last_node is not None:  # a backward pass failed, and left the hooks in place
            self._suspend()
            return lambda: None
        if not call.visits:
            self.played.append(call)
        choice.forced = self._ids(name_of_visit(layer, call), call)
        return lambda: choice.ids

    def leave(self, call: Call, results: Any) -> None:
        super().leave(call, results)
        if self.last_node is None and shortcuts.NUMBERS_NODES:
            nodes = [each.grad_fn for each in tensors_in(results) if each.grad_fn is not None]
            reentrant, has_others = ([], False) if self.calls else checkpoints_around()
            for node in *nodes, *reentrant:
                node.register_prehook(self._resume)
            if has_others and nodes:
                while_pending(nodes[0], self._resume_on_entry(call.module))

    def _resume_on_entry(self, module: Any) -> Callable[[], None]:
        """A later node of the same checkpoint may recompute the pass before any of ours runs."""

        def enter(*arguments: Any) -> None:
            if is_recomputing() and self.last_node is not None and self._resumed is None:
                self._resume(None)
                self.before[module](*arguments)

        return module.register_forward_pre_hook(enter, with_kwargs=True).remove  # type: ignore[no-any-return]

    def _resume(self, gradients: Any) -> None:
        """A backward pass after the block may recompute what ran inside it."""
        if self.last_node is not None and self._resumed is None:
            self._resumed = ExitStack()
            self._resumed.enter_context(self.watching())
            shortcuts.AFTER_BACKWARD_PASS(self._suspend)

    def _suspend(self) -> None:
        resumed, self._resumed = self._resumed, None
        if resumed is not None:
            resumed.close()


@contextmanager
def replay(
    model: Any, routes: Mapping[str, Any], input_ids: Any, attention_mask: Any
) -> Iterator[None]:
    player = _Player(model, routes, _stated(input_ids, attention_mask))
    try:
        with player.watching():
            yield
    finally:
        player.last_node = next_node_number()
