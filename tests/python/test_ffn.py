"""`expert_ffn`, `experts` and `grouped_mm`, forward and backward, against float64."""

from functools import partial

import ffn_reference as reference
import numpy as np
import pytest
import torch
from ffn_reference import assert_like_float64, assert_near, differentiate, problem, widened
from torch.utils._python_dispatch import TorchDispatchMode

import moekit

FLOATS = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
MATRICES = ("gate_up", "up", "down", "matrices")


def with_biases(given):
    (experts, outputs, hidden), like = given["gate_up"].shape, given["x"]
    return given | {
        "gate_up_bias": like.new_empty(experts, outputs).normal_(),
        "down_bias": like.new_empty(experts, hidden).normal_(),
    }


def split(given):
    gates, ups = given["gate_up"].chunk(2, 1)
    return given | {"gate_up": gates.clone(), "up": ups.clone()}


def stored(function, layout):
    """The function, with its matrices as a checkpoint of that layout holds them."""

    def call(**arguments):
        for name in arguments.keys() & MATRICES if layout != "plain" else ():
            turned = arguments[name].mT.contiguous()
            arguments[name] = turned if layout == "transposed" else turned.mT
        return function(**arguments, transposed=layout == "transposed")

    return call


def grouped(given, align=4):
    """The same problem as `experts` takes it. Rows past the last expert's hold NaN."""
    plan = moekit.plan(given["ids"], len(given["down"]), align)
    rows = moekit.permute(given["x"], plan)
    rows[int(plan.offsets[-1]) :] = torch.nan
    others = {name: given[name] for name in given.keys() - {"x", "ids", "weights"}}
    return {"rows": rows, "offsets": plan.offsets, **others}


def test_the_comparison_notices_one_zeroed_element():
    exact = torch.randn(400, 64, dtype=torch.float64)
    exact[7, 9] = 0.25
    got = exact.bfloat16()
    assert_near("y", got, exact, torch.bfloat16)
    got[7, 9] = 0
    with pytest.raises(AssertionError, match=r"1 elements are wrong; \[7, 9\]"):
        assert_near("y", got, exact, torch.bfloat16)


@FLOATS
@pytest.mark.parametrize(
    ("tokens", "hidden", "width", "layout"),
    [(9, 13, 7, "plain"), (150, 64, 48, "transposed"), (70, 136, 40, ".mT"), (0, 8, 8, "plain")],
)
class TestSizes:
    def test_expert_ffn(self, device, dtype, tokens, hidden, width, layout):
        given = with_biases(problem(device, (2, tokens), hidden, width, dtype))
        given["shared"] = torch.randn_like(given["x"])
        assert_like_float64(stored(moekit.expert_ffn, layout), reference.expert_ffn, given, dtype)

    def test_experts(self, device, dtype, tokens, hidden, width, layout):
        given = grouped(with_biases(problem(device, tokens, hidden, width, dtype)))
        assert_like_float64(stored(moekit.experts, layout), reference.experts, given, dtype)

    def test_grouped_mm(self, device, dtype, tokens, hidden, width, layout):
        g = grouped(with_biases(problem(device, tokens, hidden, width, dtype)))
        given = dict(rows=g["rows"], matrices=g["gate_up"], offsets=g["offsets"].long())
        given["bias"] = g["gate_up_bias"]
        assert_like_float64(stored(moekit.grouped_mm, layout), reference.grouped_mm, given, dtype)


@pytest.mark.parametrize("activation", [*reference.GATES, *reference.UNGATED])
def test_activations(device, activation):
    given = problem(device, 20, 32, 16, gated=activation in reference.GATES)
    given["activation"] = activation
    assert_like_float64(moekit.expert_ffn, reference.expert_ffn, given, torch.float32)
    assert_like_float64(moekit.experts, reference.experts, grouped(given), torch.float32)


@FLOATS
@pytest.mark.parametrize("option", ["up", "expert_map", "weights_on_input", "batch_invariant"])
@pytest.mark.parametrize("layout", ["plain", "transposed"])
def test_options(device, dtype, option, layout):
    given, ours = with_biases(problem(device, 40, 48, 32, dtype)), stored(moekit.expert_ffn, layout)
    if option == "up":
        given = split(given)
        assert_like_float64(
            stored(moekit.experts, layout), reference.experts, grouped(given), dtype
        )
    elif option == "expert_map":
        given["ids"] = torch.randint(-1, 8, (40, 3), device=device)
        given["expert_map"] = torch.tensor([-1, 4, 0, -1, 2, 1, -1, 3], device=device)
    elif option == "weights_on_input":
        given["weights_on_input"] = True
    else:
        ours = partial(ours, batch_invariant=True)
    assert_like_float64(ours, reference.expert_ffn, given, dtype)


def test_gates_and_ups_in_different_layouts(device):
    given = split(problem(device, 9, 16, 8))
    for name in "gate_up", "up":
        mixed = given | {name: given[name].mT.contiguous().mT}
        assert_like_float64(moekit.expert_ffn, reference.expert_ffn, mixed, torch.float32)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_float32_tokens_with_16_bit_weights(device, dtype):
    given = problem(device, 30, 40, 24, dtype)
    given["x"] = torch.randn(30, 40, device=device)
    assert_like_float64(moekit.expert_ffn, reference.expert_ffn, given, torch.float32)


@FLOATS
def test_the_result_may_overwrite_the_input(device, dtype):
    given = problem(device, 300, 64, 32, dtype)
    for function, arguments, name in (
        (moekit.experts, grouped(given), "rows"),
        (moekit.expert_ffn, given, "x"),
    ):
        expected = function(**arguments)
        assert function(**arguments, out=arguments[name]) is arguments[name]
        assert torch.equal(arguments[name], expected)


class Calls(TorchDispatchMode):
    """Each operation, other than views, with the shapes of its results."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if not function.is_view:
            results = result if isinstance(result, list) else [result]
            self.seen.append((function.__name__.partition(".")[0], [r.shape for r in results]))
        return result


@pytest.mark.parametrize(
    "name", ["x", "weights", "gate_up", "up", "down", "gate_up_bias", "down_bias", "shared"]
)
def test_only_what_is_needed_is_computed(device, name):
    given = split(with_biases(problem(device, 12, 16, 8)))
    given["shared"] = torch.randn_like(given["x"])
    assert_like_float64(moekit.expert_ffn, reference.expert_ffn, given, torch.float32, [name])
    y = moekit.expert_ffn(**given | {name: given[name].requires_grad_()})
    grad = torch.randn_like(y)
    with Calls() as calls:
        torch.autograd.grad(y, given[name], grad)
    assert calls.seen == [("expert_ffn_backward", [given[name].shape])] * (name != "shared")


def test_backward_keeps_little_and_gives_the_matrices_layouts(device):
    given, kept = problem(device, 50, 32, 16, torch.bfloat16), []
    given["down"] = given["down"].mT.contiguous().mT
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        grads = differentiate(moekit.expert_ffn, given)
    theirs = {tensor.data_ptr() for tensor in given.values()}
    assert [t.shape for t in kept if t.data_ptr() not in theirs] == [(50 * 3, 2 * 16)]
    assert all(grads[name].stride() == given[name].stride() for name in ("gate_up", "down"))


def test_the_weight_goes_in_before_the_rounding(device):
    def full(value, *shape):
        return torch.full(shape, value, dtype=torch.float16, device=device)

    given = dict(x=full(1 / 32, 1, 32), gate_up=full(1 / 8, 1, 32, 32), down=full(1 / 2, 1, 32, 16))
    given |= dict(ids=full(0, 1, 1).int(), weights=full(1 / 8, 1, 1).float())
    grad_x = differentiate(moekit.expert_ffn, given, full(8192, 1, 32))["x"]
    assert (grad_x.float() - 4480).abs().max() <= 4  # one step of float16


@pytest.mark.parametrize("experts", [1024, 2304])
def test_very_many_experts(device, experts):
    given = problem(device, 40, 16, 16, torch.bfloat16, experts=experts)
    assert_like_float64(moekit.expert_ffn, reference.expert_ffn, given, torch.bfloat16)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_large_gradient_has_the_bits_of_its_parts(dtype):
    """From 12 MiB on, the CPU writes it past the cache."""
    counts = torch.tensor([0, 3, 0, 20] + [0] * 22)
    rows, grad = torch.randn(23, 672, dtype=dtype), torch.randn(23, 400, dtype=dtype)

    def gradient(experts):
        matrices = torch.zeros(experts, 400, 672, dtype=dtype, requires_grad=True)
        moekit.grouped_mm(rows, matrices, counts[: experts + 1].cumsum(0)).backward(grad)
        return matrices.grad

    whole = gradient(25)
    assert torch.equal(whole[:3], gradient(3)) and whole[2].any() and not whole[3:].any()


def shifted(tensor):
    """A copy that starts 8 bytes past an aligned address."""
    skipped = 8 // tensor.element_size()
    return tensor.new_empty(tensor.numel() + skipped)[skipped:].view_as(tensor).copy_(tensor)


@FLOATS
@pytest.mark.parametrize("names", [("gate_up", "down"), ("x",)], ids=["matrices", "tokens"])
def test_8_bytes_off_alignment(device, dtype, names):
    given = problem(device, 200, 128, 64, dtype)
    moved = given | {name: shifted(given[name]) for name in names}
    assert_like_float64(moekit.expert_ffn, reference.expert_ffn, moved, dtype)
    assert torch.equal(*(moekit.expert_ffn(**g, batch_invariant=True) for g in (given, moved)))


def test_a_token_does_not_depend_on_its_batch(device):
    given = problem(device, 300, 72, 40, torch.bfloat16)
    whole = differentiate(partial(moekit.expert_ffn, batch_invariant=True), given)["y"]
    for part in slice(0, 1), slice(17, 20), slice(100, 229):
        alone = given | {name: given[name][part] for name in ("x", "ids", "weights")}
        assert torch.equal(moekit.expert_ffn(**alone, batch_invariant=True), whole[part])


@pytest.mark.parametrize("scale_format", ["float32", "ue8m0"])
@pytest.mark.parametrize("tokens", [1, 30, 200])
@pytest.mark.parametrize("names", [("gate_up", "down"), ("gate_up", "up")], ids=["all", "split"])
def test_fp8_weights(device, scale_format, tokens, names):
    given = problem(device, tokens, 272, 192, torch.bfloat16)
    given["ids"].abs_()
    given = split(given) if "up" in names else given
    pairs = {name: moekit.quantize(given[name], scale_format, block_rows=128) for name in names}
    exact = {n: moekit.dequantize(*pairs[n], torch.float32, block_rows=128).double() for n in names}
    others = {name: value for name, value in given.items() if name not in names}
    ours, theirs = partial(moekit.expert_ffn, **pairs), partial(reference.expert_ffn, **exact)
    assert_like_float64(ours, theirs, others, torch.bfloat16)
    if "down" in names:
        assert_like_float64(ours, theirs, others, torch.bfloat16, ["weights"])
        pairs["down"][0].view(torch.uint8)[:, 5, 20] = 0x7F
        spoiled = ours(**others).isnan()
        assert spoiled[:, 5].all() and spoiled.sum() == tokens


@pytest.mark.parametrize("width", [80, 144])
def test_fp8_matrices_in_grouped_mm(device, width):
    given = grouped(problem(device, 50, 144, width, torch.bfloat16))
    matrices = moekit.quantize(given["gate_up"], block_rows=128)
    exact = moekit.dequantize(*matrices, torch.float32, block_rows=128).double()
    if width == 80:  # two rows of tiles, as two halves would have
        matrices = moekit.QuantizedWeights("fp8", *matrices, halves=False)
    assert_like_float64(
        partial(moekit.grouped_mm, matrices=matrices),
        partial(reference.grouped_mm, matrices=exact),
        {name: given[name] for name in ("rows", "offsets")},
        torch.bfloat16,
    )


def test_numpy_and_views():
    given = problem("cpu", (2, 4), 24, 10)
    given["gate_up"] = given["gate_up"].mT.contiguous().mT
    given["down"] = given["down"].repeat_interleave(2, -1)[..., ::2]
    out = np.empty((2, 4, 24), np.float32)
    assert moekit.expert_ffn(**{name: t.numpy() for name, t in given.items()}, out=out) is out
    assert_near("y", torch.from_numpy(out), reference.expert_ffn(**widened(given)), torch.float32)


@pytest.mark.parametrize("strided", ["x", "down"])
def test_only_what_is_strided_is_copied(strided):
    given = problem("cpu", 4, 24, 10)
    expected = moekit.expert_ffn(**given)
    given |= {name: given[name].mT.contiguous().mT for name in ("gate_up", "down")}
    given[strided] = given[strided].repeat_interleave(2, -1)[..., ::2]
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True
    ) as profile:
        y = moekit.expert_ffn(**given)
    copied = [event.input_shapes[0] for event in profile.events() if event.name == "aten::clone"]
    assert copied == [[*given[strided].shape]]
    torch.testing.assert_close(y, expected)


def test_all_three_compile_with_gradients(device):
    def layer(x, ids, weights, gate_up, down):
        plan = moekit.plan(ids, len(down))
        rows = moekit.experts(moekit.permute(x, plan), plan.offsets, gate_up, down)
        shared = moekit.combine(moekit.grouped_mm(rows, gate_up.mT, plan.offsets), plan)
        return moekit.expert_ffn(x, ids, weights, gate_up, down, shared=shared)

    given = problem(device, 6, 16, 8)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager", dynamic=True)
    torch.testing.assert_close(differentiate(compiled, given), differentiate(layer, given))


def test_refusals():
    given = problem("cpu", 4, 24, 10)
    gate_up, down = given["gate_up"], given["down"]
    for error, words, changes in [
        (
            ValueError,
            r"gate_up: expected shape \[5, 20, 24\], got \[5, 10, 24\]",
            dict(gate_up=gate_up[:, :10]),
        ),
        (ValueError, r"down: expected shape \[5, 24, 24\], got \[5, 10, 24\]", dict(down=down.mT)),
        (ValueError, "down: expected three dimensions, got 2", dict(down=down[0])),
        (TypeError, "gate_up: expected bfloat16, got float32", dict(x=given["x"].bfloat16())),
        (
            ValueError,
            "ids: expected ids from -1 to 2",
            dict(gate_up=gate_up[:2], down=down[:2], ids=given["ids"] * 0 + 3),
        ),
        (ValueError, "down's scales: expected shape", dict(down=(moekit.quantize(down)[0], down))),
        (ValueError, "up: expected shape", dict(gate_up=gate_up[:, :10], up=gate_up)),
    ]:
        with pytest.raises(error, match=words):
            moekit.expert_ffn(**given | changes)
    with pytest.raises(ValueError, match=r"offsets: expected shape \[6\], got \[5\]"):
        moekit.grouped_mm(given["x"], gate_up, moekit.plan(given["ids"], 5).ends)
