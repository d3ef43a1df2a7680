"""Checks each answer, then times every contender."""

from __future__ import annotations

import json
import platform
from argparse import Namespace
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from tqdm import tqdm

import moekit
from moekit._cli.bench import ggml, gpu_peers, report, timing
from moekit._cli.bench.cases import Case, Inputs, agree
from moekit._cli.bench.experts import Experts
from moekit._cli.bench.shapes import OPERATIONS, PRESETS, Preset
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
    times = timing.microseconds(options.device, calls)
    times["copy"] *= max(1, first.bytes / _LONGEST_COPY)
    return {"bytes": first.bytes, "microseconds": times, "rounding": list(first.rounding)}


def _presets(options: Namespace) -> dict[str, Preset]:
    own = {
        name: size for name in ("experts", "top_k", "hidden") if (size := getattr(options, name))
    }
    suffix = "".join(f" {name}={size}" for name, size in own.items())
    return {name + suffix: PRESETS[name]._replace(**own) for name in options.preset}


def _check_options(options: Namespace) -> None:
    if unknown := [name for name in options.operations if name not in OPERATIONS]:
        raise ValueError(f"unknown operation {unknown[0]!r}; choose from {', '.join(OPERATIONS)}")
    has_experts = not options.model and "expert_ffn" in (options.operations or OPERATIONS)
    # PyTorch's grouped product takes rows of 16-byte pieces, and 4-bit codes have groups of 32.
    multiple = 32 if any(form.endswith("4") for form in options.weights) else 8
    for name, preset in _presets(options).items():
        if has_experts and preset.hidden % multiple:
            raise ValueError(
                f"--hidden: expected a multiple of {multiple} for expert_ffn, got {preset.hidden}"
            )
        if preset.experts % preset.groups:
            raise ValueError(
                f"--experts: expected a multiple of the {preset.groups} groups, in {name}"
            )
        if preset.top_k > (eligible := preset.experts // preset.groups * preset.top_groups):
            raise ValueError(
                f"--top-k: expected at most {eligible}, the experts that a token can choose "
                f"from, got {preset.top_k} in {name}"
            )
    if options.backward and options.operations != ["expert_ffn"]:
        raise ValueError("--backward: expected the operation expert_ffn alone")
    if options.weights != ["bfloat16"] and not (has_experts or options.model):
        raise ValueError("--weights: expected the operation expert_ffn, or --model")
    if options.layers and not options.model:
        raise ValueError("--layers: expected --model too")
    if options.ggml and options.device != "cpu":
        raise ValueError("--ggml: it is timed on the CPU only; add --device cpu")


def _hardware(device: str) -> str:
    if device == "cuda":
        return str(torch.cuda.get_device_name())
    return f"{platform.machine()} CPU, {native.CPU_VARIANT}, {torch.get_num_threads()} threads"


@torch.no_grad()
def main(options: Namespace) -> int:
    _check_options(options)
    if options.threads:
        torch.set_num_threads(options.threads)
    title = f"moekit {moekit.__version__}, PyTorch {torch.__version__}, {_hardware(options.device)}"
    if options.model:
        from moekit._cli.bench import model as whole  # which needs transformers

        return whole.main(options, title)
    tokens = set(options.tokens or [1, 128, 4096 if options.device == "cuda" else 2048])
    peer = options.ggml and ggml.Library(options.ggml.absolute(), torch.get_num_threads())
    experts = lru_cache(maxsize=1)(
        lambda preset, form: Experts(preset, options.device, form, peer, options.backward)
    )
    cells = [
        (operation, preset, form, count)
        for operation in options.operations or OPERATIONS
        for preset in _presets(options).items()
        for form in (options.weights if operation == "expert_ffn" else ["bfloat16"])
        # SonicMoE tunes its sum for the first size only, and that matters most at the largest.
        for count in sorted(tokens, reverse=True)
    ]
    results: report.Results = []
    versions = {}
    with tqdm(cells, leave=False, disable=None) as progress:
        for operation, (model, preset), form, count in progress:
            name = model if form == "bfloat16" else f"{model} {form}"
            label = f"{operation}, {name}, {count} tokens"
            progress.set_description(label)
            torch.manual_seed(count)
            logits = getattr(torch, options.logits)
            inputs = partial(
                Inputs, preset, count, options.device, logits, options.skew, experts(preset, form)
            )
            method = "expert_ffn_both_ways" if options.backward else operation
            measured = _measure(label, lambda: getattr(inputs(), method)(), options)  # noqa: B023
            result = {"operation": operation, "preset": name, "tokens": count, **measured}
            results.insert(len(results) - len(results) % len(tokens), result)  # smallest first
            for other in gpu_peers.PEERS.keys() & measured["microseconds"]:
                versions[other.split()[0]] = experts(preset, form).in_gpu_peers[other].version

    if options.backward:
        title += ", forward and backward"
    if peer:
        title += f"\n{peer.describe()}"
    if versions:
        title += "\n" + ", ".join(map(" ".join, sorted(versions.items())))
    print(title, report.table(results), sep="\n")
    if options.json:
        setup = {"setup": title, "logits": options.logits, "skew": options.skew}
        options.json.write_text(json.dumps(setup | {"results": results}, indent=1) + "\n")
    if options.chart:
        report.chart(title, results, options.chart)
    return 0
