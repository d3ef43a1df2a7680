"""The references follow Paddle's documented behaviour, in plain loops."""

import importlib.util
from inspect import signature

import pytest
import torch
from conftest import present

import moekit
from moekit.compat import paddle as compat

E4M3 = torch.float8_e4m3fn
NO_PADDLE = pytest.mark.skipif(
    not importlib.util.find_spec("paddle"), reason="needs the test-compat extra"
)


class OnlyDlpack:
    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


@pytest.fixture(
    params=[
        "cpu",
        "dlpack",
        "cuda",
        pytest.param("paddle", marks=NO_PADDLE),
    ]
)
def call(request):
    """Calls a function with tensors of one kind, and returns its results as CPU tensors."""
    present(request.param)
    kind, convert = (
        torch.Tensor,
        OnlyDlpack if request.param == "dlpack" else lambda t: t.to(request.param),
    )
    if request.param == "paddle":
        import paddle

        kind, convert = paddle.Tensor, paddle.from_dlpack

    def call(function, *arguments, **options):
        results = function(*(convert(a) if torch.is_tensor(a) else a for a in arguments), **options)
        results = results if isinstance(results, tuple) else (results,)
        assert all(isinstance(result, kind) for result in results)
        return [torch.from_dlpack(result).cpu() for result in results]

    return call


def assert_same_bits(got, expected):
    for ours, theirs in zip(got, expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert torch.equal(ours.flatten().view(torch.uint8), theirs.flatten().view(torch.uint8))


def routes(tokens, experts, top_k):
    ids = torch.rand(tokens, experts + 2).argsort()[:, :top_k].int() - 1
    ids[0], ids[1, 1:], ids[1, 0], ids[2, 0] = -1, -1, 0, experts + 7
    return ids, torch.rand(tokens, top_k), [int((ids == e).sum()) for e in range(experts)]


@pytest.mark.parametrize(
    ("experts", "align", "fp8", "spare"),
    [(5, 1, None, None), (500, 4, "float32", None), (9, 8, "ue8m0", 3)],
)
def test_permute(call, experts, align, fp8, spare):
    ids, probs, counts = routes(11, experts, 4)
    x = torch.randn(11, 650).to(E4M3 if fp8 else torch.bfloat16)
    scale = {
        None: None,
        "float32": torch.rand(11, 6),
        "ue8m0": torch.randint(1 << 30, (11, 2)).int(),
    }[fp8]
    places, row_map = [], torch.full((11, experts), -1).int()
    for e in range(experts):
        for t, j in (ids == e).nonzero().tolist():
            row_map[t, e] = len(places)
            places.append((t, j, e))
        places += [(-1, 0, -1)] * (-len(places) % align)
    tokens, slots, row_experts = torch.tensor(places + [(-1, 0, -1)] * (spare or 0)).T

    def moved(source):
        return torch.cat([source, torch.zeros_like(source[:1])])[tokens]

    options = {
        "using_ue8m0_scale": fp8 == "ue8m0",
        "override_buffer_size": len(tokens) if spare else -1,
    }
    arguments = x, scale, ids, probs, experts, [] if spare else counts, align
    got = call(compat.moe_permute, *arguments, return_expert_indices=True, **options)
    row_probs = moved(probs).gather(1, slots[:, None])[:, 0]
    assert_same_bits(
        [*got[:3], got[4]],
        [moved(x.view(torch.uint8)).view(x.dtype), row_map, row_probs, row_experts.int()],
    )
    assert got[3].numel() == 0 if scale is None else torch.equal(got[3], moved(scale))
    assert_same_bits(call(compat.moe_permute, *arguments, False, **options)[1:3], got[1:3])


@pytest.mark.parametrize(
    ("last_ids", "room", "lost"), [([2, 1], 7, 3), ([1, 1], 8, 3), ([2, -1], 8, None)]
)
def test_without_waiting_a_token_that_the_map_cannot_hold_is_nan(
    call, monkeypatch, last_ids, room, lost
):
    monkeypatch.setattr(compat, "_on_cpu", lambda _: False)
    ids, x = torch.tensor([[0, 1], [1, 0], [0, 2], last_ids]).int(), torch.ones(4, 16).bfloat16()
    arguments = x, None, ids, torch.ones(4, 2), 3, [], 1
    rows, row_map, probs, _ = call(compat.moe_permute, *arguments, override_buffer_size=room)
    y, _ = call(compat.moe_unpermute, rows, row_map, ids, probs, 4, 3)
    expected = x * (ids >= 0).sum(1, keepdim=True)
    if lost:
        expected[lost] = torch.nan
    torch.testing.assert_close(y, expected, equal_nan=True)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("experts", [6, 500])
def test_unpermute(call, experts, weighted):
    ids, probs, counts = routes(11, experts, 5)
    _, row_map, row_probs, _ = compat.moe_permute(
        torch.ones(11, 1), None, ids, probs, experts, counts, 2
    )
    rows = (torch.randn(len(row_probs), 17) * 100 ** torch.randn(len(row_probs), 1)).bfloat16()
    rows[:, 0] = -0.0
    y = torch.zeros(11, 17)
    for t in range(11):
        live = row_map[t][row_map[t] >= 0]
        for row in live:
            y[t] = y[t].double() + rows[row].double() * (row_probs[row].double() if weighted else 1)
        y[t] = rows[live[0]] if len(live) == 1 and not weighted else y[t]
    got = call(
        compat.moe_unpermute,
        rows,
        row_map,
        ids,
        row_probs[:, None],
        11,
        experts,
        using_weighted_combine=weighted,
        use_mix_precision=False,
    )
    assert_same_bits(got, [y.bfloat16(), probs * ((ids >= 0) & (ids < experts))])
    got = call(compat.moe_unpermute, rows[:0], row_map * 0 - 1, ids, row_probs[:0], 11, experts)
    assert_same_bits(got, [torch.zeros(11, 17).bfloat16(), torch.zeros(11, 5)])
    last = int(row_map.max())
    got = call(compat.moe_unpermute, rows[:last], row_map, ids, row_probs[:last], 11, experts)
    assert torch.equal(got[0].isnan().all(1), (row_map == last).any(1))


def test_dequant(call):
    x, powers = torch.randn(4, 650).to(E4M3), torch.randint(0, 140, (4, 6), dtype=torch.uint8)
    scales = (2.0 ** (powers.double() - 127)).float()
    expected = (x.float() * scales.repeat_interleave(128, 1)[:, :650]).bfloat16()
    padded = torch.nn.functional.pad(powers, (0, 2)).view(torch.int32)
    for given in scales, scales.flatten(), padded, powers.flatten().view(torch.int32):
        assert_same_bits(call(compat.fused_act_dequant, x, given), [expected])
    with pytest.raises(TypeError, match="x_scale: expected float32 or int32"):
        call(compat.fused_act_dequant, x, scales.double())
    with pytest.raises(ValueError, match="scales: expected shape"):
        call(compat.fused_act_dequant, x, scales[:3])


def reference_quant(x, height, power_of_two, epsilon=0.0):
    codes, scales = torch.empty(x.shape), torch.empty(-(-len(x) // height), -(-x.shape[1] // 128))
    for i, j in torch.ones_like(scales).nonzero().tolist():
        block = slice(i * height, (i + 1) * height), slice(j * 128, (j + 1) * 128)
        bound = x[block].float().abs().max().clamp_min(epsilon)
        multiplier = torch.tensor(448.0).div(bound) if bound else torch.tensor(1.0)
        multiplier = 2.0 ** (multiplier.frexp().exponent - 1) if power_of_two else multiplier
        codes[block], scales[i, j] = x[block].float() * multiplier, 1 / multiplier
    return codes.clamp(-448, 448).to(E4M3), scales


@pytest.mark.parametrize("shape", [(256, 1024), (130, 384)], ids=str)
@pytest.mark.parametrize("turn_scales", [False, True])
@pytest.mark.parametrize(("pow2", "ue8m0"), [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize("method", ["1x128", "128x128"])
def test_quant(call, method, pow2, ue8m0, turn_scales, shape):
    x, expected, height = torch.randn(shape).bfloat16(), [], int(method.split("x")[0])
    x[128:] *= 8
    x[3, :128], x[4] = 0, 1e-3 * x[4]
    epsilon = 0.0 if pow2 else 0.01
    for matrix in x, x.T:
        codes, scales = reference_quant(matrix, height, pow2 or ue8m0, epsilon)
        if ue8m0:
            scales = torch.nn.functional.pad(
                (scales.view(torch.int32) >> 23).byte(), (0, -scales.shape[1] % 4)
            ).view(torch.int32)[torch.arange(len(matrix)) // height]
        expected += [codes, scales.T if turn_scales else scales]
    for transpose, only, part in (
        (False, True, expected[:2]),
        (True, False, expected),
        (True, True, expected[2:]),
    ):
        assert_same_bits(
            call(
                compat.fp8_quant_blockwise,
                x,
                epsilon,
                transpose,
                turn_scales,
                only,
                pow2,
                ue8m0,
                method,
            ),
            part,
        )


@pytest.mark.parametrize("pow2", [False, True])
def test_swiglu(call, pow2):
    x, prob = torch.randn(2, 3, 2 * 130).bfloat16(), torch.rand(6, 1)
    prob[2] = 0
    gate, up = x.view(6, 260).double().chunk(2, -1)
    y = gate * gate.sigmoid() * up * prob
    codes, scales = call(compat.fused_weighted_swiglu_act_quant, x, prob, pow2)
    expected = reference_quant(y, 1, pow2)
    torch.testing.assert_close(scales, expected[1])
    assert (
        codes.dtype == E4M3 and (codes.float() != expected[0].float()).sum() <= 1
    )  # a tie may round the other way


def test_gates(call):
    ids = torch.tensor([[2, 0], [-1, 2], [9, 2], [1, 0]])
    values, draws = (
        torch.tensor([[0, 0.25], [0, 0.2], [0, torch.nan], [0, 0.0]]).double(),
        torch.full((4,), 0.5).double(),
    )
    for function, arguments, expected in [
        (compat._random_routing, (ids, values, draws), [[2, 0], [-1, -1], [9, 2], [1, -1]]),
        (compat._number_count, (ids, 4), [2, 1, 3, 0]),
        (compat._assign_pos, (ids, torch.tensor([2, 3, 6, 6])), [1, 7, 6, 0, 3, 5]),
        (
            compat._limit_by_capacity,
            (torch.tensor([3, 1, 4, 1, 5, 9]), torch.tensor([5, 4]), 3),
            [3, 1, 2, 1, 0, 2],
        ),
        (
            compat._prune_gate_by_capacity,
            (ids, torch.tensor([1, 0, 2, 5]), 2, 2),
            [[2, 0], [-1, 2], [-1, -1], [-1, -1]],
        ),
    ]:
        assert_same_bits(call(function, *arguments), [torch.tensor(expected)])


def test_refusals(call):
    ids, probs, counts = routes(5, 4, 2)
    x, twice = torch.ones(5, 8).bfloat16(), torch.zeros_like(ids)

    def refuses(error, words, function, *arguments, **options):
        with pytest.raises(error, match=words):
            call(function, *arguments, **options)

    permute, unpermute, wrong_counts = compat.moe_permute, compat.moe_unpermute, [9, *counts[1:]]
    refuses(ValueError, "tokens_per_expert: exp", permute, x, None, ids, probs, 4, wrong_counts, 1)
    refuses(ValueError, "one expert twice", permute, x, None, twice, probs, 4, [10, 0, 0, 0], 1)
    refuses(ValueError, "scale: expected shape", permute, x, probs, ids, probs, 4, counts, 1)
    refuses(TypeError, "prob_unzipped: expected float32", unpermute, x, twice, ids, x[:, 0], 5, 2)
    refuses(ValueError, "quant_method", compat.fp8_quant_blockwise, x, quant_method="2x2")
    refuses(ValueError, "cum_count", compat._assign_pos, twice.long(), torch.tensor([3]))
    refuses(RuntimeError, "topk: expected 2", compat._random_routing, ids, probs, probs[:, 0], 3)


@pytest.mark.parametrize("convert", [torch.clone, torch.Tensor.numpy], ids=["torch", "numpy"])
def test_a_tiles_ue8m0_scale_is_repeated_for_each_row(convert):
    options = {"using_ue8m0_scale": True, "quant_method": "128x128"}
    x = convert(torch.ones(256, 1024).half())
    assert compat.fp8_quant_blockwise(x, output_scale_transpose=False, **options)[1].shape == (
        256,
        2,
    )
    assert compat.fp8_quant_blockwise(x, **options)[1].shape == (2, 256)


@NO_PADDLE
def test_a_static_graph_is_refused():
    import paddle

    def refusals(x):
        for name in compat.__all__:
            function = getattr(compat, name)
            needed = [p for p in signature(function).parameters.values() if p.default is p.empty]
            with pytest.raises(TypeError, match="does not run in a static graph"):
                function(*[x] * len(needed))
        with pytest.raises(TypeError, match="logits: expected an array with data, got Value"):
            moekit.route(x, 2)

    def quantize(x):
        return compat.fp8_quant_blockwise(x)

    with_data = paddle.ones([128, 128])
    with pytest.raises(TypeError, match="does not run in a static graph"):
        paddle.jit.to_static(quantize, full_graph=True)(with_data)
    paddle.enable_static()
    try:
        with pytest.raises(TypeError, match="does not run in a static graph"):
            quantize(with_data)
        with paddle.static.program_guard(paddle.static.Program()):
            refusals(paddle.static.data("x", [128, 128], "float32"))
    finally:
        paddle.disable_static()


@NO_PADDLE
def test_a_gradient_is_refused_except_where_paddle_gives_none_either():
    import paddle

    x = paddle.ones([128, 256])
    x.stop_gradient = False
    with pytest.raises(ValueError, match="x: needs a gradient"):
        moekit.activate(x)
    ids = paddle.zeros([128, 1], "int32")
    ep = moekit.ExpertParallel(None, 2, 1, 256, 128, "float32")
    with ep, pytest.raises(ValueError, match="x: needs a gradient"):
        ep.dispatch(x, ids)
    with paddle.no_grad():
        assert moekit.activate(x).shape == [128, 128]
    rows = compat.moe_permute(x.astype("bfloat16"), None, ids, paddle.ones([128, 1]), 1, [128], 1)[
        0
    ]
    assert rows.stop_gradient and rows.shape == [128, 256]
