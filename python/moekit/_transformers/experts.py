"""The experts implementation "moekit": `expert_ffn`, or its steps one by one."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from moekit._core.formats import whole_if_it_fits
from moekit._ops.activation import activate
from moekit._ops.ffn import expert_ffn, grouped_mm
from moekit._ops.routing import Plan
from moekit._ops.routing import plan as make_plan
from moekit._ops.rows import combine, permute
from moekit._ops.weights import Lora, QuantizedWeights
from moekit._torch.autocast import is_few
from moekit._torch.gate import autocast_dtype
from moekit._torch.products import grouped_product
from moekit._transformers.cached import cached_of
from moekit._transformers.choice import cast_is_costly, cast_pays, own_products_win
from moekit._transformers.gates import own_gate
from moekit._transformers.packed import Packed
from moekit._transformers.settings import Form, settings_of, switch_on

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_ROWS_WORTH_A_CAST = 512  # an expert; going by peak rates, AMX multiplies that many meanwhile


def check_weights(experts: Any) -> None:
    down = getattr(experts, "down_proj", None)
    if down is None or isinstance(down, Packed):  # FSDP1 puts it away
        return
    if down.dtype == torch.float8_e4m3fn and hasattr(experts, "down_proj_scale_inv"):
        if tuple(experts.block_size or ()) != (128, 128):
            raise TypeError(f"model: expected FP8 in blocks of 128 x 128, got {experts.block_size}")
        if getattr(experts, "has_gate", True) and (width := down.shape[-1]) % 128 > 64:
            raise ValueError(
                f"model: FP8 experts of width {width} have as many scales tiled apart as joined, "
                "and transformers has not kept which they were; open them with moekit.load"
            )
    elif down.dtype not in _FLOATS:
        raise TypeError(
            "model: expected float32, float16, bfloat16 or block-scaled FP8 experts, "
            f"got {down.dtype}"
        )


def _matrices(experts: Any, name: str, weight: Tensor | Packed) -> Any:
    if isinstance(weight, Packed):
        return weight.weights()
    if weight.element_size() > 1:
        return weight
    scales = getattr(experts, f"{name}_scale_inv")  # transformers tiles the joined matrix
    return QuantizedWeights("fp8", weight, scales, halves=whole_if_it_fits(weight, scales))


def _clear_padding(rows: Tensor, plan: Plan) -> Tensor:
    """Grouped products leave the rows past the last expert unwritten, forward and backward. That
    matters only to code with parameters of its own, whose gradients sum over all rows."""
    return rows.masked_fill((plan.slots < 0).unsqueeze(1), 0) if rows.requires_grad else rows


def for_product(x: Tensor, weight: Tensor | Packed) -> Tensor:
    """Tokens take autocast's type or, if they have 16 bits, that of float weights."""
    if dtype := autocast_dtype(x):
        return x.to(dtype)
    if isinstance(weight, Packed):
        return x
    keeps_type = x.dtype in (weight.dtype, torch.float32) or weight.element_size() == 1
    return x if keeps_type else x.to(weight.dtype)


def _project(experts: Any, form: Form, name: str, rows: Tensor, plan: Plan) -> Any:
    weight = getattr(experts, name)
    rows = for_product(rows, weight)
    bias = getattr(experts, f"{name}_bias") if form.has_bias else None
    product: Any = partial(grouped_mm, rows, offsets=plan.offsets, **form.product)
    if not isinstance(weight, Packed) or weight.up is None:
        return product(_matrices(experts, name, weight), bias=bias)
    of_gates, of_ups = (None, None) if bias is None else bias.chunk(2, -1)
    gates = product(weight.weights(), bias=of_gates)
    return torch.cat([gates, product(weight.up.weights(), bias=of_ups)], -1)


def _casting_one_by_one(rows: Tensor, stack: Tensor, transposed: bool, plan: Plan) -> Tensor:
    """An expert's cast stays in the cache for its product, and an idle one needs none."""
    counts = plan.counts.tolist()
    *parts, padding = rows.split([*counts, len(rows) - sum(counts)])
    results = [
        part @ (matrix if transposed else matrix.T).to(rows.dtype)
        for part, matrix in zip(parts, stack.unbind(), strict=True)
        if len(part)
    ]
    return torch.cat([*results, rows.new_zeros(len(padding), stack.shape[2 if transposed else 1])])


def _project_by_torch(experts: Any, form: Form, name: str, rows: Tensor, plan: Plan) -> Any:
    weight = _matrices(experts, name, getattr(experts, name))
    if isinstance(weight, QuantizedWeights):
        weight = weight.dequantize(rows.dtype)
    dtype = autocast_dtype(rows) or weight.dtype
    rows = rows if rows.dtype == dtype else rows.to(dtype)
    is_transposed = getattr(experts, "is_transposed", True)
    if cast_is_costly(rows, len(rows), weight):
        result = _casting_one_by_one(rows, weight, is_transposed, plan)
    else:
        weight = (weight if is_transposed else weight.transpose(1, 2)).to(dtype)
        result = grouped_product(rows, weight, plan.ends)
    if not form.has_bias:
        return result
    # Padding's -1 picks an added row, which also absorbs padding's gradient.
    bias = torch.nn.functional.pad(getattr(experts, f"{name}_bias"), (0, 0, 0, 1))
    return result.add_(bias[plan.row_experts()])


def _project_with_adapter(
    experts: Any, form: Form, name: str, rows: Tensor, plan: Plan, lora: Lora
) -> Any:
    """In float32, as a small term would vanish beside a product that has been rounded."""
    (a, b, scale), dtype, wide = lora, for_product(rows, getattr(experts, name)).dtype, rows.float()
    product = partial(grouped_mm, offsets=plan.offsets, batch_invariant=form.batch_invariant)
    with torch.autocast(rows.device.type, enabled=False):
        term = product(product(wide, a) * scale, b)
        return (_project(experts, form, name, wide, plan) + term).to(dtype)


def _in_steps(
    experts: Any,
    form: Form,
    slots: tuple[Tensor, Tensor, Tensor],
    own_products: bool,
    lora: dict[str, Lora],
) -> Any:
    def project(name: str, option: str, rows: Tensor) -> Any:
        if option in lora:
            return _project_with_adapter(experts, form, name, rows, plan, lora[option])
        return (_project if own_products else _project_by_torch)(experts, form, name, rows, plan)

    x, ids, weights = slots
    plan = make_plan(ids, experts.num_experts)
    rows = permute(x, plan)
    if form.weights_on_input:
        factors = weights.flatten()[plan.slots.clamp(min=0), None].to(rows.dtype)
        rows, weights = rows * _clear_padding(factors, plan), torch.ones_like(weights)
    rows = project(form.first, "gate_up_lora", rows)
    if form.activation is None:
        rows = _clear_padding(own_gate(experts, _clear_padding(rows, plan)), plan)
    else:
        rows = activate(rows, **form.activation)
    rows = project("down_proj", "down_lora", rows)
    if form.has_norm:
        rows = experts._apply_post_expert_norm(
            _clear_padding(rows, plan), plan.row_experts().clamp(min=0).long()
        )
    return combine(rows, plan, weights)


def whole_arguments(
    experts: Any, form: Form, down: Tensor | Packed
) -> tuple[Any, Any, dict[str, Any]]:
    """`expert_ffn`'s gate_up, down and options. A parametrised `down` is costly to read twice."""
    options, first = form.whole or {}, form.first
    if form.has_bias:
        options = options | {
            "gate_up_bias": getattr(experts, f"{first}_bias"),
            "down_bias": experts.down_proj_bias,
        }
    if cached := cached_of(experts):
        options = options | {"cache": cached.cache}
        if torch.compiler.is_compiling():
            gate_up, *ups, down = cached.matrices
            return gate_up, down, options | {"up": ups[0] if ups else None}
    weight = getattr(experts, first)
    if isinstance(weight, Packed) and weight.up is not None:
        options = options | {"up": weight.up.weights()}
    return _matrices(experts, first, weight), _matrices(experts, "down_proj", down), options


def run(
    experts: Any,
    form: Form,
    tokens: Tensor,
    ids: Tensor,
    weights: Tensor,
    lora: dict[str, Lora] | None = None,
) -> Any:
    """`lora` has `expert_ffn`'s options for the adapters that PEFT has put around the experts."""
    down, lora = experts.down_proj, lora or {}
    x = for_product(tokens, down)
    if cached_of(experts):
        if form.whole is None:
            raise ValueError(f"model: cached experts need moekit's activation, but {form.why_not}")
        own_products = True
    elif not form.batch_invariant and cast_is_costly(x, ids.numel(), down):
        if not cast_pays(x.dtype, ids.numel(), down):
            with torch.autocast("cpu", enabled=False):
                return run(experts, form, tokens.to(down.dtype), ids, weights, lora).to(
                    tokens.dtype
                )
        is_huge = ids.numel() > _ROWS_WORTH_A_CAST * len(down)
        own_products = is_huge and own_products_win(x, ids.numel(), down)
    elif not (own_products := form.needs_own_products or own_products_win(x, ids.numel(), down)):
        # For a few rows, moekit's products need no cast.
        own_products = (
            down.dtype != x.dtype and bool(autocast_dtype(x)) and is_few(ids.numel(), down)
        )
    if form.whole is None or not (own_products or lora):
        y = _in_steps(experts, form, (x, ids, weights), own_products, lora)
    else:
        gate_up, down, options = whole_arguments(experts, form, down)
        options = options | lora
        y = expert_ffn(x, ids, weights, gate_up, down, **options)
    return y if y.dtype == tokens.dtype else y.to(tokens.dtype)


def forward(
    experts: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    lora: dict[str, Lora] | None = None,
) -> Any:
    # Experts that were built outside a model, from a config that names moekit, have no settings.
    settings = settings_of(experts) or switch_on(experts)
    return run(experts, settings.form(experts), hidden_states, top_k_index, top_k_weights, lora)
