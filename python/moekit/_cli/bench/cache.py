"""`moekit bench cache`: layers in host memory through an ExpertCache, beside the other ways to run
them. A step is one batch through all layers, and the cache's upkeep is part of its time."""

from __future__ import annotations

import json
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import moekit
from moekit._cli.bench.cases import agree
from moekit._cli.bench.shapes import Preset
from moekit._ops.weights import QuantizedWeights
from moekit._transformers.cached import in_huge_pages

Layers = list[tuple[QuantizedWeights, QuantizedWeights]]
_LAYERS = 12
_LONGEST_GRAPH = 512  # tokens; servers run longer prompts eagerly
_WARM_UP = 0.25  # of the steps
_CPU_SLOTS = 1024  # that the CPU alone is timed on, unless one layer of one step has more


def random_layers(preset: Preset, count: int, device: str) -> Layers:
    """In MXFP4, with products of about the size of their inputs."""

    def matrices(outputs: int, inputs: int) -> QuantizedWeights:
        shape, exponent = (preset.experts, outputs), 125 - inputs.bit_length() // 2
        codes = torch.randint(256, (*shape, inputs // 2), dtype=torch.uint8, device=device)
        scales = torch.randint(2, (*shape, inputs // 32), dtype=torch.uint8, device=device)
        return QuantizedWeights("mxfp4", codes, scales + exponent)

    hidden, width = preset.hidden, preset.expert_width
    return [(matrices(2 * width, hidden), matrices(hidden, width)) for _ in range(count)]


def in_host_memory(layers: Layers) -> Layers:
    def moved(m: QuantizedWeights) -> QuantizedWeights:
        return QuantizedWeights(
            m.format, in_huge_pages(m.codes.cpu()), in_huge_pages(m.scales.cpu())
        )

    return [(moved(gate_up), moved(down)) for gate_up, down in layers]


def read_routes(path: Path, experts: int) -> Tensor:
    """All prompts' steps, one after the other."""
    with np.load(path) as file:
        prompts = [file[name] for name in file.files if file[name].ndim == 3]
    if not prompts or max(prompt.max() for prompt in prompts) >= experts:
        raise ValueError(f"--routes: expected arrays [step, layer, k] of ids below {experts}")
    return torch.from_numpy(np.concatenate(prompts).astype(np.int32))


def routes_for(
    preset: Preset, layers: int, tokens: int, recorded: Tensor | None, device: str
) -> Tensor:
    """[step, layer, token, k]. Each token of a batch follows the record from another step."""
    steps = max(4, min(256, 2048 // tokens))
    if recorded is None:
        keys = torch.rand(steps, layers, tokens, preset.experts, device=device)
        return keys.topk(preset.top_k).indices.int()
    length, depth, _ = recorded.shape
    steps = min(length, 4 * steps) if tokens == 1 else steps
    at = (torch.arange(steps)[:, None] + torch.arange(tokens) * length // tokens) % length
    chosen = recorded[:, (2 * torch.arange(layers) + 1) * depth // (2 * layers)]
    return chosen[at].transpose(1, 2).contiguous().to(device)


def stepper(layers: Layers, x: Tensor, routes: Tensor, **options: Any) -> Callable[[int], Tensor]:
    """Runs a step, and gives the last layer's result."""
    ids, top_k = routes[0].clone(), routes.shape[-1]
    weights = torch.full((len(x), top_k), 1 / top_k, device=x.device)

    def through(ids: Tensor) -> Tensor:
        for own, layer in zip(ids, layers, strict=False):
            y: Tensor = moekit.expert_ffn(x, own, weights, *layer, **options)
        return y

    if not x.is_cuda or len(x) > _LONGEST_GRAPH:
        return lambda step: through(routes[step])
    through(ids)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = through(ids)

    def replay(step: int) -> Tensor:
        ids.copy_(routes[step])
        graph.replay()
        return y

    replay.inputs = x, weights  # type: ignore[attr-defined]
    return replay


def _run(step: Callable[[int], Tensor], steps: range) -> tuple[float, Tensor]:
    start = time.perf_counter()
    for each in steps:
        y = step(each)
    torch.get_device_module(y.device).synchronize()
    return (time.perf_counter() - start) / len(steps), y


def measure(
    layers: Layers, x: Tensor, routes: Tensor, cache: moekit.ExpertCache | None = None
) -> tuple[dict[str, float], Tensor]:
    step, first = stepper(layers, x, routes, cache=cache), max(1, int(len(routes) * _WARM_UP))
    if cache:
        cache.clear()
    _run(step, range(first))
    before = cache.counts() if cache else (0, 0, 0)
    seconds, y = _run(step, range(first, len(routes)))
    result = {"microseconds": 1e6 * seconds / min(len(layers), routes.shape[1])}
    if cache:
        hits, misses, uploads = np.subtract(cache.counts(), before).tolist()
        result |= {"hits": hits / (hits + misses), "uploads": uploads / (hits + misses)}
    return result, y


def compare(
    resident: Layers, host: Layers, caches: dict[str, moekit.ExpertCache], routes: Tensor
) -> dict[str, dict[str, float]]:
    x = torch.randn(routes.shape[2], host[0][1].shape[1], device=routes.device).bfloat16()
    results = {}
    results["resident"], expected = measure(resident, x, routes)
    for name, cache in caches.items():
        results[name], y = measure(host, x, routes, cache)
        if not agree(y, expected):
            raise RuntimeError(f"{name}: the cache and resident experts give different answers")
    calls = max(1, _CPU_SLOTS // routes[0, 0].numel())
    few = routes[: 2 + calls // len(host), : min(len(host), 2 * calls)]
    results["all on the CPU"], _ = measure(host, x.cpu(), few.cpu())
    return results


def _rows(name: str, preset: Preset, options: Namespace) -> Iterator[dict[str, Any]]:
    recorded = options.routes and read_routes(options.routes, preset.experts)
    resident = random_layers(preset, options.layers or _LAYERS, options.device)
    host = in_host_memory(resident)
    size = sum(m.codes.nbytes + m.scales.nbytes for layer in host for m in layer)
    share = int(size * options.cached)
    settings = {"cache": (share, options.threads), "fetching": (share, 0), "all cached": (size, 0)}
    with ExitStack() as stack:
        caches = {
            each: stack.enter_context(moekit.ExpertCache(host, memory, options.device, threads))
            for each, (memory, threads) in settings.items()
        }
        for tokens in sorted(options.tokens or [1, 8, 32, 512, 4096]):
            torch.manual_seed(tokens)
            routes = routes_for(preset, len(host), tokens, recorded, options.device)
            yield {"preset": name, "tokens": tokens} | compare(resident, host, caches, routes)


def check_options(options: Namespace) -> None:
    if not 0 < options.cached <= 1:
        raise ValueError(f"--cached: expected a share above 0 and up to 1, got {options.cached}")
    if options.weights not in (["bfloat16"], ["mxfp4"]):
        raise ValueError("--weights: expected mxfp4 with cache")
    if options.vllm and options.routes:
        raise ValueError("--routes: expected none with --vllm")
    for flag in "model", "ranks", "backward", "ggml", "chart", "skew":
        if getattr(options, flag):
            raise ValueError(f"--{flag}: expected none with cache")


def main(options: Namespace, title: str, presets: dict[str, Preset]) -> int:
    routes = options.routes.name if options.routes else "uniform routes"
    print(f"{title}\nMicroseconds a layer, in MXFP4 with {options.cached:.0%} cached, on {routes}")
    names = "cache", "fetching", "all on the CPU", "all cached", "resident"
    print(f"{'':14}tokens   hits uploads", *(f"{name:>14}" for name in names))
    results = []
    for name, preset in presets.items():
        for row in _rows(name, preset, options):
            shares = f"{row['cache']['hits']:6.1%} {row['cache']['uploads']:7.1%}"
            times = (f"{row[each]['microseconds']:14.1f}" for each in names)
            print(f"{name:14}{row['tokens']:6} {shares}", *times, flush=True)
            results.append(row)
    if options.json:
        setup = {"setup": title, "routes": routes, "cached": options.cached}
        options.json.write_text(json.dumps(setup | {"results": results}, indent=1) + "\n")
    return 0
