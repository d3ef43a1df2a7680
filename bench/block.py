"""Times one Qwen3-30B-A3B MoE block of transformers on a GPU, stock and patched.

Usage: python bench/block.py [TOKENS ...]
"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

import moekit


def microseconds(call: Callable[[], object], repeats: int = 10) -> float:
    """Wall-clock time from Python: the median of several laps, of which the first warms up."""
    laps = []
    for _ in range(8):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        torch.cuda.synchronize()
        laps.append((time.perf_counter() - start) * 1e6 / repeats)
    return statistics.median(laps[1:])


def forward_and_backward(block: nn.Module, x: Tensor, grad: Tensor) -> object:
    return torch.autograd.grad(block(x), [x, *block.parameters()], grad)


def measure(block: nn.Module, x: Tensor) -> tuple[Tensor, float, float]:
    with torch.no_grad():
        y, forward = block(x), microseconds(partial(block, x))
    return y, forward, microseconds(partial(forward_and_backward, block, x, torch.randn_like(x)))


def main(token_counts: list[int]) -> None:
    config = Qwen3MoeConfig(norm_topk_prob=True, experts_implementation="grouped_mm")
    block = Qwen3MoeSparseMoeBlock(config).to("cuda", torch.bfloat16)
    for parameter in block.parameters():
        nn.init.normal_(parameter, std=0.02)
    print(f"{torch.cuda.get_device_name()}; microseconds, stock grouped_mm / patched")
    for tokens in token_counts:
        x = torch.randn(1, tokens, config.hidden_size).to("cuda", torch.bfloat16).requires_grad_()
        expected, *stock = measure(moekit.unpatch(block), x)
        got, *ours = measure(moekit.patch(block), x)
        # The median, as a tie between two bfloat16 logits may send a token elsewhere.
        if not ((got - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.02:
            sys.exit(f"the patched block gives another answer at {tokens} tokens")
        cells = (
            f"{name} {a:.0f} / {b:.0f} ({a / b:.2f}x)"
            for name, a, b in zip(("forward", "with backward"), stock, ours, strict=True)
        )
        print(f"{tokens:6} tokens:", ", ".join(cells))


if __name__ == "__main__":
    main([int(count) for count in sys.argv[1:]] or [1, 128, 4096, 16384])
