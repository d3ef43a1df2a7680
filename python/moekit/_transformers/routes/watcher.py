"""The hooks that `record` and `replay` share: they tell which tokens each router is routing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial, wraps
from inspect import signature
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker
from transformers import Cache, PreTrainedModel

from moekit._torch import shortcuts
from moekit._transformers import overrides
from moekit._transformers.layers import Layer, layers_of
from moekit._transformers.model import is_patched
from moekit._transformers.routes.choices import Choice
from moekit._transformers.routes.runs import Generation, Inputs, Run
from moekit._transformers.routes.sequences import tokens_of

_TRACKER = ModuleTracker()


def is_recomputing() -> bool:
    """Activation checkpointing repeats forward passes during the backward pass."""
    return bool(_TRACKER.is_bw)


def next_node_number() -> int:
    return int(shortcuts.NEXT_NODE_NUMBER()) if shortcuts.NUMBERS_NODES else 0


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (tuple, list, Mapping)):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(part)


@dataclass(eq=False)
class Call:
    """A forward pass of a model, or of a block whose tokens are not its model's."""

    module: Any
    inputs: Inputs | None
    first_node: int = field(default_factory=next_node_number)
    last_node: int | None = None
    visits: Counter[str] = field(default_factory=Counter)
    place: Any = None
    """Where its tokens lie in the routes."""


class _Shared:
    """A context that the first of its users enters and the last leaves."""

    opened: ClassVar[dict[Any, _Shared]] = {}

    def __init__(self) -> None:
        self.users, self.stack = 0, ExitStack()
        self.value: Any = None

    @classmethod
    @contextmanager
    def use(cls, key: Any, make: Callable[[], Any]) -> Iterator[Any]:
        if key not in cls.opened:
            shared = cls()
            shared.value = shared.stack.enter_context(make())
            cls.opened[key] = shared
        shared = cls.opened[key]
        shared.users += 1
        try:
            yield shared.value
        finally:
            shared.users -= 1
            if not shared.users:
                cls.opened.pop(key).stack.close()


def _is_fused(router: Any) -> bool:
    override = overrides.override_of(router)
    return overrides.is_reached(router) and override.rule(router) is not None


@contextmanager
def _choosing(layer: Layer, tokens: int) -> Iterator[Choice]:
    choice = Choice(layer.name, tokens)
    if not (layer.routers and all(map(_is_fused, layer.routers))):
        with choice:
            yield choice
        return
    with ExitStack() as undo:
        for override in map(overrides.override_of, layer.routers):
            override.choice = choice
            undo.callback(setattr, override, "choice", None)
        yield choice


@contextmanager
def _wrapped(model: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    own, inner = vars(model).get(name), getattr(model, name)
    vars(model)[name] = wraps(inner)(lambda *args, **kwargs: wrapper(inner, *args, **kwargs))
    try:
        yield
    finally:
        vars(model).pop(name)
        if own is not None:
            vars(model)[name] = own


def _first_of(arguments: Mapping[str, Any], *names: str) -> Any:
    return next((arguments[n] for n in names if isinstance(arguments.get(n), Tensor)), None)


def _embedded_tokens(model: Any, embeddings: Tensor) -> Tensor | None:
    """None if the model's table is sharded, offloaded or not to be found."""
    try:
        table = model.get_input_embeddings().weight
    except (AttributeError, NotImplementedError):
        return None
    is_here = type(table) in (Tensor, torch.nn.Parameter) and not table.is_meta
    is_table = is_here and table.shape[1:] == embeddings.shape[2:]
    return tokens_of(embeddings, table) if is_table else None


class Watcher:
    def __init__(self, model: Any) -> None:
        self.layers = [layer for layer in layers_of(model) if layer.blocks and is_patched(layer)]
        if not self.layers:
            raise ValueError("model: has no router in a block that moekit.patch has patched")
        blocks = {block for layer in self.layers for block in layer.blocks}
        self.models = [
            module
            for module in model.modules()
            if isinstance(module, PreTrainedModel) and not blocks.isdisjoint(module.modules())
        ]
        self.calls: list[Call] = []
        self.before: dict[Any, Callable[..., None]] = {}
        """The hook that runs before each module."""
        self._runs: dict[Any, Run] = {}
        self._generation: Generation | None = None
        self._open: dict[Any, tuple[Call, ExitStack, Callable[[], object]]] = {}

    def place(self, run: Run, inputs: Inputs) -> Any:
        """Told of each pass, once `run` has taken it."""
        raise NotImplementedError

    def visit(self, layer: Layer, call: Call, choice: Choice) -> Callable[[], object]:
        """Told before a block runs, of which the result is told afterwards."""
        raise NotImplementedError

    def leave(self, call: Call, results: Any) -> None:
        call.last_node = next_node_number()

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as hooks:
            # Code that was compiled earlier would not see the hooks.
            hooks.enter_context(
                _Shared.use("eager", partial(torch.compiler.set_stance, "force_eager"))
            )

            def hook(module: Any, before: Any, after: Any) -> None:
                self.before[module] = before
                hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(after, always_call=True))

            for model in self.models:
                hook(model, self._enter_model, self._leave_model)
                if model.can_generate():
                    hooks.enter_context(_wrapped(model, "generate", self._generate))
                    hooks.enter_context(
                        _wrapped(model, "prepare_inputs_for_generation", self._prepare)
                    )
            for layer in self.layers:
                for block in layer.blocks:
                    hooks.enter_context(block.register_forward_hook(self._finish_block))
                    hook(block, partial(self._enter_block, layer), self._leave_block)
            try:
                yield
            finally:  # hooks do not see a KeyboardInterrupt
                self.calls.clear()
                for block in list(self._open):
                    self._leave_block(block)

    def _generate(self, generate: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._generation is not None:  # a model that drafts for itself
            return generate(*args, **kwargs)
        prompt = args[0] if args else _first_of(kwargs, "inputs", "input_ids", "inputs_embeds")
        self._generation = generation = Generation(None if prompt is None else len(prompt))
        try:
            results = generate(*args, **kwargs)
        finally:
            self._generation = None
        for run in self._runs.values():
            if run.generation is generation:
                run.finish(getattr(results, "sequences", results))
        return results

    def _prepare(self, prepare: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._generation is not None:
            self._generation.tokens = args[0] if args else kwargs["input_ids"]
            self._generation.mask = kwargs.get("attention_mask")
            self._generation.has_begun = True
        return prepare(*args, **kwargs)

    def _enter_model(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        names = list(signature(type(model).forward).parameters)[1:] if args else []
        given = dict(zip(names, args, strict=False)) | kwargs
        batch, inputs = _first_of(given, "input_ids", "inputs_embeds"), None
        if batch is not None and batch.ndim == 2 + batch.is_floating_point():
            # A model for images and text hands embeddings to the one within it.
            outer = [call.inputs.tokens for call in self.calls if call.inputs]
            known = [t for t in (batch, *outer) if t is not None and t.shape == batch.shape[:2]]
            has_media = any(call.inputs.has_media for call in self.calls if call.inputs) or any(
                isinstance(value, Tensor) and value.is_floating_point()
                for name, value in given.items()
                if name not in ("inputs_embeds", "attention_mask", "labels")
            )
            cache = next((each for each in given.values() if isinstance(each, Cache)), None)
            generation = self._generation
            inputs = Inputs(
                rows=batch.shape[0],
                length=batch.shape[1],
                cached=0 if cache is None else int(cache.get_seq_length()),
                tokens=known[0] if known else _embedded_tokens(model, batch),
                mask=given.get("attention_mask"),
                positions=given.get("position_ids"),
                generation=generation if generation and generation.tokens is not None else None,
                has_media=has_media,
            )
        self.calls.append(Call(model, inputs))

    def _leave_model(self, model: Any, args: Any, results: Any) -> None:
        if self.calls and self.calls[-1].module is model:
            self.leave(self.calls.pop(), results)
        if not self.calls and self._generation is not None:
            self._generation.tokens = None

    def locate(self, call: Call) -> Any:
        inputs: Any = call.inputs
        if call.place is None:
            run = self._runs.get(call.module)
            if run is None or not run.take(inputs):
                self._runs[call.module] = run = Run(inputs)
            call.place = self.place(run, inputs)
        return call.place

    def _enter_block(self, layer: Layer, block: Any, args: Any, kwargs: dict[str, Any]) -> None:
        shape = next(tensors_in((args, kwargs))).shape
        own = Inputs(shape[:-2].numel(), shape[-2])
        tokens, call = own.rows * own.length, self.calls[-1] if self.calls else None
        if not (call and call.inputs and call.inputs.rows * call.inputs.length == tokens):
            call = Call(block, own)
        elif self._generation and self._generation.has_begun and not call.inputs.generation:
            return  # a logits processor's own pass, as for classifier-free guidance
        with ExitStack() as stack:
            choice = stack.enter_context(_Shared.use(block, partial(_choosing, layer, tokens)))
            finish = self.visit(layer, call, choice)
            self._open[block] = call, stack.pop_all(), finish

    def _finish_block(self, block: Any, args: Any, results: Any) -> None:
        if block in self._open:
            call, _, finish = self._open[block]
            finish()
            if call.module is block:
                self.leave(call, results)

    def _leave_block(self, block: Any, *_: Any) -> None:
        if block in self._open:
            self._open.pop(block)[1].close()


def name_of_visit(layer: Layer, call: Call) -> str:
    """A looped model runs a layer several times in a pass."""
    call.visits[layer.name] += 1
    return layer.name if (visit := call.visits[layer.name]) == 1 else f"{layer.name}@{visit}"
