"""Layers in host memory, their resident twins, and routes with favourites."""

import dataclasses

import torch

import moekit

PARTS = "codes", "scales", "global_scales", "zero_points"


def parts(matrices):
    if isinstance(matrices, torch.Tensor):
        return {"codes": matrices}
    return {name: part for name in PARTS if (part := getattr(matrices, name)) is not None}


def on(device, matrices):
    if isinstance(matrices, torch.Tensor):
        return matrices.to(device)
    return dataclasses.replace(matrices, **{n: p.to(device) for n, p in parts(matrices).items()})


def size_of(layers):
    return sum(p.nbytes for layer in layers for m in layer for p in parts(m).values())


def matrices(experts, outputs, inputs, format=None, dtype=torch.bfloat16, **options):
    floats = (torch.randn(experts, outputs, inputs) / inputs**0.5).to(dtype)
    return moekit.quantize_weights(floats, format, **options) if format else floats


def make_layers(count, experts=16, hidden=64, width=32, format=None, apart=False, **options):
    shapes = [(width, hidden)] * 2 if apart else [(2 * width, hidden)]
    return [
        tuple(matrices(experts, *shape, format, **options) for shape in [*shapes, (hidden, width)])
        for _ in range(count)
    ]


def batch(device, tokens, layer, top_k=2, dtype=torch.bfloat16, hidden=None):
    """x, ids and weights. Later experts are chosen more often, and a few slots are empty."""
    experts, hidden = layer[-1].shape[0], hidden or layer[-1].shape[1]
    keys = torch.rand(tokens, experts) * torch.linspace(0.6, 1, experts)
    ids = keys.topk(top_k).indices.masked_fill(torch.rand(tokens, top_k) < 0.05, -1)
    arrays = torch.randn(tokens, hidden).to(dtype), ids, torch.rand(tokens, top_k) + 0.25
    return tuple(array.to(device) for array in arrays)


def run(inputs, layer, **options):
    gate_up, *ups, down = layer
    return moekit.expert_ffn(*inputs, gate_up, down, up=ups[0] if ups else None, **options)


def resident(inputs, layer, **options):
    return run(inputs, [on(inputs[0].device, m) for m in layer], **options)


def assert_near(got, expected):
    """Two back ends round the same three times, and may each be a step off in any of them."""
    steps = 4 * torch.finfo(got.dtype).eps if got.element_size() == 2 else 2e-5
    error = (got.float() - expected.float()).abs().amax(-1)
    assert (error <= steps * expected.float().abs().amax(-1)).all(), error.max()
