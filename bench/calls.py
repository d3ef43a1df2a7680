"""Times one Qwen3 token's `route_permute` from Python, beside the same steps in plain PyTorch."""

import argparse
import time
from collections.abc import Callable

import torch

import moekit
from moekit._cli.bench import stock
from moekit._cli.bench.shapes import PRESETS


def microseconds(calls: dict[str, Callable[[], object]], device: str) -> dict[str, float]:
    """The best of many short laps, taken in turn so that other work disturbs all alike."""
    best = dict.fromkeys(calls, float("inf"))
    for _ in range(100):
        for name, call in calls.items():
            torch.get_device_module(device).synchronize()
            start = time.perf_counter()
            for _ in range(100):
                call()
            best[name] = min(best[name], (time.perf_counter() - start) * 1e6 / 100)
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    device, preset = parser.parse_args().device, PRESETS["qwen3"]
    x = torch.randn(1, preset.hidden, device=device, dtype=torch.bfloat16)
    logits, top_k = torch.randn(1, preset.experts, device=device), preset.top_k
    out, expected = (
        moekit.route_permute(x, logits, top_k),
        stock.route_permute(preset, x, logits, x),
    )
    assert torch.equal(out[0].long(), expected[0]) and torch.equal(out[3], expected[3])
    times = microseconds(
        {
            "stock": lambda: stock.route_permute(preset, x, logits, x),
            "moekit": lambda: moekit.route_permute(x, logits, top_k),
            "moekit out=": lambda: moekit.route_permute(x, logits, top_k, out=out),
        },
        device,
    )
    for name, taken in times.items():
        print(f"{name:12} {taken:6.2f} us  {taken / times['stock']:.3f} of stock")


if __name__ == "__main__":
    main()
