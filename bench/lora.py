"""Times LoRA through PEFT on random weights: one Qwen3-30B-A3B block, or a whole training step."""

import argparse
import copy
from functools import partial

import torch
import transformers as hf
from block import BLOCKS, DEVICE, microseconds, output, replayed
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn

import moekit
from moekit._transformers.layers import is_experts
from moekit._transformers.packed import Packed

MATRICES = "gate_up_proj", "down_proj"
MODELS = {
    "qwen3": lambda: hf.Qwen3MoeConfig(num_hidden_layers=48, head_dim=128, norm_topk_prob=True),
    "gpt-oss": lambda: hf.GptOssConfig(),
}


def pack(experts: nn.Module, format: str, device: str = DEVICE) -> None:
    """As `moekit.load` leaves them. Meta tensors get random weights."""
    for name in MATRICES:
        floats = getattr(experts, name).detach()
        floats = floats.mT if experts.is_transposed else floats
        if floats.is_meta:
            floats = torch.empty(floats.shape, device=DEVICE).normal_(0, 0.02)
        delattr(experts, name)
        setattr(experts, name, Packed(moekit.quantize_weights(floats, format), False).to(device))


def adapt(model: nn.Module, rank: int, modules: list[str]) -> nn.Module:
    targets = [f"experts.{name}" for name in MATRICES]
    model = get_peft_model(
        model, LoraConfig(r=rank, target_modules=modules, target_parameters=targets)
    )
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(parameter, std=0.01)
    return model


def train(block: nn.Module, x: Tensor) -> tuple[float, float]:
    """Milliseconds for forward and backward, and the MiB that forward keeps for backward."""
    grad, kept = torch.randn_like(x), {}

    def note(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    def step() -> None:
        x.grad = None
        block.zero_grad()
        output(block, x).backward(grad)

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output(block, x)
    for parameter in block.parameters():
        kept.pop(parameter.untyped_storage().data_ptr(), None)
    return microseconds(step) / 1000, sum(kept.values()) / 2**20


def frozen_and_adapted(format: str, rank: int) -> tuple[nn.Module, nn.Module]:
    with torch.device(DEVICE):
        block = BLOCKS["qwen3"]().requires_grad_(False)
    for parameter in block.parameters():
        nn.init.normal_(parameter, std=0.02)
    if format != "bf16":
        pack(block.experts, format)
    shared = {id(parameter): parameter for parameter in block.parameters()}
    adapted = adapt(copy.deepcopy(block, shared), rank, []).get_base_model()
    return moekit.patch(block), moekit.patch(adapted)


def time_block(format: str, rank: int, sizes: list[int]) -> None:
    blocks = frozen_and_adapted(format, rank)
    print(f"{format} at rank {rank} on {DEVICE}: frozen / with the adapter")
    for tokens in sizes:
        x = torch.randn(1, tokens, blocks[0].experts.config.hidden_size, device=DEVICE)
        line = f"{tokens:6} tokens:"
        if tokens <= 16:
            with torch.no_grad():
                old, new = (microseconds(partial(block, x)) for block in blocks)
                line += f" without gradients {old:.0f} / {new:.0f} us, {new / old:.2f}x;"
                if DEVICE == "cuda":
                    old, new = (replayed(block, x) for block in blocks)
                    line += f" from a graph {old:.1f} / {new:.1f} us, {new / old:.2f}x;"
        (old, old_kept), (new, kept) = (train(block, x.requires_grad_()) for block in blocks)
        print(
            f"{line} {old:.2f} / {new:.2f} ms, {new / old:.2f}x, keeping {old_kept:.0f} / {kept:.0f} MiB",
            flush=True,
        )


def time_step(name: str, format: str, rank: int, sizes: list[int]) -> None:
    """With checkpointing, adapters on attention and experts, and AdamW."""
    torch.cuda.set_per_process_memory_fraction(24 * 2**30 / torch.cuda.mem_get_info()[1])
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(MODELS[name]())
    for experts in list(filter(is_experts, model.modules())):
        pack(experts, format)
    model._apply(lambda t: torch.empty_like(t, device=DEVICE).normal_(0, 0.02) if t.is_meta else t)
    model = adapt(moekit.patch(model), rank, ["q_proj", "k_proj", "v_proj", "o_proj"]).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)

    def step(tokens: Tensor) -> None:
        model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    for size in sizes:
        torch.cuda.reset_peak_memory_stats()
        tokens = torch.randint(model.config.vocab_size, (1, size), device=DEVICE)
        time, peak = microseconds(partial(step, tokens)), torch.cuda.max_memory_allocated()
        print(
            f"{name} in {format}, rank {rank}, {size} tokens: {time / 1000:.0f} ms, {peak / 2**30:.1f} GiB",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    usual = [1, 1024, 4096, 16384] if DEVICE == "cuda" else [1, 1024]
    parser.add_argument("tokens", type=int, nargs="*", default=usual)
    parser.add_argument("--format", nargs="+", default=["bf16", "mxfp4", "nvfp4", "int4", "fp8"])
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--step", choices=MODELS, help="a whole model's step, within 24 GiB")
    options = parser.parse_args()
    torch.set_default_dtype(torch.bfloat16)
    for format in options.format:
        if options.step:
            time_step(options.step, format, options.rank, options.tokens)
        else:
            time_block(format, options.rank, options.tokens)


if __name__ == "__main__":
    main()
