"""Checks each answer, then times every contender."""

from __future__ import annotations

import itertools
import json
import platform
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from tqdm import tqdm

import moekit
from moekit._cli.bench import report, timing
from moekit._cli.bench.cases import Case, Inputs
from moekit._cli.bench.shapes import OPERATIONS, PRESETS, Preset
from moekit._core import native


def _check(label: str, case: Case) -> None:
    expected = case.stock(*case.stock_arguments)
    for name, call in ({"moekit": case.ours} | case.others).items():
        if not case.agrees(call(), expected):
            raise RuntimeError(f"{label}: {name} and stock PyTorch give different answers")


def _copy(case: Case, device: str) -> timing.Call:
    source = torch.ones(-(-case.bytes // 8), dtype=torch.float32, device=device)
    return partial(torch.empty_like(source).copy_, source)


def _measure(label: str, make: Callable[[], Case], options: Namespace) -> dict[str, Any]:
    first = make()
    _check(label, first)
    cases = [first, *(make() for _ in range(timing.input_sets(first.bytes) - 1))]
    contenders: dict[str, Callable[[Case], timing.Call]] = {
        "moekit": lambda case: case.ours,
        "copy": lambda case: _copy(case, options.device),
        "PyTorch": lambda case: partial(
            case.stock, *case.stock_arguments, *([] if case.stock_out is None else [case.stock_out])
        ),
    }
    if not options.no_compile:
        torch.compiler.reset()
        compiled = torch.compile(first.stock, dynamic=False)
        contenders["torch.compile"] = lambda case: partial(compiled, *case.stock_arguments)
    calls = {name: [call_of(case) for case in cases] for name, call_of in contenders.items()}
    calls |= {name: [case.others[name] for case in cases] for name in first.others}
    return {"bytes": first.bytes, "microseconds": timing.microseconds(options.device, calls)}


def _presets(options: Namespace) -> dict[str, Preset]:
    own = {
        name: size for name in ("experts", "top_k", "hidden") if (size := getattr(options, name))
    }
    suffix = "".join(f" {name}={size}" for name, size in own.items())
    return {name + suffix: PRESETS[name]._replace(**own) for name in options.preset}


def _check_options(options: Namespace) -> None:
    if unknown := [name for name in options.operations if name not in OPERATIONS]:
        raise ValueError(f"unknown operation {unknown[0]!r}; choose from {', '.join(OPERATIONS)}")


def _hardware(device: str) -> str:
    if device == "cuda":
        return str(torch.cuda.get_device_name())
    return f"{platform.machine()} CPU, {native.CPU_VARIANT}, {torch.get_num_threads()} threads"


@torch.no_grad()
def main(options: Namespace) -> int:
    _check_options(options)
    if options.threads:
        torch.set_num_threads(options.threads)
    tokens = options.tokens or [1, 128, 4096 if options.device == "cuda" else 2048]
    cells = list(
        itertools.product(options.operations or OPERATIONS, _presets(options).items(), tokens)
    )
    results = []
    with tqdm(cells, leave=False, disable=None) as progress:
        for operation, (name, preset), count in progress:
            label = f"{operation}, {name}, {count} tokens"
            progress.set_description(label)
            torch.manual_seed(count)
            inputs = partial(
                Inputs, preset, count, options.device, getattr(torch, options.logits), options.skew
            )
            measured = _measure(label, lambda: getattr(inputs(), operation)(), options)  # noqa: B023
            results.append({"operation": operation, "preset": name, "tokens": count, **measured})

    title = f"moekit {moekit.__version__}, PyTorch {torch.__version__}, {_hardware(options.device)}"
    print(title, report.table(results), sep="\n")
    if options.json:
        setup = {"setup": title, "logits": options.logits, "skew": options.skew}
        options.json.write_text(json.dumps(setup | {"results": results}, indent=1) + "\n")
    if options.chart:
        report.chart(title, results, options.chart)
    return 0
