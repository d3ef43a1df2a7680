"""`moekit bench --model`: a whole model, generating and training, with and without moekit."""

from __future__ import annotations

import json
import sys
from argparse import Namespace
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    CompileConfig,
    GenerationConfig,
)

import moekit
from moekit._cli import check
from moekit._cli.bench import report, timing
from moekit._core.formats import QUANTIZABLE
from moekit._transformers.model import switch_off
from moekit._transformers.packed import expanding, is_packed

_NEW_TOKENS = 32
_CHECKED_POSITIONS = 16


def _open(options: Namespace, quantize: Any = None) -> Any:
    """Not patched."""
    name, depth = options.model, {"num_hidden_layers": options.layers} if options.layers else {}
    if name not in CONFIG_MAPPING:
        model = moekit.load(name, quantize, dtype=torch.bfloat16, **depth)
    elif quantize:
        raise ValueError(f"--weights: expected a checkpoint to quantise, got the type {name!r}")
    else:
        with torch.device(options.device):
            config = AutoConfig.for_model(name, **depth)
            model = moekit.patch(AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16))
    switch_off(model)
    return model.to(options.device).eval()


def _twin(model: Any, implementation: str) -> Any:
    """With the same tensors."""
    twin = deepcopy(model, {id(t): t for t in (*model.parameters(), *model.buffers())})
    twin.set_experts_implementation(implementation)
    return twin


def _generate(model: Any, compiles: bool, tokens: Tensor) -> timing.Call:
    config = GenerationConfig(max_new_tokens=_NEW_TOKENS, min_new_tokens=_NEW_TOKENS)
    config.pad_token_id, config.do_sample = 0, False
    if compiles:
        config.cache_implementation, config.compile_config = "static", CompileConfig()
        config.compile_config._compile_all_devices = True
    prompt = tokens[:, :1]
    return partial(model.generate, prompt, config, attention_mask=torch.ones_like(prompt))


def _last_logits(model: Any, tokens: Tensor) -> Any:
    return model(tokens, use_cache=False, logits_to_keep=_CHECKED_POSITIONS).logits[0].float()


def _prefill(model: Any, compiles: bool, tokens: Tensor) -> timing.Call:
    return partial(_last_logits, torch.compile(model) if compiles else model, tokens)


def _train(model: Any, compiles: bool, tokens: Tensor) -> timing.Call:
    runner = torch.compile(model) if compiles else model

    def step() -> None:
        with torch.enable_grad():
            runner(tokens, labels=tokens, use_cache=False).loss.backward()
        model.zero_grad()

    return step


_WORKS: dict[str, Callable[[Any, bool, Tensor], timing.Call]] = {
    "generate": _generate,
    "prefill": _prefill,
    "train": _train,
}


def _mebibytes_kept(model: Any, tokens: Tensor) -> float:
    """What a forward pass holds for backward, apart from the weights."""
    kept = {}

    def note(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda t: t):
        model(tokens, labels=tokens, use_cache=False)
    for tensor in *model.parameters(), *model.buffers():
        kept.pop(tensor.untyped_storage().data_ptr(), None)
    return sum(kept.values()) / 2**20


def _contenders(stock: Any, options: Namespace) -> dict[str, Any]:
    models = {f"stock {name}": _twin(stock, name) for name in ("eager", "grouped_mm", "batched_mm")}
    models["moekit"] = _twin(stock, "moekit")
    if not options.no_compile:  # the eager experts' shapes depend on the routes
        models |= {f"{name}, compiled": model for name, model in list(models.items())[1:]}
    for form in filter(QUANTIZABLE.__contains__, options.weights):
        models[f"moekit {form}"] = packed = moekit.patch(_open(options, form))
        if options.device == "cpu" and form != "fp8":
            rounding = moekit.patch(_twin(packed, "moekit"), quantize_tokens=True)
            models[f"moekit {form}, 8-bit tokens"] = rounding
    return models


def _is_in(work: str, name: str) -> bool:
    """`batched_mm` copies an expert for each slot, the eager experts make a whole gradient for each
    expert, and rounded tokens are for inference."""
    if "batched_mm" in name:
        return work == "generate"
    return work != "train" or not (name == "stock eager" or "8-bit" in name)


def _check(name: str, model: Any, logits: Tensor, expected: Tensor, tokens: Tensor) -> None:
    if any(map(is_packed, model.modules())):
        switch_off(decoded := _twin(model, "moekit"))
        with expanding(decoded):
            expected = _last_logits(decoded, tokens)
    if not check.divergence(logits, expected) <= check.MOST_DIVERGENCE[torch.bfloat16]:
        raise RuntimeError(f"{name} and the stock model give different answers")


def main(options: Namespace, title: str) -> int:
    if options.operations or options.backward or "transposed" in options.weights:
        raise ValueError("--model: expected no operation, --backward or transposed weights")
    length, *others = options.tokens or [4096 if options.device == "cuda" else 256]
    if others:
        raise ValueError(f"--tokens: expected one number with --model, got {1 + len(others)}")
    torch.manual_seed(0)
    stock = _open(options)
    if any(map(is_packed, stock.modules())):
        raise ValueError("--model: transformers cannot run its packed experts; try moekit check")
    tokens = torch.randint(stock.get_input_embeddings().num_embeddings, (1, length))
    tokens = tokens.to(options.device)
    models, expected = _contenders(stock, options), _last_logits(stock, tokens)

    rows: dict[str, dict[str, float]] = {name: {} for name in models}
    for work, prepare in _WORKS.items():
        torch.compiler.reset()
        calls = {
            name: prepare(model, name.endswith("compiled"), tokens)
            for name, model in models.items()
            if _is_in(work, name)
        }
        for name, call in calls.items() if work == "prefill" else ():
            _check(name, models[name], call(), expected, tokens)
        count = _NEW_TOKENS if work == "generate" else length
        for name, seconds in timing.whole_runs(options.device, calls).items():
            rows[name][work] = count / seconds
            print(f"{work}, {name}: {count / seconds:.1f} tokens/s", file=sys.stderr)
    for name, model in models.items():
        rows[name]["weights"] = model.get_memory_footprint() / 2**20
        if _is_in("train", name) and not name.endswith("compiled"):
            rows[name]["kept"] = _mebibytes_kept(model, tokens)

    depth = stock.config.get_text_config().num_hidden_layers
    title = f"{options.model}: {depth} layers, {length} tokens\n{title}"
    print(title, report.model_table(rows), sep="\n")
    if options.json:
        options.json.write_text(json.dumps({"setup": title, "results": rows}, indent=1) + "\n")
    if options.chart:
        report.model_chart(title, rows, options.chart)
    return 0
