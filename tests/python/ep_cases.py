"""What one rank checks, on any engine. `make(**options)` creates this rank's end of a group.

As a program, it runs them on one rank of several processes:
    ep_cases.py mpi
    ep_cases.py gloo|nccl cpu|cuda RANK RANKS STORE-FILE
"""

import faulthandler
import os
import sys
import time
from functools import partial

import ep_failures
import ep_ffn_cases
import pytest
import torch
from deadline import HUNG, short
from torch.utils.checkpoint import checkpoint

import moekit

EXPERTS, TOP_K, HIDDEN, MOST = 7, 3, 136, 9
SIZES = {"num_experts": EXPERTS, "top_k": TOP_K, "hidden": HIDDEN, "max_tokens": MOST}


def batch(ep, device, seed, dtype=torch.float32):
    """Every rank's tokens, ids and weights together, and this rank's share of them."""
    random = torch.Generator().manual_seed(seed)
    counts = [(MOST, 0, 4, 1)[(rank + seed) % 4] for rank in range(ep.ranks)]
    x = torch.randn(sum(counts), HIDDEN, generator=random).to(device, dtype)
    ids = torch.randint(-1, EXPERTS, (sum(counts), TOP_K), generator=random).to(device)
    weights = torch.rand(sum(counts), TOP_K, generator=random).to(device)
    return x, ids, weights, slice(sum(counts[: ep.rank]), sum(counts[: ep.rank + 1]))


def scale_rows(rows, offsets, gains):
    """Elementwise experts, whose bits do not depend on how rows are batched."""
    ends = offsets.tolist()
    parts = [rows[a:b] * gain for a, b, gain in zip(ends, ends[1:], gains, strict=False) if b > a]
    return torch.cat(parts) if parts else rows.new_zeros(0, HIDDEN)


def alone(x, ids, weights, gains):
    plan = moekit.plan(ids, EXPERTS)
    rows = scale_rows(moekit.permute(x, plan), plan.offsets, gains)
    return moekit.combine(
        torch.cat([rows, rows.new_zeros(ids.numel() - len(rows), HIDDEN)]), plan, weights
    )


def make_gains(device, dtype=torch.float32):
    return torch.linspace(-2, 3, EXPERTS * HIDDEN).view(EXPERTS, HIDDEN).to(device, dtype)


def forward_has_one_ranks_bits(make, device):
    gains = make_gains(device, torch.bfloat16)
    with make(**SIZES, dtype=torch.bfloat16, align=4) as ep:
        for seed in range(8):
            x, ids, weights, mine = batch(ep, device, seed, torch.bfloat16)
            scale_format, borrow = (None, "float32", None, "ue8m0")[seed % 4], seed % 3 == 0
            pending = ep.start_dispatch(
                x[mine], ids[mine], scale_format=scale_format, borrow=borrow
            )
            if scale_format:
                x = moekit.dequantize(*moekit.quantize(x, scale_format))
            rows, handle = pending.wait()
            assert torch.equal(handle.counts.long(), moekit.count(ids, EXPERTS)[ep.experts].long())
            rows = moekit.dequantize(*rows) if scale_format else rows
            results = scale_rows(rows, handle.offsets, gains[ep.experts])
            if borrow:
                handle.output[: len(results)] = results
            y = ep.start_combine(handle.output if borrow else results, handle, weights[mine]).wait()
            assert torch.equal(y, alone(x, ids, weights, gains)[mine])


def gradients_of_stacked_layers(make, device):
    with make(**SIZES, dtype=torch.float32) as ep:
        for seed in range(3):
            x, ids, weights, mine = batch(ep, device, seed)
            whole = [t.requires_grad_() for t in (x, weights, make_gains(device))]
            shard = [
                t.detach()[i].requires_grad_()
                for t, i in zip(whole, (mine, mine, ep.experts), strict=True)
            ]
            y, expected = shard[0], x
            for layer_ids in (ids, ids.flip(1), ids.roll(1, 0)):
                rows, handle = ep.dispatch(y, layer_ids[mine])
                results = scale_rows(rows, handle.offsets, shard[2])
                y = ep.combine(results, handle, shard[1], sum_per_rank=seed == 2).sin()
                expected = alone(expected, layer_ids, weights, whole[2]).sin()
            got = torch.autograd.grad(y.sum(), shard, materialize_grads=True)
            wanted = torch.autograd.grad(expected.sum(), whole, materialize_grads=True)
            for ours, theirs, index in zip(got, wanted, (mine, mine, ep.experts), strict=True):
                torch.testing.assert_close(ours, theirs[index], atol=2e-3, rtol=1e-4)


def backward_when_one_rank_has_all_the_work(make, device):
    with make(**SIZES, dtype=torch.float32) as ep:
        x = torch.ones(2, 2, HIDDEN, device=device, requires_grad=True)
        gains = make_gains(device)[ep.experts].requires_grad_()
        rows, handle = ep.dispatch(x, torch.zeros(2, 2, TOP_K, dtype=torch.int64, device=device))
        y = ep.combine(scale_rows(rows, handle.offsets, gains), handle)
        assert y.shape == x.shape
        grad_x, grad_gains = torch.autograd.grad(y.sum(), (x, gains), materialize_grads=True)
        torch.testing.assert_close(grad_x, TOP_K * make_gains(device)[0].expand_as(x))
        assert grad_gains.sum() == (ep.rank == 0) * ep.ranks * 4 * TOP_K * HIDDEN


def gradients_under_checkpointing(make, device):
    def layer(x):
        rows, handle = ep.dispatch(x, ids[mine])
        return ep.combine(rows.sin(), handle, weights[mine])

    with make(**SIZES, dtype=torch.float32) as ep:
        x, ids, weights, mine = batch(ep, device, 0)
        x = x[mine].requires_grad_()
        ys = layer(x), checkpoint(layer, x, use_reentrant=False)
        assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in ys))


def experts_move_bit_for_bit(make, device):
    random = torch.Generator().manual_seed(0)
    for dtype, align, shape in (torch.bfloat16, 1, (5, 67)), (torch.int32, 2, ()):
        bits = torch.randint(-(2**31), 2**31, (EXPERTS, *shape), generator=random)
        whole = bits.int().view(torch.float32).to(device)  # NaNs and all
        with make(**SIZES, dtype=dtype, align=align, device=device) as ep:
            placement = moekit.place_experts(range(EXPERTS), ep.ranks, 2 * (ep.ranks - 1))
            with pytest.raises(ValueError, match="rank 0"):
                ep.move_experts(whole[ep.experts * (1 + (ep.rank == 0))], placement)
            moved = ep.move_experts(whole[ep.experts], placement)
            assert torch.equal(moved.view(torch.int32), whole[placement[ep.rank]].view(torch.int32))


def too_many_tokens_on_one_rank(make, device):
    with make(**SIZES, dtype=torch.float32) as ep:
        count = MOST + (ep.rank == ep.ranks - 1)
        x, ids = (
            torch.ones(count, HIDDEN, device=device),
            torch.zeros(count, TOP_K, device=device).int(),
        )
        with pytest.raises(
            ValueError, match=f"rank {ep.ranks - 1} has 10 tokens, but max_tokens is 9"
        ):
            ep.dispatch(x, ids)
            ep.check()
        assert torch.equal(ep.combine(*ep.dispatch(x[:2], ids[:2])), TOP_K * x[:2])


CASES = [
    forward_has_one_ranks_bits,
    gradients_of_stacked_layers,
    backward_when_one_rank_has_all_the_work,
    gradients_under_checkpointing,
    experts_move_bit_for_bit,
    too_many_tokens_on_one_rank,
    *ep_ffn_cases.CASES,
]


def run_process(groups, barrier, rank, ranks, device, engines):
    """`groups()` gives a fresh group, as a deadline that passes breaks one of NCCL's."""

    def make_for(group, window_ranks):
        return lambda **options: moekit.ExpertParallel(group, **options, window_ranks=window_ranks)

    x, ids = torch.ones(1, HIDDEN, device=device), torch.zeros(1, TOP_K, device=device).int()
    is_last, doomed = rank == ranks - 1, []
    for window_ranks, name in engines.items():
        group = groups()
        make = make_for(group, window_ranks)
        with pytest.raises(ValueError, match="hidden: expected the same on every rank"):
            make(**SIZES | {"hidden": HIDDEN + is_last}, dtype=torch.float32)
        for case in CASES:
            case(make, device)
        if device == "cpu" and window_ranks != 2:
            for case in ep_failures.IN_STEP:
                case(make)
            for case in ep_failures.OF_PROCESSES[bool(window_ranks) * 3 :]:
                case(make, partial(barrier, group))
        if hasattr(group, "Iallreduce"):
            ep_failures.mpi_makes_progress_during_a_wait(make, group)
        for _ in range(2):
            doomed.append(
                make_for(groups(), window_ranks)(
                    **SIZES, dtype=torch.float32, timeout=short(), device=device
                )
            )
            assert doomed[-1].engine == name, doomed[-1].engine
    for ep in doomed:
        ep.combine(*ep.dispatch(x, ids))
        ep.check()
    time.sleep(0.5)
    if is_last:  # first silent, then gone
        time.sleep(1.25 * short() * len(engines))
        print("passed", flush=True)
        os._exit(0)
    for ep in doomed[::2] + doomed[1::2]:
        with pytest.raises(TimeoutError, match=f"for rank {ranks - 1}"):
            ep.dispatch(x, ids)
            ep.check()
        ep.close()
    if device == "cuda":
        torch.cuda.synchronize()
    assert x.sum().item() == HIDDEN  # the GPU still works
    print("passed", flush=True)
    os._exit(0)


def cpu_engines(messages, rank):
    return {
        None: "shared memory",
        1: messages,
        2: f"shared memory + {messages}" if rank < 2 else messages,
    }


def main(backend, device="cpu", rank=0, ranks=0, store=""):
    if backend == "mpi":
        from mpi4py.MPI import COMM_WORLD

        rank = COMM_WORLD.Get_rank()
        run_process(
            lambda: COMM_WORLD,
            type(COMM_WORLD).Barrier,
            rank,
            COMM_WORLD.Get_size(),
            "cpu",
            cpu_engines("mpi", rank),
        )
    rank, ranks, dist = int(rank), int(ranks), torch.distributed
    engines = cpu_engines("gloo", rank)
    if device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
        engines = {None: "symmetric memory"} if backend == "gloo" else {1: "nccl"}
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=ranks)
    import nn_cases

    if device == "cpu" or backend == "gloo":
        nn_cases.one_ranks_failure_reaches_all(device)
        nn_cases.a_failed_recomputation_reaches_all(device)
    if device == "cpu" or (torch.cuda.device_count() >= ranks and backend == "nccl"):
        ep_ffn_cases.experts_compile(partial(moekit.ExpertParallel, dist.group.WORLD), device)
        nn_cases.run(device, f"{store}.checkpoint")
    run_process(dist.new_group, dist.barrier, rank, ranks, device, engines)


if __name__ == "__main__":
    faulthandler.dump_traceback_later(HUNG - 30, exit=True)  # a hang says where it is
    main(*sys.argv[1:])
