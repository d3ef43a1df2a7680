"""`moekit bench --ranks`: a group's calls, beside one rank that does all of their work.

The ranks are threads on a CPU and streams on one GPU, so no link is crossed. Under torchrun each
is a process with a GPU of its own, if there are any, and "one rank" does only its own tokens' work.
"""

from __future__ import annotations

import os
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import moekit
from moekit import ExpertParallel
from moekit._cli.bench import timing
from moekit._cli.bench.cases import agree
from moekit._cli.bench.experts import Experts
from moekit._cli.bench.shapes import Preset

OPERATIONS = "dispatch", "expert_ffn"
_WAYS: dict[str, dict[str, Any]] = {
    "moekit": {"borrow": True},
    "moekit FP8 out": {"borrow": True, "scale_format": "float32"},
    "moekit owned rows": {},
}


def _is_launched() -> bool:
    return "LOCAL_RANK" in os.environ


@contextmanager
def joined(options: Namespace) -> Iterator[bool]:
    """Gives whether this process is the one that reports."""
    if not _is_launched():
        yield True
        return
    if options.ranks != (started := int(os.environ["WORLD_SIZE"])):
        raise ValueError(f"--ranks: expected the {started} that were started, got {options.ranks}")
    if options.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("gloo")
    try:
        yield dist.get_rank() == 0
    finally:
        dist.destroy_process_group()


def _ends(preset: Preset, tokens: int, options: Namespace) -> list[ExpertParallel]:
    sizes: dict[str, Any] = {
        "num_experts": preset.experts,
        "top_k": preset.top_k,
        "hidden": preset.hidden,
        "max_tokens": tokens,
        "dtype": torch.bfloat16,
        "device": options.device,
        # Room for the worst case would not fit at large sizes.
        "max_rows": min(2, options.ranks) * tokens * preset.top_k if tokens > 128 else None,
    }
    if _is_launched():
        return [ExpertParallel(dist.group.WORLD, **sizes)]
    return ExpertParallel.local(options.ranks, **sizes)


def _alone(experts: int, x: Tensor, ids: Tensor, weights: Tensor) -> Any:
    plan = moekit.plan(ids, experts)
    return moekit.combine(moekit.permute(x, plan), plan, weights)


def _round_trip(ep: ExpertParallel, x: Tensor, ids: Tensor, weights: Tensor, **way: Any) -> Any:
    rows, handle = ep.dispatch(x, ids, **way)
    return ep.combine(handle.output if isinstance(rows, tuple) else rows, handle, weights)


def measure(operation: str, experts: Experts, tokens: int, options: Namespace) -> dict[str, Any]:
    preset, device = experts.preset, options.device
    with ExitStack() as stack:
        ends = [stack.enter_context(end) for end in _ends(preset, tokens, options)]
        matrices = experts.stored if operation == "expert_ffn" else []  # the same on all ranks
        torch.manual_seed(ends[0].rank)
        x = torch.randn(len(ends), tokens, preset.hidden, device=device).bfloat16()
        logits = torch.randn(len(ends), tokens, preset.experts, device=device)
        whole = x, *moekit.route(logits, preset.top_k)
        shares = list(zip(ends, *whole, strict=True))
        calls: dict[str, list[timing.Call]]
        if matrices:
            cuts = [slice(ep.experts[0], ep.experts[-1] + 1) for ep in ends]
            calls = {
                "moekit": [
                    partial(ep.expert_ffn, *own, *(m[cut] for m in matrices))
                    for (ep, *own), cut in zip(shares, cuts, strict=True)
                ],
                "one rank": [partial(moekit.expert_ffn, *whole, *matrices)],
            }
        else:
            calls = {
                name: [partial(_round_trip, *share, **way) for share in shares]
                for name, way in _WAYS.items()
            }
            calls["one rank"] = [partial(_alone, preset.experts, *whole)]
        runs = {name: timing.side_by_side(device, each) for name, each in calls.items()}
        expected = torch.cat(runs["one rank"]()).view_as(x)
        for name, run in runs.items():  # FP8 rows have no experts to turn them into results
            if "FP8" not in name and not agree(torch.cat(run()).view_as(x), expected):
                raise RuntimeError(f"{operation}: {name} and one rank give different answers")
        seconds = timing.whole_runs(device, runs)
        for end in ends:
            end.check()
    return {"microseconds": {name: 1e6 * each / timing.ROUNDS for name, each in seconds.items()}}
