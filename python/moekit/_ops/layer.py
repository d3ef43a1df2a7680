"""A whole layer. It is made of the other operations, and so has all their gradients and options.
For decoding there is a short cut, as one call of C."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from moekit._core.kinds import is_torch
from moekit._core.table import OPERATIONS
from moekit._core.types import Array, Shape, dtype_name
from moekit._ops import lazy
from moekit._ops.cache import number_of
from moekit._ops.dispatch import defaults_of, is_traced, with_defaults, with_local_shape
from moekit._ops.ffn import FFN_DEFAULTS, expert_ffn, experts, grouped_mm
from moekit._ops.routing import route
from moekit._ops.weights import spell_out

_OF_ROUTE = defaults_of(route)
_DEFAULTS = _OF_ROUTE | FFN_DEFAULTS
_OF_SHARED_EXPERT_TOO = [
    p.name for p in OPERATIONS["experts"].parameters.values() if p.type != "Tensor"
]
FEW_TOKENS = 16


def _as_stack(label: str, matrix: Any) -> Any:
    matrix = with_local_shape(label, matrix)
    return matrix[None] if getattr(matrix, "ndim", 3) == 2 else matrix


def _shape_of(matrices: Any) -> Shape:
    """Of the floats or the codes."""
    return tuple(getattr(spell_out({"matrices": matrices})["matrices"], "shape", ()))


def _in_float32(x: Array) -> Array:
    return x.float() if is_torch(x) else x.astype("float32")


def _multiply(x: Array, router: Array, bias: Array | None, batch_invariant: bool) -> Array:
    # One expert's few outputs would occupy few of a GPU's multiprocessors.
    if is_torch(x) and x.is_cuda and not batch_invariant:
        router, bias = (a if a is None else a.to(x.dtype) for a in (router, bias))
        return lazy.torch.nn.functional.linear(x, router, bias)
    bias = None if bias is None else bias[None]
    return grouped_mm(x, router[None], None, bias=bias, batch_invariant=batch_invariant)


def _logits(
    label: str, x: Array, router: Array, bias: Array | None, in_float32: bool, invariant: bool
) -> Array:
    router, bias = with_local_shape(label, router), with_local_shape("router_bias", bias)
    for name, array in ("x", x), (label, router), ("router_bias", x if bias is None else bias):
        if not hasattr(array, "shape"):
            raise TypeError(f"{name}: expected an array, got {type(array).__name__}")
    if router.ndim != 2 or not x.ndim or router.shape[1] != x.shape[-1]:
        raise ValueError(
            f"{label}: expected shape [E, H] for x of {list(x.shape)}, got {list(router.shape)}"
        )
    if bias is not None and tuple(bias.shape) != (router.shape[0],):
        raise ValueError(f"router_bias: expected shape [{router.shape[0]}], got {list(bias.shape)}")
    if is_torch(x) and (dtype := lazy.torch_gate.autocast_dtype(x)) is not None:
        if not in_float32:  # rounded at every size, so that the routes are those of `linear`
            return _multiply(x, router.to(dtype) if is_torch(router) else router, bias, invariant)
        with lazy.torch.autocast(x.device.type, enabled=False):
            return _multiply(x.float(), router, bias, invariant)
    widens = in_float32 or dtype_name(router.dtype) != dtype_name(x.dtype)
    return _multiply(_in_float32(x) if widens else x, router, bias, invariant)


def _run_shared_expert(
    x: Array, matrices: Sequence[Any], gate: Array | None, options: dict[str, Any]
) -> Array:
    if not isinstance(matrices, (tuple, list)) or len(matrices) not in (2, 3):
        raise TypeError("shared_expert: expected (gate_up, down) or (gate, up, down)")
    if options.get("shared") is not None:
        raise ValueError("shared: expected none with a shared expert, got one")
    gate_up, *ups, down = [_as_stack("shared_expert", matrix) for matrix in matrices]
    for matrix in gate_up, *ups, down:
        shape = _shape_of(matrix)
        if len(shape) == 3 and shape[0] != 1:
            raise ValueError(f"shared_expert: expected one expert's matrices, got {list(shape)}")
    form = {name: options[name] for name in _OF_SHARED_EXPERT_TOO if name in options}
    form["up"] = ups[0] if ups else None
    if gate is None:
        return experts(x, None, gate_up, down, **form)
    logits = _logits("shared_gate", x, gate, None, False, options.get("batch_invariant", False))
    if logits.shape[-1] != 1:
        raise ValueError(f"shared_gate: expected shape [1, {x.shape[-1]}], got {list(gate.shape)}")
    ids, weights = route(logits, 1, "sigmoid", normalize=False)
    return expert_ffn(x, ids, weights, gate_up, down, **form)


def in_one_call(
    x: Array,
    router: Array,
    gate_up: Any,
    down: Any,
    top_k: int,
    router_bias: Array | None,
    returns_routing: bool,
    options: dict[str, Any],
) -> tuple[Array, ...] | None:
    """For a few tokens that need no gradient: y, and on request the routing. Else None."""
    if x.dtype != getattr(router, "dtype", None):
        return None
    arguments = with_defaults(_DEFAULTS, options)
    arguments |= {"x": x, "router": router, "gate_up": gate_up, "down": down, "top_k": top_k}
    arguments |= {"router_bias": router_bias, "returns_routing": returns_routing}
    arguments["cache"] = number_of(arguments["cache"])
    return lazy.try_on_torch("layer", spell_out(arguments))  # type: ignore[no-any-return]


def _may_take_one_call(x: Array, router: Array, extras: tuple[Any, ...]) -> bool:
    _, float32_logits, shared_expert, shared_gate = extras
    if not (is_torch(x) and is_torch(router)) or is_traced(x) or x.is_nested or router.is_nested:
        return False
    is_plain = not float32_logits and shared_expert is None and shared_gate is None
    return is_plain and x.ndim > 1 and x.numel() <= FEW_TOKENS * x.shape[-1]


def layer(
    x: Array,
    router: Array,
    gate_up: Any,
    down: Any,
    top_k: int,
    *,
    router_bias: Array | None = None,
    float32_logits: bool = False,
    shared_expert: Sequence[Any] | None = None,
    shared_gate: Array | None = None,
    return_routing: bool = False,
    **options: Any,
) -> Any:
    """Routes each token of `x` [..., H] by `router` [E, H], and runs it through its experts.

    The `options` are `route`'s and `expert_ffn`'s, and `batch_invariant` covers the router too.
    `router_bias` [E] is added to the logits. These have the dtype of `x`, but are float32 with
    `float32_logits`, or if the router has another dtype.

    `shared_expert` is (gate_up, down) or (gate, up, down): one expert's matrices, in the others'
    layout and with their activation. With `shared_gate` [1, H], its result is multiplied by
    sigmoid(shared_gate x). With `return_routing`, the result is (y, logits, ids, weights).
    """
    extras = router_bias, float32_logits, shared_expert, shared_gate
    results = None
    if _may_take_one_call(x, router, extras) and "out" not in options:
        results = in_one_call(x, router, gate_up, down, top_k, router_bias, return_routing, options)
    if results is None:
        x, logits, ids, weights, rest = before_experts((x, router, top_k), extras, options)
        held = _shape_of(gate_up)
        if len(held) == 3 and held[0] != router.shape[0] and rest.get("expert_map") is None:
            raise ValueError(
                f"router: expected a row for each of {held[0]} experts, got {list(router.shape)}"
            )
        results = expert_ffn(x, ids, weights, gate_up, down, **rest), logits, ids, weights
    return results if return_routing else results[0]


def before_experts(
    inputs: tuple[Any, ...],
    extras: tuple[Any, ...],
    options: dict[str, Any],
) -> tuple[Array, Array, Array, Array, dict[str, Any]]:
    """`layer` up to its routed experts: x, logits, ids, weights, and `expert_ffn`'s options."""
    x, router, top_k = inputs
    router_bias, float32_logits, shared_expert, shared_gate = extras
    x, invariant = with_local_shape("x", x), options.get("batch_invariant", False)
    logits = _logits("router", x, router, router_bias, float32_logits, invariant)
    mapped = getattr(options.get("expert_map"), "shape", ())
    if mapped and math.prod(mapped) != router.shape[0]:
        raise ValueError(
            f"router: expected a row for each of expert_map's {math.prod(mapped)} entries, "
            f"got {list(router.shape)}"
        )
    of_route = {name: value for name, value in options.items() if name in _OF_ROUTE}
    rest = {name: value for name, value in options.items() if name not in _OF_ROUTE}
    ids, weights = route(logits, top_k, **of_route)
    if shared_expert is not None:
        rest["shared"] = _run_shared_expert(x, shared_expert, shared_gate, options)
    elif shared_gate is not None:
        raise ValueError("shared_gate: expected none without a shared expert, got one")
    return x, logits, ids, weights, rest
