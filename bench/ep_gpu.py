"""Times a round trip of expert parallelism on GPUs, beside one rank's plan, permute and combine.

    python bench/ep_gpu.py                                        8 ranks on one GPU: protocol cost
    torchrun --standalone --nproc-per-node gpu bench/ep_gpu.py    a rank on each GPU

Each rank replays a CUDA graph of several rounds; a time is the median until all have finished. On
one GPU, a whole layer's `expert_ffn` follows.
"""

import os
import statistics
from collections.abc import Callable, Sequence
from functools import partial

# Ranks that share a GPU must not queue behind each other.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")

import torch
import torch.distributed as dist
from torch import Tensor

import moekit

EXPERTS, TOP_K, HIDDEN, ROUNDS = 256, 8, 7168, 10
METHODS = {
    "borrowed": {"borrow": True},
    "borrowed, FP8 out": {"borrow": True, "scale_format": "float32"},
    "owned rows": {},
}


def alone(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    plan = moekit.plan(ids, EXPERTS)
    return moekit.combine(moekit.permute(x, plan), plan, weights)


def round_trip(
    ep: moekit.ExpertParallel, x: Tensor, ids: Tensor, weights: Tensor, **options: object
) -> Tensor:
    rows, handle = ep.dispatch(x, ids, **options)
    return ep.combine(handle.output if isinstance(rows, tuple) else rows, handle, weights)


def measure(calls: Sequence[Callable[[], Tensor]]) -> tuple[float, Tensor]:
    """Microseconds a round, and the results."""
    streams = [torch.cuda.Stream() for _ in calls]
    graphs = [torch.cuda.CUDAGraph() for _ in calls]
    results = []
    for call, stream, graph in zip(calls, streams, graphs, strict=True):
        with torch.cuda.graph(graph, stream=stream):
            for _ in range(ROUNDS - 1):
                call()
            results.append(call())
    samples = []
    for _ in range(8):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda.synchronize()
        torch.cuda._sleep(2_000_000)  # so that all the graphs are queued before any starts
        start.record()
        for stream, graph in zip(streams, graphs, strict=True):
            stream.wait_event(start)
            with torch.cuda.stream(stream):
                graph.replay()
        for stream in streams:
            torch.cuda.current_stream().wait_stream(stream)
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end) * 1000 / ROUNDS)
    return statistics.median(samples[1:]), torch.cat(results)


def compare(tokens: int, launched: bool) -> None:
    ranks = dist.get_world_size() if launched else 8
    sizes = {
        "num_experts": EXPERTS,
        "top_k": TOP_K,
        "hidden": HIDDEN,
        "max_tokens": tokens,
        "dtype": torch.bfloat16,
        "max_rows": min(2, ranks) * tokens * TOP_K if tokens > 128 else None,
        "device": "cuda",
        "timeout": 20,
    }
    ends = (
        [moekit.ExpertParallel(dist.group.WORLD, **sizes)]
        if launched
        else moekit.ExpertParallel.local(ranks, **sizes)
    )
    x = torch.randn(len(ends), tokens, HIDDEN, device="cuda").bfloat16()
    ids, weights = moekit.route(torch.randn(len(ends), tokens, EXPERTS, device="cuda"), TOP_K)
    single, expected = measure([partial(alone, x, ids, weights)])
    say = print if ends[0].rank == 0 else str
    say(f"{ranks} ranks of {tokens} tokens, {ends[0].engine}; on one rank: {single:.1f} us")
    for name, options in METHODS.items():
        time, y = measure(
            [
                partial(round_trip, ep, x[i], ids[i], weights[i], **options)
                for i, ep in enumerate(ends)
            ]
        )
        for ep in ends:
            ep.check()
        if "scale_format" not in options and not torch.equal(y, expected.view_as(y)):
            raise SystemExit(f"{name}: other bits than one rank's")
        say(f"  {name:18} {time:9.1f} us  {time / single:.2f}x")
    for ep in ends:
        ep.close()


def compare_layer(tokens: int, ranks: int = 8) -> None:
    """Qwen3-30B-A3B's experts, shared out among ranks on this GPU."""
    experts, hidden, width = 128, 2048, 768
    ends = moekit.ExpertParallel.local(
        ranks,
        num_experts=experts,
        top_k=TOP_K,
        hidden=hidden,
        max_tokens=tokens,
        dtype=torch.bfloat16,
        device="cuda",
        timeout=20,
    )
    shapes = (ranks, tokens, hidden), (experts, 2 * width, hidden), (experts, hidden, width)
    x, *matrices = (torch.randn(s, device="cuda", dtype=torch.bfloat16) / 16 for s in shapes)
    ids, weights = moekit.route(torch.randn(ranks, tokens, experts, device="cuda"), TOP_K)
    single, expected = measure([partial(moekit.expert_ffn, x, ids, weights, *matrices)])
    own = zip(ends, x, ids, weights, *(m.chunk(ranks) for m in matrices), strict=True)
    time, y = measure([partial(ep.expert_ffn, *arguments) for ep, *arguments in own])
    for ep in ends:
        ep.check()
        ep.close()
    if not torch.equal(y, expected.view_as(y)):
        raise SystemExit("expert_ffn: other bits than one rank's")
    print(f"expert_ffn, {ranks} ranks of {tokens} tokens; on one rank: {single:.1f} us")
    print(f"  {'sharded':18} {time:9.1f} us  {time / single:.2f}x")


def main() -> None:
    launched = "LOCAL_RANK" in os.environ
    if launched:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        dist.init_process_group("gloo")
        torch.manual_seed(dist.get_rank())
    for tokens in (8, 128, 4096):
        compare(tokens, launched)
    if launched:
        dist.destroy_process_group()
    else:
        compare_layer(1024)


if __name__ == "__main__":
    main()
