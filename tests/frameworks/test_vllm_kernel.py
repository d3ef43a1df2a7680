"""The manual's recipe for vLLM's block kernels, on its Triton kernel, which a CPU interprets."""

import os
import re
import subprocess
import sys
from pathlib import Path

import torch

MANUAL = Path(__file__).parents[2] / "docs" / "python.md"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def recipe(ids, num_experts, block):
    samples = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    (sample,) = (sample for sample in samples if "def align_block_size" in sample)
    exec(sample, names := {})
    return names["align_block_size"](ids, block, num_experts)


def multiply(x, matrices, top_k, aligned, block):
    """The product, and the row that lies before it in memory."""
    import triton.language as tl
    from vllm.model_executor.layers.fused_moe.fused_moe import invoke_fused_moe_triton_kernel

    memory = x.new_full((1 + len(x) * top_k, matrices.shape[1]), 7)
    y = memory[1:].view(len(x), top_k, -1)
    tiles = {"BLOCK_SIZE_M": block, "BLOCK_SIZE_N": 32, "BLOCK_SIZE_K": 32, "GROUP_SIZE_M": 1}
    unquantized = [False] * 5
    invoke_fused_moe_triton_kernel(
        x, matrices, y, None, None, None, *aligned, False, top_k, tiles, tl.float16, *unquantized
    )
    return y, memory[0]


def main():
    import moekit

    torch.manual_seed(0)
    torch.set_default_device(DEVICE)
    matrices = torch.randn(8, 32, 64).half() / 8
    for tokens, top_k, block in (1, 2, 16), (5, 3, 16), (70, 2, 32):
        x = torch.randn(1 + tokens, 64).half()[1:]  # slot -1 may read the row before
        ids, _ = moekit.route(torch.randn(tokens, 8), top_k)
        aligned = recipe(ids, 8, block)
        y, before = multiply(x, matrices, top_k, aligned, block)
        expected = torch.einsum("th,tknh->tkn", x.float(), matrices[ids].float())
        torch.testing.assert_close(y, expected.half(), atol=2e-3, rtol=2e-3)
        assert (before == 7).all()

        # That row is where the plan's own padding would go.
        slots = moekit.plan(ids, 8, align=block).slots
        assert (multiply(x, matrices, top_k, (slots, *aligned[1:]), block)[1] != 7).any()


def test_the_recipe():
    # vLLM keeps Triton without a driver only if the list of devices is empty.
    interpret = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""} if DEVICE == "cpu" else {}
    subprocess.run([sys.executable, __file__], env=os.environ | interpret, check=True)


if __name__ == "__main__":
    main()
