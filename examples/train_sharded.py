"""Trains an MoE layer whose experts are spread over ranks, beside the whole layer in one process.

torchrun --standalone --nproc-per-node 2 examples/train_sharded.py
"""

import copy
import os

import torch
import torch.distributed as dist
from torch import Tensor, nn

import moekit

TOKENS, HIDDEN, EXPERTS, TOP_K, STEPS = 96, 32, 8, 2, 30


def run_experts(rows: Tensor, offsets: Tensor, matrices: Tensor) -> Tensor:
    return moekit.grouped_mm(rows, matrices, offsets, transposed=True).tanh()


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Linear(HIDDEN, HIDDEN)
        self.router = nn.Linear(HIDDEN, EXPERTS, bias=False)
        self.experts = nn.Parameter(torch.randn(EXPERTS, HIDDEN, HIDDEN) / HIDDEN**0.5)

    def forward(self, x: Tensor, ep: moekit.ExpertParallel | None = None) -> Tensor:
        x = self.embed(x)
        ids, weights = moekit.route(self.router(x), TOP_K)
        if ep is None:
            plan = moekit.plan(ids, EXPERTS)
            return moekit.combine(
                run_experts(moekit.permute(x, plan), plan.offsets, self.experts), plan, weights
            )
        rows, handle = ep.dispatch(x, ids)
        return ep.combine(run_experts(rows, handle.offsets, self.experts), handle, weights)


def main() -> None:
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
    dist.init_process_group("nccl" if on_gpus else "gloo", device_id=device if on_gpus else None)
    ep = moekit.ExpertParallel(
        dist.group.WORLD, EXPERTS, TOP_K, HIDDEN, TOKENS, torch.float32, device=device
    )

    torch.manual_seed(0)  # every rank starts from the same layer, and keeps only its own experts
    whole = Layer().to(device)
    shard = copy.deepcopy(whole)
    shard.experts = nn.Parameter(whole.experts.detach()[ep.experts])
    optimizer = torch.optim.SGD([*whole.parameters(), *shard.parameters()], lr=0.1)

    for step in range(STEPS):
        x = torch.randn(ep.ranks, TOKENS, HIDDEN).to(device)
        errors = (whole(x) - x.sin()).square().sum() / (ep.ranks * TOKENS)
        mine = x[ep.rank]
        my_errors = (shard(mine, ep) - mine.sin()).square().sum() / (ep.ranks * TOKENS)
        optimizer.zero_grad()
        (errors + my_errors).backward()
        for (name, sharded), single in zip(
            shard.named_parameters(), whole.parameters(), strict=True
        ):
            if name == "experts":
                torch.testing.assert_close(sharded.grad, single.grad[ep.experts])
            else:
                dist.all_reduce(sharded.grad)
                torch.testing.assert_close(sharded.grad, single.grad)
        optimizer.step()
        if ep.rank == 0 and step % 10 in (0, 9):
            print(f"step {step:2}: loss {errors.item():.3f}; gradients match ({ep.engine})")
    ep.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
