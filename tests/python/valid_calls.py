"""A valid call of each public operation, with every tensor that it can take."""

from functools import partial

import torch

import moekit

PLAN_FIELDS = ("counts", "offsets", "rows", "slots", "invalid")
INT4_FIELDS = ("codes", "scales", "zero_points")


def flatten(result):
    if isinstance(result, moekit.Plan):
        result = [getattr(result, field) for field in PLAN_FIELDS]
    if isinstance(result, moekit.QuantizedWeights):
        result = [result.codes, result.scales, result.global_scales, result.zero_points]
    if isinstance(result, (tuple, list)):
        return [tensor for part in result for tensor in flatten(part)]
    return [] if result is None else [result]


def _call(function, options, **tensors):
    """`a__codes` and `a__scales` make the pair `a`, and `plan__rows` and so on a plan."""
    arguments = {name: tensor for name, tensor in tensors.items() if "__" not in name}
    for name in {name.partition("__")[0] for name in tensors.keys() - arguments.keys()}:
        if name == "plan":
            arguments[name] = moekit.Plan(*(tensors.get(f"plan__{field}") for field in PLAN_FIELDS))
        elif f"{name}__zero_points" in tensors:
            parts = {part: tensors[f"{name}__{part}"] for part in INT4_FIELDS}
            arguments[name] = moekit.QuantizedWeights("int4", **parts)
        else:
            arguments[name] = tensors[f"{name}__codes"], tensors[f"{name}__scales"]
    return flatten(function(**arguments, **options))


def _fp8(name, tensor, block_rows=1):
    codes, scales = moekit.quantize(tensor, block_rows=block_rows)
    return {f"{name}__codes": codes, f"{name}__scales": scales}


def _int4(name, tensor):
    weights = moekit.quantize_weights(tensor, "int4", 16, zero_points=True)
    return {f"{name}__{part}": getattr(weights, part) for part in INT4_FIELDS}


def valid_calls(device):
    """For each name, a function from tensors by name to a list of results, and those tensors."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(shape, generator=generator).to(device)

    x, logits, bias, mask = normal(6, 16), normal(6, 4), normal(4), normal(6) < 1
    ids, weights = moekit.route(logits, 2)
    made = moekit.plan(ids, 4, 2)
    rows, counts, offsets = moekit.permute(x, made), made.counts, made.offsets
    plan = dict(plan__rows=made.rows, plan__slots=made.slots)
    stacks = dict(gate_up=normal(4, 8, 16), up=normal(4, 8, 16), down=normal(4, 16, 8))
    biases = dict(gate_up_bias=normal(4, 16), down_bias=normal(4, 16))
    fp8_stacks = {k: v for name in stacks for k, v in _fp8(name, stacks[name], 128).items()}
    slots = dict(x=x, ids=ids, weights=weights, shared=normal(6, 16))
    slots["expert_map"] = torch.tensor([2, -1, 0, 3], device=device)
    table = {
        "route": (dict(top_k=2), dict(logits=logits, bias=bias, mask=mask)),
        "route given": (dict(top_k=2), dict(logits=logits, ids=ids)),
        "route_backward": ({}, dict(grad_weights=weights, logits=logits, ids=ids, mask=mask)),
        "plan": (dict(num_experts=4), dict(ids=ids)),
        "block_experts": (dict(block=2), dict(plan, plan__counts=counts, plan__offsets=offsets)),
        "permute": ({}, dict(x=x, **plan)),
        "permute FP8": ({}, _fp8("x", x) | plan),
        "route_permute": (dict(top_k=2), dict(x=x, logits=logits, bias=bias, mask=mask)),
        "combine": ({}, dict(rows=rows, weights=weights, **plan)),
        "combine FP8": (dict(dtype="float32"), dict(_fp8("rows", rows), weights=weights, **plan)),
        "combine_backward": ({}, dict(grad_y=x, rows=rows, weights=weights, **plan)),
        "quantize": ({}, dict(x=x)),
        "dequantize": ({}, dict(zip(("codes", "scales"), moekit.quantize(x), strict=True))),
        "activate": ({}, dict(x=x, weights=normal(6))),
        "activate_backward": ({}, dict(grad_y=normal(6, 8), x=x, weights=normal(6))),
        "grouped_mm": (
            {},
            dict(
                rows=rows,
                matrices=stacks["down"].mT.contiguous(),
                offsets=offsets,
                bias=normal(4, 8),
            ),
        ),
        "grouped_mm FP8": (
            {},
            dict(_fp8("matrices", stacks["up"], 128), rows=rows, offsets=offsets),
        ),
        "grouped_mm INT4": (
            {},
            dict(_fp8("rows", rows), **_int4("matrices", stacks["up"]), offsets=offsets),
        ),
        "quantize_weights": (dict(format="nvfp4"), dict(matrix=stacks["up"])),
        "experts": ({}, dict(rows=rows, offsets=offsets, **stacks, **biases)),
        "expert_ffn": ({}, slots | stacks | biases),
        "expert_ffn FP8": ({}, slots | fp8_stacks | biases),
        "count": (dict(num_experts=4), dict(ids=ids, mask=mask)),
        "balance_loss": ({}, dict(logits=logits, ids=ids, mask=mask)),
        "balance_loss counted": ({}, dict(logits=logits, counts=counts)),
        "z_loss": ({}, dict(logits=logits, mask=mask)),
        "balance_bias": ({}, dict(bias=bias, counts=counts)),
        "random_routing": ({}, dict(ids=ids, weights=weights, draws=normal(6).abs())),
        "drop": (dict(num_experts=4), dict(ids=ids, capacity=counts // 2, weights=weights)),
        "share_capacity": ({}, dict(counts=torch.stack([counts, counts]), capacities=counts + 1)),
    }

    def function(name):
        if name == "block_experts":
            return lambda plan, block: plan.block_experts(block)
        return getattr(moekit, name.partition(" ")[0])

    return {
        name: (partial(_call, function(name), options), tensors)
        for name, (options, tensors) in table.items()
    }
