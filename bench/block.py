"""Times one MoE block of transformers in bfloat16, stock and patched, with random weights."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import torch
import transformers as hf
from torch import Tensor, nn

import moekit

BLOCKS = {
    "qwen3": lambda: hf.models.qwen3_moe.modeling_qwen3_moe.Qwen3MoeSparseMoeBlock(
        hf.Qwen3MoeConfig(norm_topk_prob=True)
    ),
    "mixtral": lambda: hf.models.mixtral.modeling_mixtral.MixtralSparseMoeBlock(hf.MixtralConfig()),
    "gpt-oss": lambda: hf.models.gpt_oss.modeling_gpt_oss.GptOssMLP(hf.GptOssConfig()),
    "deepseek-v3": lambda: hf.models.deepseek_v3.modeling_deepseek_v3.DeepseekV3MoE(
        hf.DeepseekV3Config()
    ),
}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def microseconds(call: Callable[[], object]) -> float:
    """Wall-clock time from Python: the median of laps of about 30 ms, after one to warm up."""
    laps, repeats = [], 1
    while len(laps) < 3 or (len(laps) < 9 and sum(laps) < 2):
        torch.get_device_module(DEVICE).synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        torch.get_device_module(DEVICE).synchronize()
        laps.append((time.perf_counter() - start) / repeats)
        repeats = max(1, int(0.03 / laps[-1]))
    return 1e6 * statistics.median(laps[1:])


def output(block: nn.Module, x: Tensor) -> Tensor:
    y = block(x)
    return y[0] if isinstance(y, tuple) else y


def replayed(block: nn.Module, x: Tensor) -> float:
    """Ten tokens in turn, so that no expert's weights are still in the cache."""
    graph, inputs = torch.cuda.CUDAGraph(), [torch.randn_like(x) for _ in range(10)]
    with torch.cuda.graph(graph):
        for each in inputs:
            block(each)
    return microseconds(graph.replay) / len(inputs)


def train(block: nn.Module, x: Tensor) -> tuple[float, float]:
    """Microseconds for forward and backward, and the MiB that forward keeps for backward."""
    grad, leaves, kept = torch.randn_like(x), [x, *block.parameters()], {}

    def note(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output(block, x)
    for parameter in block.parameters():
        kept.pop(parameter.data_ptr(), None)
    both_ways = microseconds(lambda: torch.autograd.grad(output(block, x), leaves, grad))
    return both_ways, sum(kept.values()) / 2**20


def use(block: nn.Module, implementation: str) -> nn.Module:
    moekit.unpatch(block).experts.config._experts_implementation_internal = implementation
    return block


def compare(block: nn.Module, x: Tensor, backward: bool) -> str:
    tokens = x.shape[1]
    settings = ["grouped_mm", *["batched_mm"] * (tokens == 1), *["eager"] * (DEVICE == "cpu")]
    with torch.no_grad():
        stock, best = min((microseconds(partial(use(block, s), x)), s) for s in settings)
        expected = output(block, x).float()
        errors = (output(moekit.patch(block), x) - expected).norm(dim=-1) / expected.norm(dim=-1)
        # The median, as a tie between two bfloat16 logits may send a token elsewhere.
        if not errors.median() < 0.02:
            sys.exit(f"the patched block gives another answer at {tokens} tokens")
        ours = microseconds(partial(block, x))
        line = f"{tokens:6} tokens: {stock:.0f} ({best}) / {ours:.0f}, {stock / ours:.2f}x"
        if DEVICE == "cuda" and tokens == 1:
            line += f"; from a graph {replayed(block, x):.1f}"
    if backward:
        (ours, our_memory), (stock, memory) = train(block, x), train(use(block, "grouped_mm"), x)
        line += f"; with backward {stock:.0f} / {ours:.0f}, {stock / ours:.2f}x"
        line += f", keeping {memory:.0f} / {our_memory:.0f} MiB"
    return line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "tokens",
        type=int,
        nargs="*",
        default=[1, 16, 128, 4096, 16384] if DEVICE == "cuda" else [1, 128, 2048],
    )
    parser.add_argument("--model", choices=BLOCKS, nargs="+", default=["qwen3"])
    parser.add_argument("--backward", action="store_true")
    options = parser.parse_args()
    torch.set_default_dtype(torch.bfloat16)
    for model in options.model:
        with torch.device(DEVICE):
            block = BLOCKS[model]()
        for parameter in block.parameters():
            nn.init.normal_(parameter, std=0.02)
        print(f"{model} on {DEVICE}; microseconds, best stock setting / patched")
        for tokens in options.tokens:
            x = torch.randn(1, tokens, block.experts.config.hidden_size, device=DEVICE)
            print(compare(block, x.requires_grad_(), options.backward), flush=True)


if __name__ == "__main__":
    main()
