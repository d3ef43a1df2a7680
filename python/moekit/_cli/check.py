"""`moekit check`: the same checkpoint and prompt, with and without moekit."""

from __future__ import annotations

import gc
import importlib
import time
from argparse import Namespace
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoTokenizer
from transformers.utils.hub import has_file

import moekit
from moekit._checkpoints import fitting, loading
from moekit._checkpoints.packing import Rounding
from moekit._cli import load
from moekit._cli.reference import Reference, in_one_line, location
from moekit._ops.weights import Format
from moekit._transformers import cached, linear
from moekit._transformers.adapters.merging import adding_to_expanded
from moekit._transformers.layers import layers_of
from moekit._transformers.model import switch_off
from moekit._transformers.packed import Packed, expanding, is_packed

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
    return model(tokens.to(model.device)).logits[0].float().cpu()


def _size(model: Any) -> str:
    size = model.get_memory_footprint() / 2**20
    return f"{size:.4g} MiB" if size < 1024 else f"{size / 1024:.2f} GiB"


def divergence(logits: Tensor, expected: Tensor) -> float:
    logs, expected_logs = logits.log_softmax(-1), expected.log_softmax(-1)
    return (expected_logs.exp() * (expected_logs - logs)).sum(-1).mean().item()


class _Difference(NamedTuple):
    divergence: float
    changed: int
    """At how many positions the best token differs."""


def _compare(title: str, logits: Tensor, expected: Tensor) -> _Difference:
    mean = divergence(logits, expected)
    same_best = int((logits.argmax(-1) == expected.argmax(-1)).sum())
    gap, largest = (logits - expected).abs().max(), expected.abs().max()
    print(f"{title + ':':7} largest difference {gap:.2g} among values up to {largest:.3g}")
    print(f"        mean KL divergence {mean:.1e}")
    print(f"        same best token at {same_best} of {len(logits)} positions")
    return _Difference(mean, len(logits) - same_best)


def _with_tokenizer(name: str, model: Any) -> str:
    """An adapter often comes without one, and then has its base's."""
    is_adapter = hasattr(model, "peft_config")
    return (
        model.name_or_path if is_adapter and not has_file(name, "tokenizer_config.json") else name
    )


def _read(options: Namespace, quantize: Format | None) -> tuple[Any, Any]:
    name, given = options.model, {"dtype": options.dtype or "auto", "use_kernels": False}
    advice = "give a Hugging Face name, a checkpoint's folder or a GGUF file"
    try:
        model, _ = loading.load(name, Rounding(quantize) if quantize else None, given)
        name = options.tokenizer or _with_tokenizer(name, model)
        advice = "give a tokenizer's name or folder as --tokenizer"
        folder, file = location(name)
        return model, AutoTokenizer.from_pretrained(folder, **file)
    except ModuleNotFoundError:
        raise
    except Exception as error:  # each file's reader has errors of its own
        raise ValueError(f"cannot load {name!r} ({in_one_line(error)}); {advice}") from error


def _open(options: Namespace, quantize: Format | None = None) -> tuple[Any, Any]:
    """The model is not patched yet."""
    placement = fitting.Placement(options.expert_memory)
    model, tokenizer = _read(options, quantize)
    if not layers_of(model):
        raise ValueError(
            f"{type(model).__name__} has no experts that moekit can run; try a "
            "Mixture-of-Experts model, such as ibm-granite/granite-3.1-1b-a400m-instruct"
        )
    moekit.patch(model)  # before any waiting, in case it is refused
    switch_off(model)
    if options.expert_memory:
        placement.device = torch.device(options.device)
        placement.check(model)
    elif options.device == "cuda":
        placement.choose(model, {torch.device("cuda", 0): fitting.free_memory(0)})
    placement.place(model)
    return model.to(options.device).eval(), tokenizer


def _expanded_size(model: Any) -> int:
    packed = (prod(part.shape) for part in model.modules() if isinstance(part, Packed))
    floats = (part.numel() for part in model.parameters() if part.is_floating_point())
    return int((sum(packed) + sum(floats)) * model.dtype.itemsize)


def _conclude(
    options: Namespace,
    dtype: torch.dtype,
    kernels: _Difference,
    loaded: _Difference | str | None,
    loss: _Difference | None,
) -> int:
    """Prints the last line, and returns the exit status."""
    most = MOST_DIVERGENCE[dtype]
    if not kernels.divergence <= most:  # or is NaN
        print("The logits DO NOT agree.")
        return 1
    if isinstance(loaded, _Difference) and not loaded.divergence <= most:
        print("The logits DO NOT agree: moekit and transformers read this checkpoint differently.")
        return 1
    name, status = str(dtype).removeprefix("torch."), 0
    if isinstance(loaded, str):
        print(f"transformers cannot expand this checkpoint here ({loaded}).")
        print(f"The kernels agree within {name} rounding, but the loading is NOT checked.")
        status = 3
    elif loss is None:
        print(f"The logits agree within {name} rounding.")
    if loss is not None:
        print(
            f"Rounding to {options.quantize} cost a mean KL divergence of {loss.divergence:.2g}, "
            f"and changed the best token at {loss.changed} positions."
        )
        status = status if loss.divergence <= max(MOST_DIVERGENCE.values()) else 3
    return status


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
    runs, memory, tokens, own_logits, reference = {}, _size(model), None, None, None
    if getattr(model, "is_quantized", False):
        reference = Reference(options.model, model, _expanded_size(model))
    if not (any(map(is_packed, model.modules())) or cached.cache_of(model)):
        runs["stock"] = _generate(model, prompt, options.tokens)
        tokens = runs["stock"].tokens
    if options.quantize:
        if tokens is None:
            tokens = _generate(moekit.patch(model), prompt, options.tokens).tokens
        own_logits = _logits(model, tokens)
        del model
        gc.collect()
        model, _ = _open(options, options.quantize)
        memory = f"{_size(model)}, from {memory}"
    runs["moekit"] = _generate(moekit.patch(model), prompt, options.tokens)
    tokens, description = (
        runs["moekit"].tokens if tokens is None else tokens,
        moekit.describe(model),
    )
    with load.counting(model) as loads:
        logits = _logits(model, tokens)
    switch_off(model)
    with (
        expanding(model),
        adding_to_expanded(model),
        cached.visiting_the_device(model),
        linear.decoding(model),
    ):
        stock_logits = _logits(model, tokens)
    dtype = model.dtype
    del model
    gc.collect()
    expanded = reference.logits(tokens) if reference else None

    print(f"{options.model} in {str(dtype).removeprefix('torch.')} on {options.device}")
    print(description)
    print(f"\nExpert load over the {len(logits)} tokens; imbalance is the busiest over the mean")
    print(load.table(loads), end="\n\n")
    if options.plot:
        load.plot(options.model, loads, options.plot)
    print(f"prompt: {options.prompt!r}")
    for name, run in runs.items():
        text = tokenizer.decode(run.tokens[0, prompt_length:], clean_up_tokenization_spaces=False)
        print(f"{name + ':':7} {text!r}")
    kernels, loss = _compare("logits", logits, stock_logits), None
    loaded: Any = expanded
    if isinstance(expanded, Tensor):
        print("Those share moekit's loading. The checkpoint against transformers' own:")
        loaded = _compare("loaded", logits if own_logits is None else own_logits, expanded)
    if own_logits is not None:
        print(f"The {options.quantize} weights against the checkpoint's own:")
        loss = _compare("loss", logits, own_logits)
    print(f"memory: {memory}")
    speeds = ", ".join(f"{name} {options.tokens / run.seconds:.1f}" for name, run in runs.items())
    gain = f" ({runs['stock'].seconds / runs['moekit'].seconds:.2f}x)" if "stock" in runs else ""
    print(f"speed:  {speeds} tokens/s{gain}")
    return _conclude(options, dtype, kernels, loaded, loss)
