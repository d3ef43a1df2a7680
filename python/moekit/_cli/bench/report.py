"""The table and the chart."""

from __future__ import annotations

from pathlib import Path
from statistics import geometric_mean
from typing import Any, TypeAlias

from matplotlib.figure import Figure

Results: TypeAlias = list[dict[str, Any]]


def _contenders(results: Results) -> list[str]:
    return list(dict.fromkeys(name for result in results for name in result["microseconds"]))


def _is_peer(name: str) -> bool:
    return name != "copy" and not name.startswith("moekit")


def table(results: Results) -> str:
    names = _contenders(results)
    lines = [["operation", "preset", "tokens", *names, "GB/s", "lead"]]
    for result in results:
        times = result["microseconds"]
        lead = min(time for name, time in times.items() if _is_peer(name)) / times["moekit"]
        cells = [f"{times[name]:.2f}" if name in times else "-" for name in names]
        rate = result["bytes"] / times["moekit"] / 1e3
        lines.append(
            [
                result["operation"],
                result["preset"],
                str(result["tokens"]),
                *cells,
                f"{rate:.1f}",
                f"{lead:.2f}x",
            ]
        )
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    rows = (
        "  ".join(f"{cell:{'<' if i < 2 else '>'}{widths[i]}}" for i, cell in enumerate(line))
        for line in lines
    )
    key = "In microseconds. copy: a plain copy of as many bytes. lead: over the fastest peer."
    return "\n".join([*rows, key])


def chart(title: str, results: Results, path: Path) -> None:
    operations = list(dict.fromkeys(result["operation"] for result in results))
    peers = [name for name in _contenders(results) if _is_peer(name)]
    figure = Figure(figsize=(8, 1.4 + 0.2 * len(operations) * len(peers)), layout="constrained")
    axes = figure.subplots()
    height = 0.84 / len(peers)
    for index, peer in enumerate(peers):
        places, leads = [], []
        for place, operation in enumerate(operations):
            cells = [
                result["microseconds"] for result in results if result["operation"] == operation
            ]
            if ratios := [times[peer] / times["moekit"] for times in cells if peer in times]:
                places.append(place + (index - (len(peers) - 1) / 2) * height)
                leads.append(geometric_mean(ratios))
        axes.bar_label(
            axes.barh(places, leads, height, label=peer), fmt="%.2f", padding=3, fontsize=8
        )
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(operations)), operations)
    axes.invert_yaxis()
    axes.margins(x=0.08)
    axes.spines[["top", "right"]].set_visible(False)
    tokens = ", ".join(map(str, dict.fromkeys(result["tokens"] for result in results)))
    axes.set_xlabel(f"peer's time over moekit's (geometric mean at {tokens} tokens)")
    axes.set_title(title, fontsize=10, parse_math=False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=120)
