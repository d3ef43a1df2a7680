import contextlib
import gc
import itertools
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from ep_cases import CASES, EXPERTS, HIDDEN, SIZES, TOP_K
from ep_failures import IN_STEP
from ep_ffn_cases import SIZES as FFN_SIZES
from ep_ffn_cases import experts_compile, gradients_do_not_decay_with_pieces, problem

import moekit
from moekit import ExpertParallel


def on_threads(function, ends):
    with ThreadPoolExecutor(len(ends)) as pool:
        return list(pool.map(function, ends))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_one_rank(device, case):
    case(partial(ExpertParallel, None), device)


def run_on_threads(case, ranks, *arguments):
    groups = {}

    def rank(index):
        numbers = itertools.count()

        def make(**options):
            ends = ExpertParallel.local(ranks, **options)
            return groups.setdefault(next(numbers), ends)[index]

        case(make, *arguments)

    on_threads(rank, range(ranks))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
@pytest.mark.parametrize("ranks", [2, 8])
def test_threads(case, ranks):
    run_on_threads(case, ranks, "cpu")


@pytest.mark.parametrize("case", IN_STEP, ids=lambda case: case.__name__)
def test_failures_on_threads(case):
    run_on_threads(case, 2)


@pytest.mark.parametrize("pieces", [3, 4, 5, 32, 512])
def test_gradients_in_pieces(device, pieces):
    make = partial(ExpertParallel, None)
    gradients_do_not_decay_with_pieces(make, device, pieces, torch.bfloat16)
    gradients_do_not_decay_with_pieces(make, device, pieces, torch.float16, transposed=True)


def test_gradients_in_pieces_on_threads():
    run_on_threads(gradients_do_not_decay_with_pieces, 3, "cpu", 33, torch.bfloat16)


def test_experts_compile(device):
    experts_compile(
        partial(ExpertParallel, None), device, "inductor" if device == "cuda" else "aot_eager"
    )


def test_experts_on_numpy_arrays_and_under_autocast():
    with ExpertParallel(None, **FFN_SIZES, dtype=torch.float32) as ep:
        whole = problem(ep, "cpu", 4, torch.float32)[0]
        y = ep.expert_ffn(**{name: tensor.numpy() for name, tensor in whole.items()})
        assert np.array_equal(y, moekit.expert_ffn(**whole))
        whole["x"] = whole["x"].T.contiguous().T.requires_grad_()
        with torch.autocast("cpu", torch.bfloat16):
            y, expected = ep.expert_ffn(**whole), moekit.expert_ffn(**whole)
        assert y.dtype == torch.bfloat16 and torch.equal(y, expected)
        (grad,) = torch.autograd.grad(y.sum(), whole["x"], create_graph=True)
        assert torch.equal(grad, torch.autograd.grad(expected.sum(), whole["x"])[0])
        with pytest.raises(NotImplementedError, match="no second derivatives"):
            grad.sum().backward()
    for options, words in ({"dtype": "bfloat16"}, "x: expected"), ({"align": 4}, "align: expected"):
        with pytest.raises((TypeError, ValueError), match=words):
            ExpertParallel(None, **FFN_SIZES | {"dtype": "float32"} | options).expert_ffn(**whole)


@pytest.mark.parametrize("seed", range(20))
def test_placements_are_whole_and_even(seed):
    random = np.random.default_rng(seed)
    ranks, experts = random.integers(1, 9), random.integers(1, 40)
    counts = random.zipf(1.5, experts).clip(max=500) - 1
    replicas = random.integers(min(experts * (ranks - 1), 16) + 1)
    placement = moekit.place_experts(counts, ranks, replicas)
    copies, sizes = np.bincount(np.concatenate(placement).astype(int)), list(map(len, placement))
    assert len(copies) == experts and copies.min() > 0 and copies.sum() == experts + replicas
    assert max(sizes) - min(sizes) <= 1 and all(len({*held}) == len(held) for held in placement)
    shares = counts / copies
    assert max(shares[held].sum() for held in placement) <= counts.sum() / ranks + shares.max()


def test_a_placement_with_replicas_evens_the_rows_and_keeps_the_bits():
    counts = [90, 10, 10, 10]
    placement = moekit.place_experts(counts, 3, replicas=2)
    assert placement == [[0, 1], [0, 2], [0, 3]]
    random = np.random.default_rng(0)
    x, matrices = (random.standard_normal(s, np.float32) for s in ((120, 4), (4, 4, 4)))
    ids = np.repeat(np.arange(4), counts)[:, None]
    sizes = {"num_experts": 4, "top_k": 1, "hidden": 4, "max_tokens": 120, "dtype": "float32"}
    old, new = (ExpertParallel.local(3, **sizes, placement=p) for p in (None, placement))

    def rank(index):
        moved = old[index].move_experts(matrices[old[index].experts], placement)
        y = new[index].expert_ffn(x, ids, None, moved, moved, "relu", batch_invariant=True)
        return y, new[index].dispatch(x, ids)[1].counts.tolist()

    for y, received in on_threads(rank, range(3)):
        assert np.array_equal(y, moekit.expert_ffn(x, ids, None, matrices, matrices, "relu"))
        assert received == [90, 30]
    for wrong, words in (
        (([1, -1], 2, 0), "counts"),
        (([1], 0, 0), "ranks"),
        (([1], 2, 2), "replicas"),
    ):
        with pytest.raises(ValueError, match=f"{words}: expected"):
            moekit.place_experts(*wrong)


def test_order_of_rows_and_a_restored_handle():
    placement = [[2, 0], [1, 2]]  # expert 2 has a replica
    ends = ExpertParallel.local(
        2,
        num_experts=3,
        top_k=2,
        hidden=1,
        max_tokens=3,
        dtype=np.int32,
        placement=placement,
        align=2,
    )
    all_ids = [[[0, 2], [2, 3], [1, 1]], [[2, 0]]]

    def rank(ep):
        ids = np.array(all_ids[ep.rank])
        x = np.int32(10 * (ep.rank + 1) + np.arange(len(ids)))[:, None]
        rows, handle = ep.dispatch(x, ids)
        end = handle.offsets[-1]
        restored = ep.restore(ids, handle.sources[:end][::-1])
        y = ep.combine(rows[:end][::-1] * (ep.rank + 1), restored)
        assert (
            ep.experts == placement[ep.rank]
            and restored.cumulative.tolist() == handle.cumulative.tolist()
        )
        return [
            a.tolist()
            for a in (
                rows[:end, 0],
                handle.sources[:end],
                handle.counts,
                handle.ends,
                handle.cumulative,
                handle.invalid,
                y[:, 0],
            )
        ]

    assert on_threads(rank, ends) == [
        [
            [10, 0, 10, 20],
            [[0, 0, 1], [-1, -1, -1], [0, 0, 0], [1, 0, 1]],
            [1, 2],
            [2, 4],
            [[1, 1], [2, 3]],
            0,
            [20, 22, 48],
        ],
        [
            [12, 12, 11, 20],
            [[0, 2, 0], [0, 2, 1], [0, 1, 0], [1, 0, 0]],
            [2, 2],
            [2, 4],
            [[2, 2], [3, 4]],
            0,
            [60],
        ],
    ]


def test_numpy_borrows_fp8_and_has_a_backward():
    random = np.random.default_rng(0)
    x, weights = (
        random.standard_normal((HIDDEN, 5), np.float32).T,
        random.random((5, TOP_K), np.float32),
    )
    ids = random.integers(EXPERTS, size=(5, TOP_K))
    plan = moekit.plan(ids, EXPERTS)
    with ExpertParallel(None, **SIZES | {"max_tokens": 5}, dtype=np.float32) as ep:
        rows, handle = ep.dispatch(moekit.quantize(x, "ue8m0_packed"), ids, borrow=True)
        expected = moekit.permute(x, plan, scale_format="ue8m0_packed")
        assert all(map(np.array_equal, rows, expected))
        assert np.array_equal(
            ep.combine(rows, handle, weights), moekit.combine(expected, plan, weights)
        )
        rows, handle = ep.dispatch(x, ids)
        assert all(
            map(
                np.array_equal,
                ep.combine_backward(x, rows, handle, weights),
                moekit.combine_backward(x, rows, plan, weights),
            )
        )
    assert handle.counts.sum() == ids.size


def test_borrowed_rows_outlive_their_group(device):
    ep = ExpertParallel(None, **SIZES, dtype=torch.float32)
    rows, _ = ep.dispatch(
        torch.ones(1, HIDDEN, device=device),
        torch.zeros(1, TOP_K, device=device).long(),
        borrow=True,
    )
    end = weakref.ref(ep._end)
    del ep
    gc.collect()
    assert end() is None and rows[:TOP_K].sum() == TOP_K * HIDDEN


def test_window_of_deepseek_decode_is_small():
    size = ExpertParallel.window_bytes(
        8, num_experts=256, top_k=8, hidden=7168, max_tokens=128, dtype="bfloat16"
    )
    assert 2 * 8192 * 7168 * 2 < size < 256e6


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"dtype": torch.float8_e4m3fn}, TypeError, "dtype: expected float32"),
        ({"hidden": 2.5}, TypeError, "hidden: expected an integer"),
        ({"top_k": 0}, ValueError, "top_k: expected 1 to 256"),
        ({"timeout": 0}, ValueError, "timeout: expected a positive"),
        ({"max_rows": 0}, ValueError, "max_rows: expected at least 1"),
        ({"max_tokens": 1 << 30}, ValueError, "max_tokens: expected 0 to"),
        ({"placement": [[0, 1, 2, 3, 4, 6]]}, ValueError, "no rank has expert 5"),
        ({"placement": [[0], [1]]}, ValueError, "a list for each of 1 ranks"),
        ({"placement": [[7]]}, ValueError, "placement: expected -1 to 6"),
        ({"device": "mps"}, ValueError, "device: expected the CPU or"),
        ({"group": 3}, TypeError, "group: expected a torch.distributed group"),
    ],
)
def test_wrong_options(options, error, words):
    with pytest.raises(error, match=words):
        ExpertParallel(**{"group": None, "dtype": "float32"} | SIZES | options)


def test_wrong_calls(device):
    x, ids = torch.ones(2, HIDDEN, device=device), torch.zeros(2, TOP_K, device=device).long()
    with ExpertParallel(None, **SIZES, dtype=torch.float32) as ep:
        with pytest.raises(TypeError, match="x: expected float32, got float16"):
            ep.dispatch(x.half(), ids)
        with pytest.raises(ValueError, match=r"ids: expected shape \[2, 3\]"):
            ep.dispatch(x, ids[:, :2])
        with pytest.raises(ValueError, match="borrowed rows have no gradients"):
            ep.dispatch(x.clone().requires_grad_(), ids, borrow=True)
        pending = ep.start_dispatch(x, ids)
        with pytest.raises(ValueError, match="expected a wait for the dispatch"):
            ep.dispatch(x, ids)
        rows, handle = pending.wait()
        with pytest.raises(TypeError, match="handle: expected what dispatch returned"):
            ep.combine(rows, None)
        with pytest.raises(TypeError, match="rows: expected an array, got NoneType"):
            ep.combine_backward(x, None, handle)
        assert torch.equal(ep.combine(rows, handle), TOP_K * x)
    with pytest.raises(ValueError, match="the group is closed"):
        ep.combine(rows, handle)


def test_a_late_rank_is_named():
    ends = ExpertParallel.local(3, **SIZES, dtype=np.float32, timeout=0.2)

    def rank(ep):
        with pytest.raises(TimeoutError, match=r"waited 0\.2 s for rank 1 to begin"), ep:
            ep.dispatch(np.ones((1, HIDDEN), np.float32), np.zeros((1, TOP_K), int))

    on_threads(rank, [ends[0], ends[2]])


@pytest.mark.parametrize("ranks", [2, 8])
def test_whole_rounds_replay_from_graphs(gpu, ranks):
    sizes = {
        "num_experts": 64,
        "top_k": 8,
        "hidden": 1024,
        "max_tokens": 300,
        "dtype": torch.bfloat16,
    }
    x = torch.empty(ranks, 300, 1024, dtype=torch.bfloat16, device=gpu)
    ids, weights = (
        torch.zeros(ranks, 300, 8, device=gpu).int(),
        torch.empty(ranks, 300, 8, device=gpu),
    )

    def layer(ep):
        rows, handle = ep.dispatch(x[ep.rank], ids[ep.rank], scale_format="float32", borrow=True)
        moekit.dequantize(*rows, out=handle.output)
        return ep.combine(handle.output, handle, weights[ep.rank])

    # Loading a kernel waits for those that are running, so one rank loads them all first.
    layer(ExpertParallel(None, **sizes))
    ends = ExpertParallel.local(ranks, **sizes, device=gpu, timeout=5, max_sms=8)
    streams, graphs, ys = (
        [torch.cuda.Stream() for _ in ends],
        [torch.cuda.CUDAGraph() for _ in ends],
        [],
    )
    for ep, stream, graph in zip(ends, streams, graphs, strict=True):
        with torch.cuda.graph(graph, stream=stream):
            ys.append(layer(ep))
    for replay in range(10):
        x.normal_(), weights.uniform_(), ids.random_(-1, 64 >> replay % 5)
        torch.cuda.synchronize()
        for stream, graph in zip(streams, graphs, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        plan = moekit.plan(ids.cpu(), 64)
        rows = moekit.dequantize(*moekit.permute(x.cpu(), plan, scale_format="float32"))
        assert torch.equal(torch.stack(ys).cpu(), moekit.combine(rows, plan, weights.cpu()))
    graphs[0].replay()  # alone
    with pytest.raises(TimeoutError, match="for rank 1"):
        ends[0].check()
    for ep in ends:
        with contextlib.closing(ep):
            assert x.isfinite().all()
