"""`moekit check`: the same checkpoint and prompt, with and without moekit."""

from __future__ import annotations

import importlib
import time
from argparse import Namespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoTokenizer

import moekit
from moekit._checkpoints import loading
from moekit._checkpoints.packing import Rounding
from moekit._cli import load
from moekit._ops.weights import Format
from moekit._transformers.layers import layers_of
from moekit._transformers.model import switch_off
from moekit._transformers.packed import expanding, is_packed

# Mean KL divergence between the two next-token distributions. Rounding in 16 bits, and the near
# ties that it flips in routers, stay well below this; a wrong expert or weight does not.
MOST_DIVERGENCE = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 5e-2}


class _Run(NamedTuple):
    tokens: Tensor
    seconds: float


def _generate(model: Any, prompt: Any, count: int) -> _Run:
    model.generate(**prompt, max_new_tokens=2, do_sample=False)  # warm-up
    start = time.perf_counter()
    tokens = model.generate(
        **prompt, max_new_tokens=count, min_new_tokens=count, do_sample=False
    ).cpu()
    return _Run(tokens, time.perf_counter() - start)


def _logits(model: Any, tokens: Tensor) -> Any:
    return model(tokens.to(model.device)).logits[0].float()


def _size(model: Any) -> str:
    size = model.get_memory_footprint() / 2**20
    return f"{size:.4g} MiB" if size < 1024 else f"{size / 1024:.2f} GiB"


def divergence(logits: Tensor, expected: Tensor) -> float:
    logs, expected_logs = logits.log_softmax(-1), expected.log_softmax(-1)
    return (expected_logs.exp() * (expected_logs - logs)).sum(-1).mean().item()


def _compare(title: str, logits: Tensor, expected: Tensor) -> float:
    """Prints how they differ, and returns the mean KL divergence."""
    mean = divergence(logits, expected)
    same_best = (logits.argmax(-1) == expected.argmax(-1)).sum().item()
    gap, largest = (logits - expected).abs().max(), expected.abs().max()
    print(f"{title + ':':7} largest difference {gap:.2g} among values up to {largest:.3g}")
    print(f"        mean KL divergence {mean:.1e}")
    print(f"        same best token at {same_best} of {len(logits)} positions")
    return mean


def _read(options: Namespace, quantize: Format | None) -> tuple[Any, Any]:
    name = options.model
    try:
        model, _ = loading.load(
            name,
            Rounding(quantize) if quantize else None,
            {"dtype": options.dtype or "auto", "use_kernels": False},
        )
        return model, AutoTokenizer.from_pretrained(name)
    except ModuleNotFoundError:
        raise
    except Exception as error:  # each file's reader has errors of its own
        reason = " ".join([f"{type(error).__name__}:", *str(error).split()[:40]]).rstrip(".")
        raise ValueError(
            f"cannot load {name!r} ({reason}); give a Hugging Face name or a checkpoint's folder"
        ) from error


def _open(options: Namespace, quantize: Format | None = None) -> tuple[Any, Any]:
    """The model is not patched yet."""
    model, tokenizer = _read(options, quantize)
    if not layers_of(model):
        raise ValueError(
            f"{type(model).__name__} has no experts that moekit can run; try a "
            "Mixture-of-Experts model, such as ibm-granite/granite-3.1-1b-a400m-instruct"
        )
    moekit.patch(model)  # before any waiting, in case it is refused
    switch_off(model)
    return model.to(options.device).eval(), tokenizer


@torch.no_grad()
def main(options: Namespace) -> int:
    if options.plot:
        importlib.import_module("matplotlib")  # fail before the long part
    model, tokenizer = _open(options)
    encoded = tokenizer(options.prompt, return_tensors="pt", return_token_type_ids=False)
    prompt_length = encoded["input_ids"].shape[1]
    if prompt_length == 0:
        raise ValueError("--prompt: expected some text")
    prompt = encoded.to(options.device)

    # transformers cannot run packed experts, but for one slow pass over their decoded weights.
    runs, memory, plain_logits = {}, _size(model), None
    if not any(map(is_packed, model.modules())):
        runs["stock"] = _generate(model, prompt, options.tokens)
    if options.quantize:
        if runs:
            plain_logits = _logits(model, runs["stock"].tokens)
        del model
        model, _ = _open(options, options.quantize)
        memory = f"{_size(model)}, from {memory}"
    runs["moekit"] = _generate(moekit.patch(model), prompt, options.tokens)
    tokens, description = runs.get("stock", runs["moekit"]).tokens, moekit.describe(model)
    with load.counting(model) as loads:
        logits = _logits(model, tokens)
    switch_off(model)
    with expanding(model):
        stock_logits = _logits(model, tokens)

    dtype = str(model.dtype).removeprefix("torch.")
    print(f"{options.model} in {dtype} on {options.device}")
    print(description)
    print(f"\nExpert load over the {len(logits)} tokens; imbalance is the busiest over the mean")
    print(load.table(loads), end="\n\n")
    if options.plot:
        load.plot(options.model, loads, options.plot)
    print(f"prompt: {options.prompt!r}")
    for name, run in runs.items():
        text = tokenizer.decode(run.tokens[0, prompt_length:], clean_up_tokenization_spaces=False)
        print(f"{name + ':':7} {text!r}")
    mean = _compare("logits", logits, stock_logits)
    if plain_logits is not None:
        print(f"Those share the {options.quantize} weights. Against the checkpoint's own:")
        _compare("loss", logits, plain_logits)
    print(f"memory: {memory}")
    speeds = ", ".join(f"{name} {options.tokens / run.seconds:.1f}" for name, run in runs.items())
    gain = f" ({runs['stock'].seconds / runs['moekit'].seconds:.2f}x)" if "stock" in runs else ""
    print(f"speed:  {speeds} tokens/s{gain}")
    agrees = mean <= MOST_DIVERGENCE[model.dtype]
    print(f"The logits agree within {dtype} rounding." if agrees else "The logits DO NOT agree.")
    return 0 if agrees else 1
