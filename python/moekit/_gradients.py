"""PyTorch's view of each operation's gradient. The formulas themselves are C operations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from moekit import _dense_operations, _ffn_gradient, _operations
from moekit._dispatch import Operation, Outputs, run
from moekit._places import combine_by, permute_by

Grads: TypeAlias = Sequence[Tensor | None]
ByName: TypeAlias = dict[str, Tensor]


class Gradient(NamedTuple):
    keep: Callable[[dict[str, Any], Outputs], ByName]
    """The tensors that `backward` needs, from the named arguments and the outputs."""
    backward: Callable[[SimpleNamespace, Any], ByName]
    """From those and the arguments that are not tensors, to gradients by argument name."""


def _arguments(*names: str) -> Callable[[dict[str, Any], Outputs], ByName]:
    return lambda arguments, outputs: {name: arguments[name] for name in names}


def _keep_route(arguments: dict[str, Any], outputs: Outputs) -> ByName:
    return {"logits": arguments["logits"], "ids": outputs[1], "mask": arguments["mask"]}


def _route(saved: SimpleNamespace, grads: Grads) -> ByName:
    if grads[0] is None:
        return {}
    options = (saved.score, saved.normalize, saved.scale, saved.epsilon, saved.mask)
    return {
        "logits": run(_operations.route_backward, (grads[0], saved.logits, saved.ids, *options))[0]
    }


def _permute(saved: SimpleNamespace, grads: Grads) -> ByName:
    if grads[0] is None:
        return {}
    return {"x": combine_by(grads[0], saved.plan_rows, saved.slots)}


def _keep_route_permute(arguments: dict[str, Any], outputs: Outputs) -> ByName:
    return {**_keep_route(arguments, outputs), "plan_rows": outputs[4], "slots": outputs[5]}


def _route_permute(saved: SimpleNamespace, grads: Grads) -> ByName:
    return {**_route(saved, grads), **_permute(saved, grads[7:])}


def _keep_combine(arguments: dict[str, Any], outputs: Outputs) -> ByName:
    weighted = () if arguments["weights"] is None else ("rows", "scales")
    return _arguments("plan_rows", "slots", "weights", *weighted)(arguments, outputs)


def _combine(saved: SimpleNamespace, grads: Sequence[Tensor]) -> ByName:
    places = (saved.plan_rows, saved.slots)
    if saved.weights is None:
        return {"rows": permute_by(grads[0], *places)}
    rows = saved.rows
    if saved.scales is not None:
        rows = run(_operations.dequantize, (rows, saved.scales, 1, saved.dtype))[0]
    grad_rows, grad_weights = run(
        _operations.combine_backward, (grads[0], rows, *places, saved.weights)
    )
    return {"weights": grad_weights} | ({"rows": grad_rows} if saved.scales is None else {})


def _activate(saved: SimpleNamespace, grads: Sequence[Tensor]) -> ByName:
    options = saved.activation, saved.interleaved, saved.limit, saved.alpha, saved.up_offset
    found = run(_operations.activate_backward, (grads[0], saved.x, *options, saved.weights))
    return dict(zip(("x", "weights"), found, strict=False))


def _loss(saved: SimpleNamespace, grads: Sequence[Tensor]) -> ByName:
    arguments = (saved.logits, saved.counts, saved.score, saved.mask, grads[0])
    return {"logits": run(_operations.loss_backward, arguments)[0]}


def _to_dense(saved: SimpleNamespace, grads: Grads) -> ByName:
    return {"values": run(_dense_operations.from_dense, (grads[0], saved.ids))[0]}


def _second_order(saved: SimpleNamespace, grads: Grads) -> ByName:
    raise NotImplementedError("moekit has no second derivatives")


GRADIENTS = {
    "route": Gradient(_keep_route, _route),
    "permute": Gradient(_arguments("plan_rows", "slots"), _permute),
    "route_permute": Gradient(_keep_route_permute, _route_permute),
    "combine": Gradient(_keep_combine, _combine),
    "activate": Gradient(_arguments("x", "weights"), _activate),
    "loss": Gradient(_arguments("logits", "counts", "mask"), _loss),
    "expert_ffn": Gradient(_ffn_gradient.keep, _ffn_gradient.backward),
    "to_dense": Gradient(_arguments("ids"), _to_dense),
    **{
        f"{name}_backward": Gradient(_arguments(), _second_order)
        for name in ("route", "combine", "activate", "loss")
    },
}


def setup_context(operation: Operation, ctx: Any, inputs: Sequence[Any], output: Outputs) -> None:
    arguments = dict(zip(operation.types, inputs, strict=True))
    gradient = GRADIENTS.get(operation.name)
    ctx.set_materialize_grads(False)
    if gradient is None:
        ctx.mark_non_differentiable(*output)
        return
    if arguments.get("scale_format") is not None or (
        arguments.get("scales") is not None and "scale_format" in arguments
    ):
        ctx.mark_non_differentiable(*output[-2:])  # FP8 codes and their scales
    if arguments.get("keeps_preactivation"):
        ctx.mark_non_differentiable(output[1])
    kept = gradient.keep(arguments, output)
    ctx.save_for_backward(*kept.values())
    ctx.kept_names = tuple(kept)
    ctx.shapes = {
        name: value.shape for name, value in arguments.items() if isinstance(value, Tensor)
    }
    ctx.options = {name: value for name, value in arguments.items() if name not in ctx.shapes}
    ctx.options["needs"] = {name for name in ctx.shapes if arguments[name].requires_grad}


def backward(operation: Operation, ctx: Any, grads: Grads) -> tuple[Tensor | None, ...]:
    found: ByName = {}
    if any(grad is not None for grad in grads):
        kept = dict(zip(ctx.kept_names, ctx.saved_tensors, strict=True))
        found = GRADIENTS[operation.name].backward(SimpleNamespace(**ctx.options | kept), grads)
    # An argument may have had other leading dimensions than the plan's.
    return tuple(
        found[name].reshape(ctx.shapes[name]) if name in found and name in ctx.shapes else None
        for name in operation.types
    )
