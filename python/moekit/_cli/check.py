"""`moekit check`: the same checkpoint and prompt, with and without moekit."""

from __future__ import annotations

import importlib
import time
from argparse import Namespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import moekit
from moekit._cli import load
from moekit._transformers.layers import layers_of

# Mean KL divergence between the two next-token distributions. Rounding in 16 bits, and the near
# ties that it flips in routers, stay well below this; a wrong expert or weight does not.
_MOST_DIVERGENCE = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 5e-2}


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


def _log_probabilities(model: Any, tokens: Tensor) -> tuple[Tensor, Tensor]:
    logits = model(tokens.to(model.device)).logits[0].float()
    return logits, logits.log_softmax(-1)


def _open(name: str, dtype: str | None) -> tuple[Any, Any]:
    try:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype or "auto")
        return model, AutoTokenizer.from_pretrained(name)
    except ModuleNotFoundError:
        raise
    except Exception as error:  # each file's reader has errors of its own
        reason = " ".join([f"{type(error).__name__}:", *str(error).split()[:40]]).rstrip(".")
        raise ValueError(
            f"cannot load {name!r} ({reason}); give a Hugging Face name or a checkpoint's folder"
        ) from error


@torch.no_grad()
def main(options: Namespace) -> int:
    if options.plot:
        importlib.import_module("matplotlib")  # fail before the long part
    model, tokenizer = _open(options.model, options.dtype)
    if not layers_of(model):
        raise ValueError(
            f"{type(model).__name__} has no experts that moekit can run; try a "
            "Mixture-of-Experts model, such as ibm-granite/granite-3.1-1b-a400m-instruct"
        )
    moekit.patch(model)  # before any waiting, in case it is refused
    model = moekit.unpatch(model).to(options.device).eval()
    encoded = tokenizer(options.prompt, return_tensors="pt", return_token_type_ids=False)
    prompt_length = encoded["input_ids"].shape[1]
    if prompt_length == 0:
        raise ValueError("--prompt: expected some text")
    prompt = encoded.to(options.device)

    stock = _generate(model, prompt, options.tokens)
    stock_logits, stock_logs = _log_probabilities(model, stock.tokens)
    ours = _generate(moekit.patch(model), prompt, options.tokens)
    with load.counting(model) as loads:
        logits, logs = _log_probabilities(model, stock.tokens)

    dtype = str(model.dtype).removeprefix("torch.")
    print(f"{options.model} in {dtype} on {options.device}")
    print(moekit.describe(model))
    print(f"\nExpert load over the {len(logits)} tokens; imbalance is the busiest over the mean")
    print(load.table(loads), end="\n\n")
    if options.plot:
        load.plot(options.model, loads, options.plot)
    print(f"prompt: {options.prompt!r}")
    for name, run in ("stock", stock), ("moekit", ours):
        text = tokenizer.decode(run.tokens[0, prompt_length:], clean_up_tokenization_spaces=False)
        print(f"{name + ':':7} {text!r}")
    divergence = (stock_logs.exp() * (stock_logs - logs)).sum(-1).mean().item()
    same_best = (logits.argmax(-1) == stock_logits.argmax(-1)).sum().item()
    gap, largest = (logits - stock_logits).abs().max(), stock_logits.abs().max()
    print(f"logits: largest difference {gap:.2g} among values up to {largest:.3g}")
    print(f"        mean KL divergence {divergence:.1e}")
    print(f"        same best token at {same_best} of {len(logits)} positions")
    before, after = (options.tokens / run.seconds for run in (stock, ours))
    print(f"speed:  stock {before:.1f}, moekit {after:.1f} tokens/s ({after / before:.2f}x)")
    agrees = divergence <= _MOST_DIVERGENCE[model.dtype]
    print(f"The logits agree within {dtype} rounding." if agrees else "The logits DO NOT agree.")
    return 0 if agrees else 1
