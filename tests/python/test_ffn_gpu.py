"""The experts at real sizes, which only a GPU runs in a test's time."""

import os
import re
import subprocess
import sys
from functools import partial

import ffn_reference as reference
import pytest
import torch
from ffn_reference import assert_like_float64, assert_near, differentiate, problem, widened

import moekit

WIDTHS = {"qwen3": (2048, 768), "gpt-oss": (2880, 2880), "deepseek": (7168, 2048)}
PER_TOKEN = ("x", "ids", "weights")


def part_of(given, tokens):
    return given | {name: given[name][tokens] for name in PER_TOKEN}


def transposed(given):
    turned = {name: given[name].mT.contiguous() for name in ("gate_up", "down")}
    return given | turned | {"transposed": True}


def kernels_of(action):
    action()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        action()
        torch.cuda.synchronize()
    return [event.name for event in profile.events() if event.device_type.name == "CUDA"]


@pytest.mark.parametrize("tokens", [1, 16, 700, 4096])
@pytest.mark.parametrize(
    ("width", "dtype"),
    [(768, torch.bfloat16), (768, torch.float16), (768, torch.float32), (772, torch.bfloat16)],
    ids=str,
)
def test_real_sizes_match_float64(gpu, tokens, width, dtype):
    given = problem(gpu, tokens, 2048, width, dtype, experts=9)
    assert_like_float64(moekit.expert_ffn, reference.expert_ffn, given, dtype)


@pytest.mark.parametrize("tokens", [1, 128, 4096])
@pytest.mark.parametrize("layout", [dict, transposed], ids=["plain", "transposed"])
def test_the_tuned_kernels_run_and_no_others(gpu, tokens, layout):
    is_hopper = torch.cuda.get_device_capability() == (9, 0)
    family = os.environ.get("MOEKIT_GPU") or ("sm90" if is_hopper else "sm80")
    given = layout(problem(gpu, tokens, 2048, 768, torch.bfloat16, experts=16, top_k=8))
    grad = torch.randn_like(given["x"])
    forward = kernels_of(partial(moekit.expert_ffn, **given))
    both_ways = kernels_of(partial(differentiate, moekit.expert_ffn, given, grad))
    of_forward = "lone_token" if tokens == 1 and layout is dict else family
    for kernels, products, kind in (forward, 2, of_forward), (both_ways, 6, family):
        named = [name for name in kernels if re.search("sm80|sm90|lone_token", name)]
        assert len(named) >= products and all(kind in name for name in named), kernels
        assert not [name for name in kernels if "at::" in name or "cutlass" in name]


def test_hopper_can_be_made_to_run_the_other_cards_kernels(gpu):
    chosen = "(tuned_kernels and not 128) or (match_float64 and bfloat16 and 700)"
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", chosen],
        env=os.environ | {"MOEKIT_GPU": "sm80", "REQUIRE": "cuda"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-3000:]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("tokens", [1, 700])
def test_forward_and_backward_repeat_and_replay(gpu, dtype, tokens):
    def layer(x, ids, weights, gate_up, down):
        plan = moekit.plan(ids, len(down))
        rows = moekit.experts(moekit.permute(x, plan), plan.offsets, gate_up, down)
        rows = moekit.grouped_mm(moekit.grouped_mm(rows, down.mT, plan.offsets), down, plan.offsets)
        return moekit.expert_ffn(x, ids, weights, gate_up, down, shared=moekit.combine(rows, plan))

    given, graph = problem(gpu, tokens, 2048, 768, dtype, experts=9), torch.cuda.CUDAGraph()
    step = partial(differentiate, layer, given, torch.randn_like(given["x"]))
    step()
    with torch.cuda.graph(graph):
        replayed = step()
    for _ in range(5):
        given["ids"].random_(-1, 9), given["x"].normal_()
        graph.replay()
        torch.testing.assert_close(replayed, step(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("model", "dtype"),
    [
        *((name, torch.bfloat16) for name in WIDTHS),
        ("qwen3", torch.float16),
        ("qwen3", torch.float32),
    ],
    ids=str,
)
def test_a_token_has_the_same_bits_in_any_batch(gpu, model, dtype):
    given = problem(gpu, 16384, *WIDTHS[model], dtype, experts=16, top_k=4)
    given = transposed(given) if model == "gpt-oss" else given
    layer = partial(moekit.expert_ffn, batch_invariant=True)
    whole = layer(**given)
    for count in 1, 2, 3, 8, 16, 17, 64, 128, 129, 500, 1024, 4096, 9999, 16384:
        start = (16384 - count) // 3
        tokens = slice(start, start + count)
        part = part_of(given, tokens)
        assert torch.equal(layer(**part), whole[tokens]), count
        with_gradients = layer(**part | {"x": part["x"].detach().requires_grad_()})
        assert torch.equal(with_gradients, whole[tokens]), count
    plan = moekit.plan(given["ids"], 16, align=128)
    others = {name: value for name, value in given.items() if name not in PER_TOKEN}
    rows = moekit.experts(
        moekit.permute(given["x"], plan), plan.offsets, **others, batch_invariant=True
    )
    assert torch.equal(moekit.combine(rows, plan, given["weights"]), whole)


def assert_the_same_in_any_order(layer, given, expected):
    """Each leaves other rows in the workspace. A graph leaves no gap between the kernels."""
    orders = [torch.randperm(len(expected), device=expected.device) for _ in range(6)]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = [layer(**part_of(given, order)) for order in orders]
    graph.replay()
    for order, y in zip(orders, results, strict=True):
        assert torch.equal(y, expected[order])


@pytest.mark.parametrize("form", [None, "fp8", "int4", "mxfp4", "q4_k"])
@pytest.mark.parametrize("tokens", [40, 300, 2500])
def test_a_second_product_that_starts_early_finds_its_rows_whole(gpu, form, tokens):
    # Long lines and short ones: the second product catches up with the first one's last tiles.
    given = problem(gpu, tokens, 7168, 512, torch.bfloat16, experts=40, top_k=4)
    if form:
        given |= {name: moekit.quantize_weights(given[name], form) for name in ("gate_up", "down")}
    layer = partial(moekit.expert_ffn, batch_invariant=True)
    expected = torch.cat([layer(**part_of(given, slice(i, i + 1))) for i in range(tokens)])
    assert_the_same_in_any_order(layer, given, expected)


@pytest.mark.parametrize("tokens", [300, 2500, 12000])
def test_a_second_product_in_fp8_finds_its_rows_whole(gpu, tokens):
    given = problem(gpu, tokens, 7168, 512, torch.bfloat16, experts=40, top_k=4)
    given |= {name: moekit.quantize_weights(given[name], "fp8") for name in ("gate_up", "down")}
    layer = partial(moekit.expert_ffn, quantize_tokens=True)
    expected = layer(**given)
    exact = moekit.expert_ffn(**given).float()
    assert ((expected - exact).norm(dim=1) <= 0.1 * exact.norm(dim=1)).all()
    assert_the_same_in_any_order(layer, given, expected)


@pytest.mark.parametrize(("tokens", "hidden", "top_k"), [(512, 7168, 8), (777, 6208, 10)])
def test_a_combine_beside_the_product_finds_its_rows_whole(gpu, tokens, hidden, top_k):
    given = problem(gpu, tokens, hidden, 256, torch.bfloat16, experts=256, top_k=top_k)
    packed = {name: moekit.quantize_weights(given[name], "mxfp4") for name in ("gate_up", "down")}
    plan = moekit.plan(given["ids"], 256)
    rows = moekit.permute(given["x"], plan)
    rows = moekit.experts(rows, plan.offsets, **packed, quantize_tokens=True)
    expected = moekit.combine(rows, plan, given["weights"])
    layer = partial(moekit.expert_ffn, quantize_tokens=True)
    assert_the_same_in_any_order(layer, given | packed, expected)
    if torch.cuda.get_device_capability() == (9, 0) and not os.environ.get("MOEKIT_GPU"):
        assert any("slabs" in name for name in kernels_of(lambda: layer(**given | packed)))


def test_131072_deepseek_tokens_take_a_gibibyte_and_keep_their_bits(gpu):
    given = problem(gpu, 131072, *WIDTHS["deepseek"], torch.bfloat16, experts=8, top_k=8)
    y = torch.empty_like(given["x"])
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    moekit.expert_ffn(**given, batch_invariant=True, out=y)
    assert torch.cuda.memory_stats()["requested_bytes.all.peak"] - before <= 1 << 30
    for start in range(0, 131072, 4096):  # few enough to run in one piece
        part = part_of(given, slice(start, start + 4096))
        assert torch.equal(moekit.expert_ffn(**part, batch_invariant=True), y[start : start + 4096])
    last = widened(part_of(given, slice(-64, None)))
    assert_near("y", y[-64:], reference.expert_ffn(**last), torch.bfloat16)
