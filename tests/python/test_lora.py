"""The adapters of `expert_ffn` and its relatives, against merged matrices in float64."""

import ffn_reference as reference
import numpy as np
import pytest
import torch
from ffn_reference import SCALES, adapted, assert_near, differentiate, problem, widened

import moekit


def with_factors(arguments, rank=4, dtype=torch.float32):
    """Each b lies as PEFT's does."""
    factors = {}
    for name in SCALES:
        (count, outputs, inputs), device = arguments[name].shape, arguments[name].device
        factors[f"{name}_a"] = torch.randn(count, rank, inputs, device=device) / inputs**0.5
        factors[f"{name}_b"] = torch.randn(outputs, rank, count, device=device).permute(2, 0, 1)
        factors[f"{name}_b"] /= 2 * rank**0.5
    return arguments | {name: factor.to(dtype) for name, factor in factors.items()}


def merged(function):
    def call(**arguments):
        for name, scale in SCALES.items():
            change = scale * arguments.pop(f"{name}_b") @ arguments.pop(f"{name}_a")
            arguments[name] = arguments[name] + change
        return function(**arguments)

    return call


def assert_like_merged(ours, theirs, arguments, dtype, exact_arguments=None, names=None):
    got = differentiate(adapted(ours), arguments, names=names)
    exact = differentiate(merged(theirs), widened(exact_arguments or arguments), names=names)
    for name in exact:
        assert got[name].dtype == (dtype if name == "y" else arguments[name].dtype), name
        assert_near(name, got[name], exact[name], dtype)


@pytest.mark.parametrize(
    ("dtype", "of_factors"),
    [(torch.float32,) * 2, (torch.bfloat16, torch.float32), (torch.float16,) * 2],
)
@pytest.mark.parametrize("tokens", [1, 70])
def test_expert_ffn(device, dtype, of_factors, tokens):
    arguments = with_factors(problem(device, tokens, 64, 40, dtype), 24, of_factors)
    assert_like_merged(moekit.expert_ffn, reference.expert_ffn, arguments, dtype)


def test_experts(device):
    arguments = with_factors(problem(device, 50, 33, 17))
    arguments["rows"] = arguments.pop("x")
    del arguments["ids"], arguments["weights"]
    arguments["offsets"] = torch.tensor([2, 9, 9, 30, 47, 47], device=device)
    assert_like_merged(moekit.experts, reference.experts, arguments, torch.float32)


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "int4", "fp8", "q4_k"])
def test_over_packed_weights(device, format):
    arguments = with_factors(problem(device, 90, 256, 256, torch.bfloat16), 16)
    packed = {name: moekit.quantize_weights(arguments[name], format) for name in SCALES}
    decoded = arguments | {name: each.dequantize(torch.float32) for name, each in packed.items()}
    names = [n for n, a in arguments.items() if reference.is_float(a) and n not in SCALES]
    pair = moekit.expert_ffn, reference.expert_ffn
    assert_like_merged(*pair, arguments | packed, torch.bfloat16, decoded, names)


@pytest.mark.parametrize("tokens", [2, 40])
def test_layer_adapts_only_the_routed_experts(device, tokens):
    arguments = with_factors(problem(device, tokens, 32, 16))
    del arguments["ids"], arguments["weights"]
    arguments |= {"router": torch.randn(5, 32, device=device), "top_k": 2}
    for extra in {}, {"shared_expert": (arguments["gate_up"][0], arguments["down"][0])}:
        got, expected = (how(moekit.layer)(**arguments, **extra) for how in (adapted, merged))
        torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


def test_a_small_adapter_is_not_rounded_away(device):
    """Added to bfloat16 weights, most of a change of 0.1% would be lost."""
    arguments = with_factors(problem(device, 512, 128, 64, torch.bfloat16))
    nothing = arguments | {f"{name}_b": arguments[f"{name}_b"] * 0 for name in SCALES}
    small = arguments | {f"{name}_b": arguments[f"{name}_b"] / 1000 for name in SCALES}
    got = adapted(moekit.expert_ffn)(**small).double() - adapted(moekit.expert_ffn)(**nothing)
    exact = [merged(reference.expert_ffn)(**widened(each)) for each in (small, nothing)]
    wanted = exact[0] - exact[1]
    assert float((got * wanted).sum() / wanted.square().sum()) == pytest.approx(1, abs=0.06)


@pytest.mark.parametrize("format", [None, "nvfp4"])
def test_a_sampler_and_a_trainer_agree(device, format):
    arguments = with_factors(problem(device, 600, 128, 64, torch.bfloat16), 20)
    if format:
        arguments |= {name: moekit.quantize_weights(arguments[name], format) for name in SCALES}
    arguments["batch_invariant"] = True
    trained = differentiate(adapted(moekit.expert_ffn), arguments, names=["down_a"])["y"]
    for count in 1, 3, 40:
        few = {name: arguments[name][7 : 7 + count] for name in ("x", "ids", "weights")}
        few |= {f"{name}_b": arguments[f"{name}_b"].contiguous() for name in SCALES if count == 3}
        assert torch.equal(adapted(moekit.expert_ffn)(**arguments | few), trained[7 : 7 + count])


@pytest.mark.parametrize(("tokens", "invariant"), [(1, False), (1, True), (60, False)])
def test_autocast(device, tokens, invariant):
    arguments = with_factors(problem(device, tokens, 32, 16, experts=12))

    def ours(**arguments):
        with torch.autocast(device, torch.bfloat16):
            return moekit.expert_ffn(**arguments, batch_invariant=invariant)

    got = differentiate(adapted(ours), arguments)
    for name, exact in differentiate(merged(reference.expert_ffn), widened(arguments)).items():
        assert (got[name] - exact).norm() <= 0.03 * exact.norm(), name


def test_one_graph(device):
    arguments = with_factors(problem(device, 20, 32, 16))
    compiled = torch.compile(adapted(moekit.expert_ffn), fullgraph=True, backend="aot_eager")
    expected = differentiate(adapted(moekit.expert_ffn), arguments)
    torch.testing.assert_close(differentiate(compiled, arguments), expected, rtol=0, atol=0)


def test_numpy_and_jax():
    jax = pytest.importorskip("jax")
    arguments = with_factors(problem("cpu", 20, 32, 16))
    arguments["ids"] = arguments["ids"].int()
    expected = differentiate(adapted(moekit.expert_ffn), arguments, grad=torch.ones(20, 32))
    arrays = {name: tensor.numpy() for name, tensor in arguments.items()}
    np.testing.assert_array_equal(adapted(moekit.expert_ffn)(**arrays), expected["y"])
    with jax.default_device(jax.devices("cpu")[0]):
        arrays = {name: jax.numpy.asarray(array) for name, array in arrays.items()}
        factors = {name: arrays[name] for name in arrays if name.endswith(("_a", "_b"))}
        total = jax.jit(jax.grad(lambda f: adapted(moekit.expert_ffn)(**arrays | f).sum()))
        for name, gradient in total(factors).items():
            np.testing.assert_allclose(gradient, expected[name], rtol=1e-5, atol=1e-5)


def test_refusals():
    arguments = problem("cpu", 4, 32, 16)
    a, b = torch.zeros(5, 2, 32), torch.zeros(5, 32, 2)
    for lora, error, words in [
        ((a, b), TypeError, r"gate_up_lora: expected \(a, b, scale\)"),
        ((a, b, None), TypeError, r"gate_up_lora: expected \(a, b, scale\)"),
        ((a, b, "2"), TypeError, "gate_up_lora's scale"),
        ((a, b, torch.ones((), requires_grad=True)), TypeError, "gate_up_lora's scale"),
        ((a, b, float("inf")), ValueError, "gate_up_lora's scale"),
        ((a[0], b, 1), ValueError, "gate_up_lora's a: expected three dimensions"),
        ((a, b.mT, 1), ValueError, r"gate_up_lora's b: expected shape \[5, 32, 2\]"),
        ((a.double(), b, 1), TypeError, "gate_up_lora's a"),
    ]:
        with pytest.raises(error, match=words):
            moekit.expert_ffn(**arguments, gate_up_lora=lora)
