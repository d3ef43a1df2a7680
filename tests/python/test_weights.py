"""Quantised weights: what their codes mean, and calls with them against float64.

test_load.py has the tensors that compressed-tensors packs.
"""

from functools import partial

import ffn_reference as reference
import ml_dtypes
import numpy as np
import pytest
import torch
from ffn_reference import assert_like_float64, differentiate, problem
from test_ffn import grouped, split, with_biases

import moekit
from moekit import QuantizedWeights, quantize_weights

RECIPES = {
    "fp8 tiles": dict(format="fp8"),
    "fp8 tensor": dict(format="fp8", group="tensor"),
    "fp8 row": dict(format="fp8", group="row"),
    "fp8 32": dict(format="fp8", group=32),
    "mxfp4": dict(format="mxfp4"),
    "nvfp4": dict(format="nvfp4"),
    "int4": dict(format="int4"),
    "int4 zero points": dict(format="int4", group=16, zero_points=True),
}
EACH_RECIPE = pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
BYTES = np.arange(256, dtype=np.uint8)


def meaning(data, name):
    return data.view(getattr(ml_dtypes, name)).astype(np.float32)


@pytest.mark.parametrize(
    ("format", "group", "scale_type"),
    [
        ("fp8", 32, "float8_e8m0fnu"),
        ("mxfp4", 32, "float8_e8m0fnu"),
        ("nvfp4", 16, "float8_e4m3fn"),
    ],
)
def test_every_byte_of_codes_with_every_scale(device, format, group, scale_type):
    nibbles = np.stack([BYTES & 15, BYTES >> 4], -1).ravel()
    values = meaning(*((BYTES, "float8_e4m3fn") if format == "fp8" else (nibbles, "float4_e2m1fn")))
    stored = np.tile(BYTES, (1, 256, 1)), np.tile(BYTES[:, None], (1, 1, len(values) // group))
    weights = QuantizedWeights(format, *(torch.tensor(part, device=device) for part in stored))
    with np.errstate(over="ignore", invalid="ignore"):
        expected = meaning(BYTES, scale_type)[:, None] * values
    np.testing.assert_array_equal(weights.dequantize(torch.float32)[0].cpu().numpy(), expected)


def test_every_int4_code_with_every_zero_point():
    codes, zeros = np.tile(BYTES, (1, 16, 1)), BYTES[:16].reshape(1, 16, 1)
    scales, nibbles = np.full((1, 16, 1), 0.1, np.float16), np.stack([BYTES & 15, BYTES >> 4], -1)
    for given, zero in (zeros, zeros), (None, 8):
        decoded = QuantizedWeights("int4", codes, scales, zero_points=given).dequantize()
        expected = (np.float32(nibbles.ravel()) - zero) * scales.astype(np.float32)
        np.testing.assert_array_equal(decoded, expected, strict=True)


def test_every_bfloat16_gets_ml_dtypes_nearest_e2m1():
    values = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).float().numpy()
    matrix = np.full((1, np.sum(abs(values) < 7), 32), 6, np.float32)  # so that each scale is 1
    matrix[0, :, 1] = values[abs(values) < 7]
    codes = quantize_weights(matrix, "mxfp4").codes[0, :, 0] >> 4
    assert (codes == matrix[0, :, 1].astype(ml_dtypes.float4_e2m1fn).view(np.uint8)).all()


def test_mxfp4_and_mxfp8_as_torchao_packs_them():
    from torchao.prototype.mx_formats.mx_tensor import MXTensor, ScaleCalculationMode

    matrix = torch.randn(3, 40, 96) * torch.logspace(-6, 3, 40)[:, None]
    for format, element in ("mxfp4", torch.float4_e2m1fn_x2), ("fp8", torch.float8_e4m3fn):
        theirs = MXTensor.to_mx(matrix, element, 32)
        ours = QuantizedWeights(format, theirs.qdata.view(torch.uint8), theirs.scale)
        assert torch.equal(ours.dequantize(torch.float32), theirs.dequantize(torch.float32))
    theirs = MXTensor.to_mx(matrix, torch.float4_e2m1fn_x2, 32, ScaleCalculationMode.EVEN)
    ours = quantize_weights(matrix, "mxfp4")
    assert torch.equal(ours.codes, theirs.qdata.view(torch.uint8))
    assert torch.equal(ours.scales, theirs.scale.view(torch.uint8))


def test_nvfp4_as_torchao_packs_it():
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

    matrix = torch.randn(40, 96)
    scale = per_tensor_amax_to_scale(matrix.abs().max())
    theirs = NVFP4Tensor.to_nvfp4(matrix, per_tensor_scale=scale)
    packed = theirs.qdata.view(torch.uint8)[None], theirs.scale[None], scale[None]
    for ours in QuantizedWeights("nvfp4", *packed), quantize_weights(matrix[None], "nvfp4"):
        # It multiplies the two scales first.
        torch.testing.assert_close(
            ours.dequantize(torch.float32)[0], theirs.dequantize(torch.float32), rtol=3e-7, atol=0
        )


@EACH_RECIPE
def test_quantising_loses_what_the_bits_allow(device, recipe):
    matrix = torch.randn(2, 160, 130, device=device, dtype=torch.bfloat16).mT
    weights = quantize_weights(matrix, **recipe)
    assert weights.shape == matrix.shape
    error = (weights.dequantize().float() - matrix).std()
    assert 0.02 < error < 0.03 if recipe["format"] == "fp8" else 0.06 < error < 0.12


def test_tiles_are_those_of_quantize(device):
    matrix = torch.randn(3, 130, 200, device=device)
    weights, (codes, scales) = (
        quantize_weights(matrix, "fp8"),
        moekit.quantize(matrix, block_rows=128),
    )
    assert torch.equal(weights.codes.view(torch.uint8), codes.view(torch.uint8))
    assert torch.equal(weights.scales, scales)


def packed(given, recipe):
    """The matrices quantised, the same decoded, and the other arguments."""
    names = given.keys() & {"gate_up", "up", "down", "matrices"}
    weights = {name: quantize_weights(given[name], **recipe) for name in names}
    exact = {name: weights[name].dequantize(torch.float32).double() for name in names}
    return weights, exact, {name: given[name] for name in given.keys() - names}


@EACH_RECIPE
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_results_and_gradients_are_those_of_the_decoded_weights(device, recipe, dtype):
    given = with_biases(problem(device, 30, 160, 96, dtype))
    rows = grouped(given)
    product = dict(rows=rows["rows"], offsets=rows["offsets"], matrices=given["gate_up"])
    for name, arguments in ("expert_ffn", given), ("experts", split(rows)), ("grouped_mm", product):
        weights, exact, others = packed(arguments, recipe)
        ours = partial(getattr(moekit, name), **weights)
        assert_like_float64(ours, partial(getattr(reference, name), **exact), others, dtype)


@pytest.mark.parametrize("name", ["fp8 tiles", "fp8 tensor", "nvfp4"])
def test_gates_and_ups_quantised_apart_and_then_joined(device, name):
    weights, exact, others = packed(split(problem(device, 30, 160, 192)), RECIPES[name])
    gate, up = weights.pop("gate_up"), weights.pop("up")
    joined = torch.cat([gate.codes, up.codes], 1), torch.cat([gate.scales, up.scales], 1)
    if name == "nvfp4":
        both = torch.stack([gate.global_scales, up.global_scales], 1)
        joined = QuantizedWeights("nvfp4", *joined, both)
        assert torch.equal(joined.dequantize(), torch.cat([gate.dequantize(), up.dequantize()], 1))
    ours = partial(moekit.expert_ffn, gate_up=joined, **weights)
    assert_like_float64(ours, partial(reference.expert_ffn, **exact), others, torch.float32)


def test_transposed_weights_are_quantised_as_they_are_stored(device):
    given = problem(device, 9, 64, 32)
    turned = given | {name: given[name].mT for name in ("gate_up", "down")}
    weights, exact, others = packed(turned, RECIPES["mxfp4"])
    theirs = partial(reference.expert_ffn, **{name: exact[name].mT for name in exact})
    ours = partial(moekit.expert_ffn, **weights, transposed=True)
    assert_like_float64(ours, theirs, others, torch.float32)


@pytest.mark.parametrize("quantize_tokens", [False, True])
def test_a_token_does_not_depend_on_its_batch(device, quantize_tokens):
    for recipe in RECIPES.values():
        weights, _, given = packed(problem(device, 200, 64, 32, torch.bfloat16), recipe)
        layer = partial(
            moekit.expert_ffn, **weights, batch_invariant=True, quantize_tokens=quantize_tokens
        )
        whole = differentiate(layer, given)["y"]
        for part in slice(0, 1), slice(17, 20), slice(100, 169):
            assert torch.equal(layer(**{name: given[name][part] for name in given}), whole[part])


@pytest.mark.parametrize("scale_format", ["float32", "ue8m0_packed"])
def test_fp8_rows_count_as_decoded(device, scale_format):
    given = grouped(problem(device, 30, 160, 64, torch.float16))
    pair = moekit.quantize(given.pop("rows"), scale_format, column_major=True)
    decoded = moekit.dequantize(*pair, torch.float16)
    got, expected = (
        differentiate(partial(moekit.experts, rows), given) for rows in (pair, decoded)
    )
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
    matrices = quantize_weights(given["gate_up"], "fp8")
    product = partial(moekit.grouped_mm, matrices=matrices, offsets=given["offsets"])
    assert torch.equal(product(pair, dtype=torch.float16), product(decoded))
    assert torch.equal(product(pair), product(moekit.dequantize(*pair)))


class Packed(torch.nn.Module):
    def __init__(self, weights):
        super().__init__()
        for name in "codes", "scales", "global_scales":
            self.register_buffer(name, getattr(weights["gate_up"], name))
        self.down = weights["down"]

    def forward(self, x, ids, weights):
        gate_up = QuantizedWeights("nvfp4", self.codes, self.scales, self.global_scales)
        return moekit.expert_ffn(x, ids, weights, gate_up, self.down)


def test_compiled_exported_and_under_autocast(device):
    weights, _, given = packed(problem(device, 9, 64, 32), RECIPES["nvfp4"])
    module = Packed(weights)
    expected = differentiate(module, given)
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    for other in compiled, torch.export.export(module, (), given).module():
        torch.testing.assert_close(differentiate(other, given), expected, rtol=0, atol=0)
    with torch.autocast(device, torch.bfloat16):
        y = module(**given)
    assert torch.equal(y, module(**given | {"x": given["x"].bfloat16()}))


def test_numpy_and_jax():
    jax = pytest.importorskip("jax")
    given, recipe = problem("cpu", 9, 64, 32), RECIPES["nvfp4"]
    weights, _, others = packed(given, recipe)
    expected = differentiate(partial(moekit.expert_ffn, **weights), others, torch.ones(9, 64))

    def converted(convert):
        arrays = {name: convert(tensor.numpy()) for name, tensor in given.items()}
        return arrays | {name: quantize_weights(arrays[name], **recipe) for name in weights}

    np.testing.assert_array_equal(moekit.expert_ffn(**converted(np.asarray)), expected["y"].numpy())
    with jax.default_device(jax.devices("cpu")[0]):
        arrays = converted(jax.numpy.asarray)
        total = jax.jit(jax.grad(lambda x, rest: moekit.expert_ffn(x, **rest).sum()))
        np.testing.assert_array_equal(total(arrays.pop("x"), arrays), expected["x"].numpy())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("int8",), "format: expected one of 'fp8', .*'mxfp4', .*, got 'int8'"),
        (("mxfp4", 16), "group: expected 32 or None with mxfp4, got 16"),
        (("nvfp4", "row"), "group: expected 16 or None with nvfp4, got 'row'"),
        (("int4", 48), "group: expected a power of two from 16 on, got 48"),
        (("int4", 64), "matrix: expected rows of whole groups of 64, got 96"),
        (("int4", "tensor"), "group: expected a number or 'row' with int4"),
        (("fp8", "column"), "group: expected one of 'row', 'tensor', got 'column'"),
    ],
)
def test_a_recipe_that_does_not_fit_is_refused(arguments, words):
    with pytest.raises(ValueError, match=words):
        quantize_weights(torch.zeros(2, 4, 96), *arguments)


def test_parts_that_do_not_fit_are_refused_by_name():
    weights, _, given = packed(problem("cpu", 9, 64, 32), RECIPES["mxfp4"])
    down = weights.pop("down")
    layer = partial(moekit.expert_ffn, **given, **weights)
    with pytest.raises(ValueError, match=r"down's scales: expected shape \[5, 64, 2\] for nvfp4"):
        layer(down=QuantizedWeights("nvfp4", down.codes, down.scales))
    with pytest.raises(TypeError, match="down: expected uint8, got int8"):
        layer(down=QuantizedWeights("mxfp4", down.codes.view(torch.int8), down.scales))
    with pytest.raises(ValueError, match="format: expected one of"):
        QuantizedWeights("nf4", down.codes, down.scales)
