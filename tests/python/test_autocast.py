"""A small batch under autocast costs what its experts do."""

import contextlib
import math

import ffn_reference as reference
import pytest
import torch
from ffn_reference import assert_like_float64, differentiate, problem
from torch.profiler import ProfilerActivity, profile

import moekit

EXPERTS, HIDDEN, WIDTH = 24, 32, 16
TYPES = [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float16)]


def calls(device, stored, tokens=1):
    """Each function's arguments, for `tokens` of three slots."""
    routed = problem(device, tokens, HIDDEN, WIDTH, stored, experts=EXPERTS)
    routed["down_bias"] = torch.randn(EXPERTS, HIDDEN, device=device).to(stored)
    plan = moekit.plan(routed["ids"], EXPERTS)
    rows = {"rows": moekit.permute(routed["x"], plan), "offsets": plan.offsets}
    stacks = {name: routed[name] for name in ("gate_up", "down", "down_bias")}
    router = torch.randn(EXPERTS, HIDDEN, device=device).to(stored)
    return {
        "expert_ffn": routed | {"shared": routed["x"].flip(1)},
        "experts": rows | stacks,
        "grouped_mm": rows | {"matrices": routed["down"].mT, "bias": routed["down"][:, 0]},
        "layer": stacks | {"x": routed["x"], "router": router, "top_k": 3},
    }


@contextlib.contextmanager
def never_waiting(device):
    with contextlib.ExitStack() as stack:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("error")
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
        yield


@pytest.mark.parametrize(("stored", "dtype"), TYPES, ids=str)
@pytest.mark.parametrize("invariant", [False, True])
def test_no_stack_is_cast(device, stored, dtype, invariant):
    given = calls(device, stored)
    for arguments in given.values():
        for name in arguments.keys() & {"gate_up", "down", "matrices"}:
            arguments[name].requires_grad_()
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as seen:
        for name, arguments in given.items():
            for has_gradients in False, True:
                with torch.autocast(device, dtype), torch.set_grad_enabled(has_gradients):
                    with never_waiting(device):
                        y = getattr(moekit, name)(**arguments, batch_invariant=invariant)
                    assert y.dtype == dtype
    copies = [e.input_shapes[0] for e in seen.events() if e.name == "aten::copy_"]
    assert max(map(math.prod, copies)) <= 3 * 2 * WIDTH * HIDDEN


@pytest.mark.parametrize(("stored", "dtype"), TYPES, ids=str)
@pytest.mark.parametrize("name", ["expert_ffn", "experts", "grouped_mm"])
def test_results_and_gradients(device, stored, dtype, name):
    function = torch.autocast(device, dtype)(getattr(moekit, name))
    arguments = calls(device, stored, 3)[name]
    got = differentiate(function, arguments)
    for key, exact in differentiate(getattr(reference, name), reference.widened(arguments)).items():
        assert got[key].dtype == (dtype if key == "y" else arguments[key].dtype)
        reference.assert_near(key, got[key], exact, torch.bfloat16)


@pytest.mark.parametrize("name", ["expert_ffn", "mapped", "experts", "grouped_mm"])
def test_an_invariant_batch_has_the_bits_of_cast_matrices(device, name):
    arguments = calls(device, torch.float32, 3)[name.replace("mapped", "expert_ffn")]
    if name == "mapped":
        name, entries = "expert_ffn", torch.randperm(EXPERTS + 2, device=device) - 1
        arguments |= {"expert_map": entries, "ids": arguments["ids"].flip(0) + 2}
    arguments["batch_invariant"] = True
    cast = {
        key: value.bfloat16()
        for key, value in arguments.items()
        if reference.is_float(value) and key != "weights"
    }
    function = getattr(moekit, name)
    got = differentiate(torch.autocast(device, torch.bfloat16)(function), arguments)
    expected = differentiate(function, arguments | cast)
    assert torch.equal(got["y"], expected["y"])
    torch.testing.assert_close(got, expected, check_dtype=False, rtol=2**-7, atol=0)


def test_an_invariant_batch_still_refuses_a_wrong_id():
    arguments = calls("cpu", torch.float32)["expert_ffn"] | {"ids": torch.tensor([[0, 1, 99]])}
    with torch.autocast("cpu"), pytest.raises(ValueError, match=r"ids: .* got 99"):
        moekit.expert_ffn(**arguments, batch_invariant=True)


@pytest.mark.parametrize("invariant", [False, True])
def test_compiled_and_transformed_calls_agree(device, invariant):
    @torch.autocast(device, torch.bfloat16)
    def function(**arguments):
        return moekit.expert_ffn(**arguments, batch_invariant=invariant)

    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    arguments = calls(device, torch.float32, 2)["expert_ffn"]
    expected = differentiate(function, arguments)
    torch.testing.assert_close(differentiate(compiled, arguments), expected, rtol=0, atol=0)
    total = torch.func.grad(lambda down: function(**arguments | {"down": down}).sum())
    expected = differentiate(function, arguments, torch.ones(2, HIDDEN))["down"]
    torch.testing.assert_close(total(arguments["down"]), expected, rtol=0, atol=0)


def test_a_program_exported_for_many_sizes(device):
    class Layer(torch.nn.Module):
        forward = staticmethod(lambda *arguments: moekit.expert_ffn(*arguments))

    def inputs(tokens):
        return tuple(problem(device, tokens, HIDDEN, WIDTH, experts=EXPERTS).values())

    shapes = torch.export.ShapesCollection()
    example, tokens = inputs(2), torch.export.Dim("tokens")
    for tensor in example[:3]:
        shapes[tensor] = {0: tokens}
    with torch.autocast(device, torch.bfloat16):
        program = torch.export.export(Layer(), example, dynamic_shapes=shapes).module()
        many = inputs(40)
        assert torch.equal(program(*many), moekit.expert_ffn(*many))


def test_a_backward_pass_ignores_the_autocast_around_it(device):
    arguments = problem(device, 12, HIDDEN, WIDTH)
    plain = torch.autocast(device, enabled=False)(moekit.expert_ffn)
    with torch.autocast(device, torch.bfloat16):
        assert_like_float64(plain, reference.expert_ffn, arguments, torch.float32)


def test_fp8_rows_of_a_small_batch(device):
    arguments = calls(device, torch.float32)["experts"]
    pair = moekit.quantize(arguments.pop("rows"))
    with torch.autocast(device, torch.bfloat16):
        y = moekit.experts(pair, **arguments)
    decoded = moekit.dequantize(*pair, torch.float32)
    assert torch.equal(y, moekit.experts(decoded, **arguments).bfloat16())
