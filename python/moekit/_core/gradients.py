"""Each operation's gradient, for PyTorch and JAX alike. The formulas themselves are C operations.

An operation with a differentiable parameter and no rule here raises when it is differentiated.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, TypeAlias

from moekit._core.table import OPERATIONS, Arguments, Operation, Outputs
from moekit._core.types import Array

Grads: TypeAlias = Sequence[Array | None]


class Backward(NamedTuple):
    """A backward pass under way."""

    run: Callable[[str, Arguments], Outputs]
    saved: Arguments
    """What the rule kept, and the arguments that are not arrays."""
    needs: Collection[str]

    def call(self, name: str, **arguments: Any) -> Outputs:
        """Runs an operation, with the saved values for the arguments that are not given."""
        return self.run(name, OPERATIONS[name].pick(self.saved | arguments))


class Rule(NamedTuple):
    keep: Callable[[Arguments, Outputs], Arguments]
    """The arrays that `backward` needs, from the named arguments and the outputs."""
    backward: Callable[[Backward, Grads], Arguments]
    """From the outputs' gradients, of which one at least is there, to the arguments' by name."""


def _arguments(*names: str) -> Callable[[Arguments, Outputs], Arguments]:
    return lambda arguments, outputs: {name: arguments.get(name) for name in names}


def _keep_route(arguments: Arguments, outputs: Outputs) -> Arguments:
    return {"logits": arguments["logits"], "ids": outputs[1], "mask": arguments.get("mask")}


def _route(b: Backward, grads: Grads) -> Arguments:
    if grads[0] is None or "logits" not in b.needs:
        return {}
    return {"logits": b.call("route_backward", grad_weights=grads[0])[0]}


def _permute(b: Backward, grads: Grads) -> Arguments:
    if grads[0] is None or "x" not in b.needs:
        return {}
    return {"x": b.call("combine", rows=grads[0], scales=None, weights=None, dtype=None)[0]}


def _keep_route_permute(arguments: Arguments, outputs: Outputs) -> Arguments:
    return {**_keep_route(arguments, outputs), "plan_rows": outputs[4], "slots": outputs[5]}


def _route_permute(b: Backward, grads: Grads) -> Arguments:
    return _route(b, grads) | _permute(b, grads[7:])


def _keep_combine(arguments: Arguments, outputs: Outputs) -> Arguments:
    weighted = () if arguments.get("weights") is None else ("rows", "scales")
    return _arguments("plan_rows", "slots", "weights", *weighted)(arguments, outputs)


def _combine(b: Backward, grads: Grads) -> Arguments:
    if b.saved["weights"] is None:
        plain = {"scales": None, "scale_format": None, "column_major": False}
        return {"rows": b.call("permute", x=grads[0], **plain)[0]}
    rows = b.saved["rows"]
    if b.saved["scales"] is not None:
        rows = b.call("dequantize", codes=rows, block_rows=1)[0]
    found = b.call("combine_backward", grad_y=grads[0], rows=rows)
    return dict(zip(("rows", "weights"), found, strict=True))


def _activate(b: Backward, grads: Grads) -> Arguments:
    return dict(zip(("x", "weights"), b.call("activate_backward", grad_y=grads[0]), strict=False))


def _loss(b: Backward, grads: Grads) -> Arguments:
    return {"logits": b.call("loss_backward", grad_loss=grads[0])[0]}


def _to_dense(b: Backward, grads: Grads) -> Arguments:
    return {"values": b.call("from_dense", dense=grads[0])[0]}


def _products(name: str) -> Rule:
    forward, backward = OPERATIONS[name], OPERATIONS[f"{name}_backward"]
    kept = forward.labels.keys() - {"shared"}
    gradients = [n.removeprefix("needs_") for n in backward.parameters if n.startswith("needs_")]
    has_activation = "preactivation" in backward.parameters

    def keep(arguments: Arguments, outputs: Outputs) -> Arguments:
        preactivation = outputs[1] if len(outputs) > 1 else None
        return {n: a for n, a in arguments.items() if n in kept} | {"preactivation": preactivation}

    def differentiate(b: Backward, grads: Grads) -> Arguments:
        grad_y, needs = grads[0], [name for name in gradients if name in b.needs]
        if not needs:
            return {"shared": grad_y}
        arguments: Arguments = {f"needs_{name}": name in needs for name in gradients}
        if has_activation and b.saved["preactivation"] is None:  # traced without gradients
            arguments["preactivation"] = b.call(name, shared=None, keeps_preactivation=True)[1]
        found = b.call(backward.name, grad_y=grad_y, **arguments)
        return dict(zip(needs, found, strict=True)) | {"shared": grad_y}

    return Rule(keep, differentiate)


RULES = {
    "route": Rule(_keep_route, _route),
    "permute": Rule(_arguments("plan_rows", "slots"), _permute),
    "route_permute": Rule(_keep_route_permute, _route_permute),
    "combine": Rule(_keep_combine, _combine),
    "activate": Rule(_arguments("x", "weights"), _activate),
    "loss": Rule(_arguments("logits", "counts", "mask"), _loss),
    "to_dense": Rule(_arguments("ids"), _to_dense),
    "grouped_mm": _products("grouped_mm"),
    "experts": _products("experts"),
    "expert_ffn": _products("expert_ffn"),
    "ep_expert_ffn": _products("ep_expert_ffn"),
}


def missing_derivative(name: str) -> NotImplementedError:
    if name.endswith("backward"):
        return NotImplementedError(f"{name}: moekit has no second derivatives")
    return NotImplementedError(f"{name}: moekit has no derivative of this operation")


def for_backward(operation: Operation, arguments: Arguments) -> Arguments:
    """The arguments of a forward pass that a backward pass will follow."""
    keeps = "keeps_preactivation" in operation.parameters
    return arguments | {"keeps_preactivation": True} if keeps else arguments


def count_constant_outputs(operation: Operation, arguments: Arguments) -> int:
    """How many of the last outputs carry no gradient: FP8 codes and scales, or a preactivation."""
    if "column_major" in operation.parameters:
        is_fp8 = arguments.get("scale_format") is not None or arguments.get("scales") is not None
        return 2 * is_fp8
    return int(bool(arguments.get("keeps_preactivation")))
