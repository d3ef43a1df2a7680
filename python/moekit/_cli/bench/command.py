"""Checks each answer, then times every contender."""

from __future__ import annotations

import json
import platform
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import lru_cache, partial
from importlib.metadata import version
from typing import Any

import torch
from tqdm import tqdm

import moekit
from moekit._cli.bench import cache, ggml, gpu_peers, ranks, report, timing
from moekit._cli.bench.cases import Case, Inputs, agree
from moekit._cli.bench.experts import Experts
from moekit._cli.bench.shapes import OPERATIONS, PRESETS, WEIGHTS, Preset
from moekit._core import native

# Beyond this, a copy's time is scaled up, as the largest layers leave no memory for their own.
_LONGEST_COPY = 600 * 10**6


def _check(label: str, case: Case) -> list[str]:
    """Gives the names of those that ran."""
    expected, names = case.bind(case.stock, *case.stock_arguments)(), []
    for calls, agrees in (
        ({"moekit": case.ours} | case.others, case.agrees),
        (case.rounding, partial(agree, tolerance=case.rounding_error)),
    ):
        for name, call in calls.items():
            try:
                answer = call()
            except Exception as error:
                if name not in gpu_peers.PEERS:
                    raise
                gpu_peers.leave_out(f"{label}: {name}", error)
                continue
            if not agrees(answer, expected):
                raise RuntimeError(f"{label}: {name} and stock PyTorch give different answers")
            names.append(name)
    return names


def _copy(case: Case, device: str) -> timing.Call:
    source = torch.ones(-(-min(case.bytes, _LONGEST_COPY) // 8), dtype=torch.float32, device=device)
    return partial(torch.empty_like(source).copy_, source)


def _measure(label: str, make: Callable[[], Case], options: Namespace) -> dict[str, Any]:
    first = make()
    others = _check(label, first)[1:]
    cases = [first, *(make() for _ in range(timing.input_sets(first.bytes) - 1))]
    contenders: dict[str, Callable[[Case], timing.Call]] = {
        "moekit": lambda case: case.ours,
        "copy": lambda case: _copy(case, options.device),
        "PyTorch": lambda case: case.bind(
            case.stock, *case.stock_arguments, *([] if case.stock_out is None else [case.stock_out])
        ),
    }
    if not options.no_compile:
        torch.compiler.reset()
        compiled = torch.compile(first.stock, dynamic=False)
        contenders["torch.compile"] = lambda case: case.bind(compiled, *case.stock_arguments)
    calls = {name: [call_of(case) for case in cases] for name, call_of in contenders.items()}
    calls |= {name: [(case.others | case.rounding)[name] for case in cases] for name in others}
    times = timing.microseconds(options.device, calls, options.eager)
    times["copy"] *= max(1, first.bytes / _LONGEST_COPY)
    return {"bytes": first.bytes, "microseconds": times, "rounding": list(first.rounding)}


def _presets(options: Namespace) -> dict[str, Preset]:
    own = {
        name: size
        for name in ("experts", "top_k", "hidden", "expert_width")
        if (size := getattr(options, name))
    }
    suffix = "".join(f" {name}={size}" for name, size in own.items())
    return {name + suffix: PRESETS[name]._replace(**own) for name in options.preset}


def _operations(options: Namespace) -> tuple[str, ...]:
    known = ranks.OPERATIONS if options.ranks else OPERATIONS
    if unknown := [name for name in options.operations if name not in known]:
        raise ValueError(f"unknown operation {unknown[0]!r}; choose from {', '.join(known)}")
    return tuple(options.operations) or known


def _check_sizes(options: Namespace, has_experts: bool) -> None:
    multiple = max(map(WEIGHTS.__getitem__, options.weights))
    for name, preset in _presets(options).items():
        for flag, size in ("hidden", preset.hidden), ("expert-width", preset.expert_width):
            if has_experts and size % multiple:
                raise ValueError(
                    f"--{flag}: expected a multiple of {multiple} for expert_ffn, got {size}"
                )
        if (options.ranks or 0) > preset.experts:
            raise ValueError(f"--ranks: expected at most the {preset.experts} experts of {name}")
        if preset.experts % preset.groups:
            raise ValueError(
                f"--experts: expected a multiple of the {preset.groups} groups, in {name}"
            )
        if preset.top_k > (eligible := preset.experts // preset.groups * preset.top_groups):
            raise ValueError(
                f"--top-k: expected at most {eligible}, the experts that a token can choose "
                f"from, got {preset.top_k} in {name}"
            )


def _check_options(options: Namespace) -> None:
    if options.operations == ["lora"]:
        return _check_sizes(options, not options.model)  # it makes the other checks itself
    if options.operations == ["cache"]:
        return cache.check_options(options)
    if options.routes:
        raise ValueError("--routes: expected the operation cache")
    is_whole = options.model or options.vllm
    has_experts = "expert_ffn" in _operations(options) and not is_whole
    _check_sizes(options, has_experts)
    if options.backward and options.operations != ["expert_ffn"]:
        raise ValueError("--backward: expected the operation expert_ffn alone")
    if options.weights != ["bfloat16"] and not (has_experts or is_whole):
        raise ValueError("--weights: expected the operation expert_ffn, or --model")
    if options.layers and not is_whole:
        raise ValueError("--layers: expected --model or --vllm too")
    if options.ranks and (options.backward or options.skew or options.weights != ["bfloat16"]):
        raise ValueError("--ranks: expected no --backward, --skew or --weights")
    if options.vllm and (options.operations or set(options.weights) - {"bfloat16", "fp8"}):
        raise ValueError("--vllm: expected no operation, and weights in bfloat16 or fp8")
    if options.ggml and options.device != "cpu":
        raise ValueError("--ggml: it is timed on the CPU only; add --device cpu")


def _hardware(device: str) -> str:
    if device == "cuda":
        return str(torch.cuda.get_device_name())
    return f"{platform.machine()} CPU, {native.CPU_VARIANT}, {torch.get_num_threads()} threads"


def _of_operations(options: Namespace, peers: set[str]) -> Iterator[dict[str, Any]]:
    """It adds to `peers` the name and version of each library that joins."""
    tokens = set(options.tokens or [1, 128, 4096 if options.device == "cuda" else 2048])
    library = options.ggml and ggml.Library(options.ggml.absolute(), torch.get_num_threads())
    if library:
        peers.add(library.describe())
    experts_of = lru_cache(maxsize=1)(
        lambda preset, form: Experts(preset, options.device, form, library, options.backward)
    )
    cells = [
        (operation, preset, form, count)
        for operation in _operations(options)
        for preset in _presets(options).items()
        for form in (options.weights if operation == "expert_ffn" else ["bfloat16"])
        # SonicMoE tunes its sum for the first size only, and that matters most at the largest.
        for count in sorted(tokens, reverse=True)
    ]
    for operation, (model, preset), form, count in tqdm(cells, leave=False, disable=None):
        name, experts = model if form == "bfloat16" else f"{model} {form}", experts_of(preset, form)
        result = {"operation": operation, "preset": name, "tokens": count}
        torch.manual_seed(count)
        if options.ranks:
            yield result | ranks.measure(operation, experts, count, options)
            continue
        logits = getattr(torch, options.logits)
        inputs = partial(Inputs, preset, count, options.device, logits, options.skew, experts)
        method = "expert_ffn_both_ways" if options.backward else operation
        result |= _measure(report.label(result), lambda: getattr(inputs(), method)(), options)  # noqa: B023
        for other in gpu_peers.PEERS.keys() & result["microseconds"]:
            peers.add(f"{other.split()[0]} {experts.in_gpu_peers[other].version}")
        yield result


@torch.no_grad()
def main(options: Namespace) -> int:
    _check_options(options)
    if options.threads:
        torch.set_num_threads(options.threads)
    setup = f"moekit {moekit.__version__}, PyTorch {torch.__version__}, {_hardware(options.device)}"
    setup += ", forward and backward" * options.backward + ", eager" * options.eager
    setup += f", {options.ranks} ranks" if options.ranks else ""
    if options.operations == ["cache"] and not options.vllm:
        return cache.main(options, setup, _presets(options))
    if options.operations == ["lora"]:
        from moekit._cli.bench import lora  # which needs PEFT

        return lora.main(options, setup, _presets(options))
    if options.model:
        from moekit._cli.bench import model  # which needs transformers

        return model.main(options, setup)
    peers: set[str] = set()
    if options.vllm:
        from moekit._cli.bench import engine, engine_cache

        peers.add(f"vLLM {version('vllm')}")
        coming = (engine_cache if options.operations else engine).results(options)
    else:
        coming = _of_operations(options, peers)

    results: report.Results = []
    with ranks.joined(options) if options.ranks else nullcontext(True) as reports:
        for result in coming:
            results = report.in_order([*results, result])
            title = f"{setup}\n{', '.join(sorted(peers))}".strip()
            if reports:
                tqdm.write(report.line(result), sys.stderr)
            if reports and options.json:  # each time, so that a run that is stopped keeps them
                about = {"setup": title, "logits": options.logits, "skew": options.skew}
                options.json.write_text(json.dumps(about | {"results": results}, indent=1) + "\n")
    if reports:
        print(title, report.table(results), sep="\n")
    if reports and options.chart:
        report.chart(title, results, options.chart)
    return 0
