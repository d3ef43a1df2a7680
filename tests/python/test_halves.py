"""FP8 gates and ups whose tiles fit both a whole matrix and two halves."""

import io
from dataclasses import replace
from functools import partial
from pathlib import Path

import ffn_reference as reference
import pytest
import torch
from ffn_reference import assert_like_float64, differentiate, problem
from test_ffn import grouped

import moekit
from moekit import QuantizedWeights, quantize_weights

STORED = Path(__file__).parents[1] / "abi"


def joined(matrix):
    """Its halves quantised apart, with ups whose scales are far from the gates'."""
    gates, ups = matrix.chunk(2, 1)
    parts = [quantize_weights(half, "fp8") for half in (gates, ups / 8)]
    codes, scales = (torch.cat([getattr(p, n) for p in parts], 1) for n in ("codes", "scales"))
    exact = torch.cat([part.dequantize(torch.float32) for part in parts], 1)
    return QuantizedWeights("fp8", codes, scales, halves=True), exact


@pytest.mark.parametrize("width", [224, 1376])
@pytest.mark.parametrize("halves", [True, False])
def test_either_layout_is_right_once_it_is_stated(device, width, halves):
    given = problem(device, 6, 32, width, experts=3, top_k=2)
    matrix, rows = given["gate_up"], grouped(given)
    if halves:
        weights, exact = joined(matrix)
    else:
        weights = quantize_weights(matrix, "fp8")
        exact = moekit.dequantize(weights.codes, weights.scales, torch.float32, block_rows=128)
    assert weights.halves is halves and torch.equal(weights.dequantize(torch.float32), exact)
    product = dict(rows=rows["rows"], offsets=rows["offsets"], matrices=matrix)
    for name, arguments in ("expert_ffn", given), ("experts", rows), ("grouped_mm", product):
        key = "matrices" if name == "grouped_mm" else "gate_up"
        others = {each: value for each, value in arguments.items() if each != key}
        ours = partial(getattr(moekit, name), **{key: weights})
        theirs = partial(getattr(reference, name), **{key: exact.double()})
        assert_like_float64(ours, theirs, others, torch.float32)


@pytest.mark.parametrize("width", [224, 1376])
def test_a_layout_that_is_not_stated_is_refused(device, width):
    given = problem(device, 6, 32, width)
    x, ids, down = given["x"], given["ids"], given["down"]
    weights = replace(joined(given["gate_up"])[0], halves=None)
    offsets, ep = (
        moekit.plan(ids, 5).offsets,
        moekit.ExpertParallel(None, 5, 3, 32, 6, x.dtype, device=device),
    )
    with ep:
        for call in (
            lambda w: moekit.expert_ffn(x, ids, None, w, down),
            lambda w: moekit.expert_ffn(x.as_subclass(Subclass), ids, None, w, down),
            lambda w: moekit.experts(x, offsets, w, down),
            lambda w: moekit.grouped_mm(x, w, offsets),
            lambda w: moekit.layer(x, x[:5], w, down, 2),
            lambda w: ep.expert_ffn(x, ids, None, w, down),
            lambda w: weights.dequantize(),
        ):
            for spelling in weights, (weights.codes, weights.scales):
                with pytest.raises(ValueError, match="halves: expected it to be stated"):
                    call(spelling)
    with pytest.raises(TypeError, match="halves: expected True, False or None, got 'no'"):
        replace(weights, halves="no")


class Subclass(torch.Tensor):
    """Its calls go through `torch.ops.moekit`."""


def test_the_statement_survives_saving_compiling_and_exporting(device):
    given = problem(device, 6, 32, 224)
    weights, file = joined(given.pop("gate_up"))[0], io.BytesIO()
    expected = differentiate(partial(moekit.expert_ffn, gate_up=weights), given)
    torch.save([weights, replace(weights, halves=None)], file)
    loaded, unstated = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert unstated.halves is None

    class Layer(torch.nn.Module):
        def forward(self, x, ids, weights, down):
            return moekit.expert_ffn(x, ids, weights, loaded, down)

    compiled = torch.compile(Layer(), fullgraph=True, backend="aot_eager")
    for other in compiled, torch.export.export(Layer(), (), given).module():
        torch.testing.assert_close(differentiate(other, given), expected, rtol=0, atol=0)


def test_the_statement_passes_through_jit():
    jax = pytest.importorskip("jax")
    weights, exact = joined(torch.randn(1, 448, 16))
    parts = [part.numpy() for part in (weights.codes.view(torch.uint8), weights.scales)]
    with jax.default_device(jax.devices("cpu")[0]):
        ours = QuantizedWeights("fp8", *map(jax.numpy.asarray, parts), halves=True)
        assert (jax.jit(lambda w: w.dequantize("float32"))(ours) == exact.numpy()).all()


def test_what_the_release_stored_means_what_it_did():
    """moekit 0.1.0 and PyTorch 2.10 saved QuantizedWeights of each layout, a packed module of each,
    and a program that multiplies by all of them, with its results."""
    stored = torch.load(STORED / "released_weights.pt", weights_only=False)
    x = stored["x"].requires_grad_()
    program = torch.export.load(STORED / "released_weights.pt2").module()
    results = program(x)
    torch.testing.assert_close(results, stored["results"])
    (grad,) = torch.autograd.grad(sum(y.sum() for y in results), x)
    torch.testing.assert_close(grad, stored["grad"], rtol=1e-4, atol=1e-4)
    for weights, module, y in zip(stored["weights"], stored["modules"], results, strict=False):
        for each in weights, module.weights():
            assert torch.equal(moekit.grouped_mm(x, each, None), y)
