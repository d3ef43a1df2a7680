"""GGUF's types, read where they lie, against what the `gguf` package decodes."""

from functools import partial

import ffn_reference as reference
import numpy as np
import pytest
import torch
from ffn_reference import assert_like_float64, differentiate, problem
from test_ffn import grouped, split

import moekit
from moekit import QuantizedWeights, quantize_weights
from moekit._core.formats import FORMATS

gguf = pytest.importorskip("gguf")

OWN = "fp8", "mxfp4", "nvfp4", "int4"
TYPES = {
    name: gguf.GGMLQuantizationType[name.removeprefix("gguf_").upper()]
    for name in FORMATS
    if name not in OWN
}


def random_blocks(name, shape):
    """Random bytes, but for blocks whose weights are not of a usual size, and what they mean."""
    weights, size = gguf.GGML_QUANT_SIZES[TYPES[name]]
    count = np.prod(shape) // weights
    drawn = np.random.default_rng(count).integers(256, size=(2000, size), dtype=np.uint8)
    with np.errstate(all="ignore"):
        largest = abs(gguf.dequantize(drawn, TYPES[name])).max(1)
    usual = drawn[(largest > 0.02) & (largest < 0.5)]
    assert len(usual) > 10
    blocks = usual[np.random.default_rng(0).integers(len(usual), size=count)]
    blocks = blocks.reshape(*shape[:2], -1)
    return blocks, gguf.dequantize(blocks, TYPES[name])


def placed(blocks, device, offset=1):
    memory = torch.empty(blocks.size + offset, dtype=torch.uint8, device=device)
    return memory[offset:].view(blocks.shape).copy_(torch.from_numpy(blocks))


def packed(given, device, **types):
    """The matrices as blocks, the same decoded, and the other arguments."""
    drawn = {name: random_blocks(types[name], given[name].shape) for name in types}
    weights = {n: QuantizedWeights(types[n], placed(drawn[n][0], device)) for n in types}
    exact = {name: torch.tensor(drawn[name][1], device=device).double() for name in types}
    return weights, exact, {name: given[name] for name in given.keys() - types.keys()}


def test_the_types_that_files_use_are_there():
    plain = {"q4_0", "q5_0", "q5_1", "q8_0", "iq4_nl", "iq4_xs", "gguf_mxfp4"}
    assert TYPES.keys() >= plain | {f"q{bits}_k" for bits in range(2, 7)}


@pytest.mark.parametrize("name", TYPES)
def test_decoding_at_any_address(device, name):
    blocks, expected = random_blocks(name, (2, 5, 512))
    for offset in 0, 1, 2, 7:
        weights = QuantizedWeights(name, placed(blocks, device, offset))
        assert weights.shape == expected.shape
        np.testing.assert_array_equal(weights.dequantize(torch.float32).cpu(), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("first", range(len(TYPES)), ids=list(TYPES))
def test_results_and_gradients_with_three_types(device, first, dtype):
    names = [list(TYPES)[(first + step) % len(TYPES)] for step in (0, 3, 7)]
    given = problem(device, 7, 256, 256, dtype, experts=3, top_k=2)
    rows = grouped(given)
    product = dict(rows=rows["rows"], offsets=rows["offsets"], matrices=given["down"])
    for function, arguments, types in (
        ("expert_ffn", split(given), dict(zip(("gate_up", "up", "down"), names, strict=True))),
        ("experts", rows, dict(gate_up=names[0], down=names[1])),
        ("grouped_mm", product, dict(matrices=names[0])),
    ):
        weights, exact, others = packed(arguments, device, **types)
        ours, theirs = getattr(moekit, function), getattr(reference, function)
        assert_like_float64(partial(ours, **weights), partial(theirs, **exact), others, dtype)


def test_a_mapped_file(tmp_path):
    blocks, expected = random_blocks("q6_k", (2, 3, 256))
    writer = gguf.GGUFWriter(tmp_path / "experts.gguf", "llama")
    writer.add_tensor("blk.0.ffn_down_exps.weight", blocks, raw_dtype=TYPES["q6_k"])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    (stored,) = gguf.GGUFReader(tmp_path / "experts.gguf").tensors
    weights = QuantizedWeights(stored.tensor_type.name.lower(), stored.data)
    y = moekit.grouped_mm(np.eye(256, dtype=np.float32), weights, np.int32([0, 0, 256]))
    np.testing.assert_allclose(y, expected[1].T, atol=1e-7)


@pytest.mark.parametrize(("name", "error"), [("q4_k", 0.075), ("q6_k", 0.02), ("q8_0", 0.006)])
def test_what_is_quantised_is_what_gguf_reads(device, name, error):
    matrix = torch.randn(2, 6, 512, device=device)
    weights = quantize_weights(matrix, name)
    assert weights.scales is None and weights.shape == matrix.shape
    decoded = torch.tensor(gguf.dequantize(weights.codes.cpu().numpy(), TYPES[name]), device=device)
    assert torch.equal(weights.dequantize(torch.float32), decoded)
    assert (decoded - matrix).std() < error


def test_layer_compiled_and_exported(device):
    given = problem(device, 5, 256, 32)
    weights, _, others = packed(given, device, gate_up="q4_k", down="q5_0")

    class Layer(torch.nn.Module):
        def forward(self, x, router):
            return moekit.layer(x, router, **weights, top_k=2)

    inputs = {"x": others["x"], "router": torch.randn(5, 256, device=device)}
    expected = differentiate(Layer(), inputs)
    compiled = torch.compile(Layer(), fullgraph=True, dynamic=True, backend="aot_eager")
    for other in compiled, torch.export.export(Layer(), (), inputs).module():
        torch.testing.assert_close(differentiate(other, inputs), expected, rtol=0, atol=0)
    torch.testing.assert_close(Layer()(**inputs), expected["y"], rtol=1e-4, atol=1e-4)


def test_jax():
    jax = pytest.importorskip("jax")
    weights, _, others = packed(problem("cpu", 5, 256, 32), "cpu", gate_up="q3_k", down="q8_0")
    expected = differentiate(partial(moekit.expert_ffn, **weights), others, torch.ones(5, 256))
    with jax.default_device(jax.devices("cpu")[0]):
        arrays = {name: jax.numpy.asarray(tensor.numpy()) for name, tensor in others.items()}
        for name, each in weights.items():
            arrays[name] = QuantizedWeights(each.format, jax.numpy.asarray(each.codes.numpy()))
        total = jax.jit(jax.grad(lambda x, rest: moekit.expert_ffn(x, **rest).sum()))
        np.testing.assert_array_equal(total(arrays.pop("x"), arrays), expected["x"].numpy())


def test_what_does_not_fit_is_refused_by_name():
    weights, _, others = packed(problem("cpu", 5, 256, 256), "cpu", gate_up="q4_k", down="q6_k")
    codes = weights["down"].codes
    for words, down in (
        ("down: expected rows of whole blocks of q4_k", QuantizedWeights("q4_k", codes)),
        ("down: expected rows of whole blocks of q6_k", QuantizedWeights("q6_k", codes[..., 1:])),
        (r"down: expected shape \[5, 256, 256\]", QuantizedWeights("q6_k", codes[:, 1:])),
        ("down: expected uint8", QuantizedWeights("q6_k", codes.float())),
        ("down's scales: expected none with q6_k", QuantizedWeights("q6_k", codes, codes)),
        ("down's scales: expected an array with fp8", QuantizedWeights("fp8", codes)),
    ):
        with pytest.raises((TypeError, ValueError), match=f"^{words}"):
            moekit.expert_ffn(**others, gate_up=weights["gate_up"], down=down)
    with pytest.raises(ValueError, match=r"^codes: expected rows of whole blocks of q4_k"):
        QuantizedWeights("q4_k", codes).dequantize()
    for words, arguments in (
        ("matrix: expected rows of a multiple of 256 with q4_k, got 96", ["q4_k"]),
        ("format: expected one that moekit can make, got q5_0", ["q5_0"]),
        ("group: expected 32 or None with q8_0, got 16", ["q8_0", 16]),
    ):
        with pytest.raises(ValueError, match=f"^{words}"):
            quantize_weights(torch.zeros(2, 4, 96), *arguments)
