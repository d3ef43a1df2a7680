"""`moekit bench lora`: adapters through PEFT, on random weights. It times one MoE block beside its
frozen self or, with --model, a whole training step."""

from __future__ import annotations

import json
from argparse import Namespace
from collections.abc import Iterator
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

import moekit
from moekit._cli.bench import timing
from moekit._cli.bench.cases import agree
from moekit._cli.bench.shapes import Preset
from moekit._core.formats import QUANTIZABLE
from moekit._transformers.cached import cache_of, keep_in_host_memory
from moekit._transformers.layers import is_experts
from moekit._transformers.packed import Packed

_MATRICES = "gate_up_proj", "down_proj"
_ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
_FEW_TOKENS = 16
_MOST_MEMORY, _CACHE = 24 << 30, 4 << 30
_AS_PUBLISHED = {"qwen3_moe": {"num_hidden_layers": 48, "head_dim": 128, "norm_topk_prob": True}}


def _noise(like: Tensor, device: str) -> Tensor:
    dtype = torch.bfloat16 if like.is_floating_point() else like.dtype
    return torch.empty(like.shape, dtype=dtype, device=device).normal_(0, 0.02)


def _packed_like(floats: Tensor, form: str, device: str) -> Packed:
    return Packed(moekit.quantize_weights(_noise(floats, device), form), transposed=False)


def _filled(model: Any, form: str, device: str) -> Any:
    """From meta tensors. Packed experts are left as `load` would leave them: in host
    memory if they are more than a step may take. Every layer gets a copy of the same ones."""
    layers = list(filter(is_experts, model.modules())) if form != "bfloat16" else []
    shapes = {name: getattr(each, name) for each in layers[:1] for name in _MATRICES}
    first = {
        n: _packed_like(m.mT if layers[0].is_transposed else m, form, device)
        for n, m in shapes.items()
    }
    size = len(layers) * sum(part.nbytes for each in first.values() for part in each.parameters())
    for name, packed in first.items():
        packed.to("cpu" if size > _MOST_MEMORY else device)
        for experts in layers:
            delattr(experts, name)
            setattr(experts, name, deepcopy(packed))
    model._apply(lambda t: _noise(t, device) if t.is_meta else t).requires_grad_(False)
    if size > _MOST_MEMORY:
        keep_in_host_memory(model, torch.device(device, 0), _CACHE)
    return model


def _adapted(model: Any, rank: int, modules: list[str], is_frozen: bool = False) -> Any:
    targets = [f"experts.{name}" for name in _MATRICES]
    config = LoraConfig(
        r=rank, target_modules=modules, target_parameters=targets, inference_mode=is_frozen
    )
    model = get_peft_model(model, config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.02)
    return model


def blocks(preset: Preset, form: str, rank: int, device: str) -> dict[str, Any]:
    """They share their weights."""
    sizes: dict[str, Any] = {
        "hidden_size": preset.hidden,
        "moe_intermediate_size": preset.expert_width,
    }
    sizes |= {"num_experts": preset.experts, "num_experts_per_tok": preset.top_k}
    sizes["experts_implementation"] = "grouped_mm"
    config = Qwen3MoeConfig(**sizes, norm_topk_prob=True)
    with torch.device("meta"):
        block = Qwen3MoeSparseMoeBlock(config)
    block = _filled(block, form, device)

    def copy_of(model: Any) -> Any:
        return deepcopy(model, {id(p): p for p in model.parameters()})

    adapted = _adapted(copy_of(block), rank, []).get_base_model()
    found = {"stock PEFT": copy_of(adapted)} if form == "bfloat16" else {}
    served = _adapted(moekit.patch(copy_of(block)), rank, [], is_frozen=True).get_base_model()
    return found | {
        "frozen": moekit.patch(block),
        "moekit": moekit.patch(adapted),
        "inference_mode": served,
    }


@torch.enable_grad()
def both_ways(block: Any, x: Tensor) -> None:
    x.grad = None
    block.zero_grad()
    block(x).backward(x.detach())


@torch.enable_grad()
def _mebibytes_kept(block: Any, x: Tensor) -> float:
    kept = {}

    def note(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        block(x)
    for parameter in block.parameters():
        kept.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(kept.values()) / 2**20


def _of_blocks(preset: Preset, form: str, options: Namespace) -> Iterator[dict[str, Any]]:
    device = options.device
    found = blocks(preset, form, options.rank, device)
    for tokens in options.tokens or ([1, 1024, 4096, 16384] if device == "cuda" else [1, 1024]):
        shape = torch.empty(1, tokens, preset.hidden, device="meta")
        inputs = [50 * _noise(shape, device) for _ in range(10 if tokens <= _FEW_TOKENS else 1)]
        if "stock PEFT" in found:
            # A tie between two logits may send a token elsewhere, so only the experts are held.
            routes = moekit.route(torch.randn(tokens, preset.experts, device=device), preset.top_k)
            pair = (found[name].experts(inputs[0][0], *routes) for name in ("moekit", "stock PEFT"))
            if not agree(*pair):
                raise RuntimeError(f"{tokens} tokens: moekit and stock PEFT give different answers")
        row: dict[str, Any] = {"weights": form, "tokens": tokens}
        if tokens <= _FEW_TOKENS:
            calls: timing.Contenders = {
                name: [partial(found[name], x) for x in inputs]
                for name in found
                if name != "stock PEFT"
            }
            yield row | {
                "work": "decode",
                "microseconds": timing.microseconds(device, calls, options.eager),
            }
            continue
        x, repeats = inputs[0].requires_grad_(), 3 if device == "cuda" else 1
        trained = {name: block for name, block in found.items() if name != "inference_mode"}
        calls = {name: [partial(both_ways, block, x)] * repeats for name, block in trained.items()}
        row |= {"work": "train", "microseconds": timing.microseconds(device, calls, eager=True)}
        yield row | {"kept MiB": {name: _mebibytes_kept(each, x) for name, each in trained.items()}}


def _of_steps(form: str, options: Namespace) -> Iterator[dict[str, Any]]:
    """With checkpointing, adapters on attention and experts, and AdamW."""
    sizes = _AS_PUBLISHED.get(options.model, {}) | (
        {"num_hidden_layers": options.layers} if options.layers else {}
    )
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(options.model, **sizes))
    model = moekit.patch(_filled(model, form, options.device))
    pool = cache.memory if (cache := cache_of(model)) else 0  # which is not PyTorch's
    share = (_MOST_MEMORY - pool) / torch.cuda.mem_get_info()[1]
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(min(share, 1.0))
    model = _adapted(model, options.rank, _ATTENTION).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    optimizer = torch.optim.AdamW(
        [p for p in model.parameters() if p.requires_grad], 1e-5, fused=True
    )

    @torch.enable_grad()
    def step(batch: Tensor) -> None:
        model(input_ids=batch, labels=batch, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    for tokens in options.tokens or [1024]:
        torch.cuda.reset_peak_memory_stats()
        batch = torch.randint(model.config.vocab_size, (1, tokens), device=options.device)
        seconds = timing.whole_runs(options.device, {"moekit": partial(step, batch)})["moekit"]
        row = {
            "weights": form,
            "tokens": tokens,
            "work": "step",
            "microseconds": {"moekit": 1e6 * seconds},
        }
        yield row | {"peak MiB": {"moekit": (torch.cuda.max_memory_allocated() + pool) / 2**20}}


def _check_options(options: Namespace) -> None:
    if unknown := set(options.weights) - {"bfloat16", *QUANTIZABLE}:
        raise ValueError(f"--weights: expected bfloat16 or a quantised format, got {unknown.pop()}")
    if options.model and options.device != "cuda":
        raise ValueError("--model: a step is timed on a GPU only")
    for flag in "vllm", "ranks", "backward", "ggml", "chart", "skew", "routes":
        if getattr(options, flag):
            raise ValueError(f"--{flag}: expected none with lora")


def main(options: Namespace, title: str, presets: dict[str, Preset]) -> int:
    _check_options(options)
    print(f"{title}, rank {options.rank}")
    results = []
    for name in [options.model] if options.model else presets:
        for form in options.weights:
            rows = (
                _of_steps(form, options)
                if options.model
                else _of_blocks(presets[name], form, options)
            )
            for row in rows:
                figures = (
                    f"{unit}: " + ", ".join(f"{who} {value:.1f}" for who, value in each.items())
                    for unit, each in row.items()
                    if isinstance(each, dict)
                )
                print(
                    f"{name} {form}, {row['work']} {row['tokens']}", *figures, sep="; ", flush=True
                )
                results.append({"preset": name} | row)
    if options.json:
        options.json.write_text(json.dumps({"setup": title, "results": results}, indent=1) + "\n")
    return 0
