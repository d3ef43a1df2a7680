"""`moekit bench cache --vllm`: the engine behind a cache, and with vLLM's own offloading.

The model has Qwen3-30B-A3B's shapes, with random MXFP4 experts. Both engines keep the same share of
them on the GPU. Token n is always followed by n + 1, and the embeddings drift along that chain, so
that routes are as local as the real model's: on both, LRU hits 83% with a quarter of them.
"""

from __future__ import annotations

import json
import math
import statistics
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from moekit._cli.bench import engine as base

MXFP4 = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32, "symmetric": True}
QUANTIZATION = {
    "quant_method": "compressed-tensors",
    "format": "mxfp4-pack-quantized",
    "config_groups": {"experts": {"targets": ["Linear"], "weights": MXFP4}},
    "ignore": ["lm_head", "re:.*self_attn.*", r"re:.*mlp\.gate$"],
}
LAYER_BYTES = 128 * 3 * 2048 * 768 * 17 // 32
DRIFTS = {1024: 0.53, 8: 0.16, 1: 0.31}  # the share of the variance that lasts so many tokens
BATCHES, WARM_STEPS, STEPS, LAPS = (8, 32), 32, 96, 3


def drifting(values: torch.Tensor) -> torch.Tensor:
    """From independent rows of unit variance, to rows that resemble their neighbours."""
    place = torch.arange(len(values), device=values.device)
    total = torch.zeros_like(values, dtype=torch.float32)
    for shift, (span, share) in enumerate(DRIFTS.items()):
        knots, angle = values.roll(shift, 1), (place % span / span * math.pi / 2)[:, None]
        before, after = knots[place // span], knots[(place // span + 1) % len(values)]
        total += share**0.5 * (angle.cos() * before + angle.sin() * after)
    return total.to(values.dtype)


def checkpoint(config: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Routers read the first half of a row, and the head tells the token by the second."""
    half = config.hidden_size // 2
    for name, values in base.checkpoint(config, expert_sets=0):
        if "embed_tokens" in name:
            values[:, :half], marks = drifting(values[:, :half]), values[:, half:]
        elif "lm_head" in name:
            values[:, :half], values[:, half:] = 0, marks.roll(1, 0) / 100
        elif "mlp.gate" in name:
            values[:, half:] = 0
        elif "o_proj" in name:
            values /= 5  # what attention adds would make the routes more local
        yield name, values


def fill(model: Any, config: Any) -> None:
    model.load_weights(checkpoint(config))
    generator, codes = torch.Generator(base.DEVICE).manual_seed(1), {}
    for name, parameter in model.named_parameters():
        if name.endswith("weight_scale"):
            parameter.data.fill_(120 if "w13" in name else 117)  # 2^-7 and 2^-10
        elif name.endswith("weight_packed"):
            if (kind := (parameter.shape, parameter.device)) not in codes:
                drawn = torch.empty_like(parameter, device=base.DEVICE).random_(generator=generator)
                codes[kind] = drawn.to(parameter.device)
            parameter.data.copy_(codes[kind])


def measure(engine: Any, prompts: list[int]) -> dict[str, Any]:
    """Each step's name, tokens, seconds and share of hits, and some log-probabilities."""
    import vllm

    def cache_of(model: Any) -> Any:
        hosts = (getattr(getattr(m, "quant_method", None), "host", None) for m in model.modules())
        return next((host.cache for host in hosts if host), None)

    (cache,), steps = engine.apply_model(cache_of), engine.llm_engine
    vocabulary = steps.model_config.get_vocab_size()
    starts = iter(torch.randperm(vocabulary, generator=torch.manual_seed(0)).tolist())

    def begin(batch: int, length: int, count: int) -> None:
        greedy = vllm.SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
        for first in [next(starts) for _ in range(batch)]:
            prompt = [n % vocabulary for n in range(first, first + length)]
            steps.add_request(str(first), {"prompt_token_ids": prompt}, greedy)

    def counts() -> torch.Tensor:
        return torch.tensor(cache.counts()[:2] if cache else (0, 0))

    def finish(count: int) -> tuple[float, float]:
        before, began = counts(), time.perf_counter()
        while steps.has_unfinished_requests():
            steps.step()
        seconds, (hits, misses) = time.perf_counter() - began, (counts() - before).tolist()
        return seconds / count, hits / max(hits + misses, 1)

    def decode(batch: int) -> tuple[float, float]:
        count = STEPS if batch == 1 else STEPS // 6
        begin(batch, base.CONTEXT, WARM_STEPS + count)
        for _ in range(WARM_STEPS):
            steps.step()
        return finish(count)

    def prefill(length: int) -> tuple[float, float]:
        begin(1, length, 1)
        return finish(1)

    answer, rows = base.score(engine, [next(starts) for _ in range(base.CONTEXT)]), []
    cases = [(prefill, length, LAPS) for length in prompts]
    for case, size, laps in (decode, 1, LAPS), *cases, *((decode, n, 1) for n in BATCHES):
        columns = zip(*(case(size) for _ in range(laps)), strict=True)
        rows.append((case.__name__, size, *map(statistics.median, columns)))
        print(*rows[-1], flush=True)
    return {"steps": rows, "answer": answer}


def contenders(layers: int, share: float) -> dict[str, tuple[dict[str, str], dict[str, Any]]]:
    """Each one's environment, and its arguments of `engine_for`."""
    size = layers * LAYER_BYTES
    return {
        "moekit": ({base.SWITCH: "1", "VLLM_MOEKIT_EXPERT_MEMORY": f"{share * size:.0f}B"}, {}),
        "vLLM": ({base.SWITCH: "0"}, {"away": int((1 - share) * size)}),
        "moekit resident": ({base.SWITCH: "1"}, {}),
    }


def results(options: Namespace) -> Iterator[dict[str, Any]]:
    layers, runs = options.layers or 48, {}
    with tempfile.TemporaryDirectory() as folder:
        base.write_config(folder, layers, QUANTIZATION)
        for name, (variables, settings) in contenders(layers, options.cached).items():
            job = json.dumps([options.tokens or [512, 4096], settings | json.loads(options.vllm)])
            runs[name] = base.in_a_process(__name__, variables, folder, job)
    # Rounding to bfloat16 leaves about 0.005, and wrong experts give 0.05.
    if not all(base.distance(runs["moekit"], other) < 0.02 for other in runs.values()):
        raise RuntimeError("the engines' log-probabilities differ")
    for index, (step, tokens, _, hits) in enumerate(runs["moekit"]["steps"]):
        times = {name: 1e6 * run["steps"][index][2] for name, run in runs.items()}
        yield {
            "operation": step,
            "preset": f"{hits:.0%} hits",
            "tokens": tokens,
            "microseconds": times,
        }


if __name__ == "__main__":
    _folder, (_prompts, _settings) = sys.argv[1], json.loads(sys.argv[2])
    _longest = max(*_prompts, base.CONTEXT + WARM_STEPS + STEPS)
    _result = measure(base.engine_for(_folder, fill, _longest, **_settings), _prompts)
    Path(_folder, "result").write_text(json.dumps(_result))
