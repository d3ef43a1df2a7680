"""Trains a model whose experts are spread over ranks, while DDP replicates the rest.

torchrun --standalone --nproc-per-node 2 examples/train_sharded.py
"""

import os

import torch
import torch.distributed as dist
from torch import nn

import moekit

TOKENS, HIDDEN, WIDTH, EXPERTS, TOP_K, STEPS = 96, 32, 64, 8, 2, 60

on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
if on_gpus:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpus else "gloo")

torch.manual_seed(0)
block = moekit.nn.MoE(
    HIDDEN, WIDTH, EXPERTS, TOP_K, dist.group.WORLD, score="sigmoid", bias_rate=0.01, device=device
)
model = nn.Sequential(nn.Linear(HIDDEN, HIDDEN, device=device), block)
sharded = moekit.nn.keep_sharded(model)
model = nn.parallel.DistributedDataParallel(model)
# An optimiser cannot step DTensors and plain tensors in one group.
groups = [{"params": [p for p in model.parameters() if (p in sharded) == s]} for s in (True, False)]
optimizer = torch.optim.Adam(groups, lr=0.01)

torch.manual_seed(dist.get_rank())
for step in range(STEPS):
    x = torch.randn(TOKENS, HIDDEN, device=device)
    loss = (model(x) - x.sin()).square().mean()
    optimizer.zero_grad()
    loss.backward()
    moekit.nn.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    counts = block.update_bias()
    if dist.get_rank() == 0 and step % 10 == 0:
        print(f"step {step:2}: loss {loss.item():.3f}; slots {counts.tolist()}")
dist.destroy_process_group()
