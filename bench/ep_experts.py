"""Times `ExpertParallel.expert_ffn` beside dispatch, experts and combine in turn.

    torchrun --standalone --nproc-per-node 2 bench/ep_experts.py [TOKENS [PIECES]]

Each is timed with windows, and with messages only, where the pieces overlap. On a CPU those go over
Gloo, whose thread needs a core beside each rank's. A time is the median of the slowest rank's.
"""

import os
import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

import moekit

EXPERTS, TOP_K, HIDDEN, WIDTH, ROUNDS = 128, 8, 2048, 768, 5  # Qwen3-30B-A3B


def milliseconds(call: Callable[[], Tensor]) -> float:
    dist.barrier()
    start = time.perf_counter()
    y = call()
    y.flatten()[0].item()
    taken = torch.tensor(time.perf_counter() - start, device=y.device)
    dist.all_reduce(taken, dist.ReduceOp.MAX)
    return 1000 * taken.item()


def compare(tokens: int, pieces: int, window_ranks: int | None, device: torch.device) -> None:
    whole, small = (
        moekit.ExpertParallel(
            dist.group.WORLD,
            EXPERTS,
            TOP_K,
            HIDDEN,
            most,
            torch.bfloat16,
            device=device,
            window_ranks=window_ranks,
        )
        for most in (tokens, -(-tokens // pieces))
    )
    shapes = (
        (tokens, HIDDEN),
        (len(whole.experts), 2 * WIDTH, HIDDEN),
        (len(whole.experts), HIDDEN, WIDTH),
    )
    x, *matrices = (
        torch.empty(s, dtype=torch.bfloat16, device=device).uniform_(-0.1, 0.1) for s in shapes
    )
    ids, weights = moekit.route(torch.randn(tokens, EXPERTS, device=device), TOP_K)

    def in_turn() -> Tensor:
        rows, handle = whole.dispatch(x, ids, borrow=True)
        moekit.experts(rows, handle.offsets, *matrices, batch_invariant=True, out=handle.output)
        return whole.combine(handle.output, handle, weights)

    calls = {
        "three steps": in_turn,
        "one piece": lambda: whole.expert_ffn(x, ids, weights, *matrices, batch_invariant=True),
        f"{pieces} pieces": lambda: small.expert_ffn(
            x, ids, weights, *matrices, batch_invariant=True
        ),
    }
    first, *others = (call() for call in calls.values())
    assert all(torch.equal(first, other) for other in others)
    rounds = [[milliseconds(call) for call in calls.values()] for _ in range(ROUNDS)]
    for name, times in zip(calls, zip(*rounds, strict=True), strict=True):
        if whole.rank == 0:
            spread = f"{min(times):.1f} to {max(times):.1f}"
            print(f"{whole.engine:18}{name:14}{statistics.median(times):9.1f} ms  ({spread})")


def main(tokens: int = 1024, pieces: int = 4) -> None:
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo")
    torch.manual_seed(dist.get_rank())
    for window_ranks in None, 1:
        compare(tokens, pieces, window_ranks, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
