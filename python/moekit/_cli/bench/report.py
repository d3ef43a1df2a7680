"""Tables and charts, of operations and of a whole model."""

from __future__ import annotations

from pathlib import Path
from statistics import geometric_mean
from typing import Any, TypeAlias

from matplotlib.figure import Figure

Results: TypeAlias = list[dict[str, Any]]
ModelResults: TypeAlias = dict[str, dict[str, float]]

_MODEL_COLUMNS = {
    "generate": "tokens/s",
    "prefill": "tokens/s",
    "train": "tokens/s",
    "weights": "MiB",
    "kept": "MiB for backward",
}


def _contenders(results: Results) -> list[str]:
    return list(dict.fromkeys(name for result in results for name in result["microseconds"]))


def _is_peer(name: str) -> bool:
    return name != "copy" and not name.startswith("moekit")


def _aligned(lines: list[list[str]], labels: int) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return [
        "  ".join(f"{cell:{'<' if i < labels else '>'}{widths[i]}}" for i, cell in enumerate(line))
        for line in lines
    ]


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
    key = "In microseconds. copy: a plain copy of as many bytes. lead: over the fastest peer."
    return "\n".join([*_aligned(lines, 2), key])


def chart(title: str, results: Results, path: Path) -> None:
    """A group of bars for each operation or, if there is one, for each of its sizes."""
    has_several = len({result["operation"] for result in results}) > 1
    labels = [
        result["operation"] if has_several else f"{result['preset']}, {result['tokens']} tokens"
        for result in results
    ]
    operations = list(dict.fromkeys(labels))
    peers = [name for name in _contenders(results) if _is_peer(name)]
    figure = Figure(figsize=(8, 1.4 + 0.2 * len(operations) * len(peers)), layout="constrained")
    axes = figure.subplots()
    height = 0.84 / len(peers)
    for index, peer in enumerate(peers):
        places, leads = [], []
        for place, operation in enumerate(operations):
            cells = [
                result["microseconds"]
                for result, label in zip(results, labels, strict=True)
                if label == operation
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
    scope = f"geometric mean at {tokens} tokens" if has_several else results[0]["operation"]
    axes.set_xlabel(f"peer's time over moekit's ({scope})")
    figure.suptitle(title, fontsize=9, parse_math=False, wrap=True)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=120)


def model_table(rows: ModelResults) -> str:
    lines = [["", *_MODEL_COLUMNS], ["", *_MODEL_COLUMNS.values()]]
    lines += [
        [name, *(f"{row[column]:.1f}" if column in row else "-" for column in _MODEL_COLUMNS)]
        for name, row in rows.items()
    ]
    return "\n".join(_aligned(lines, 1))


def model_chart(title: str, rows: ModelResults, path: Path) -> None:
    figure = Figure(figsize=(11, 1.4 + 0.28 * len(rows)), layout="constrained")
    panels = figure.subplots(1, len(_MODEL_COLUMNS), sharey=True)
    for axes, (column, unit) in zip(panels, _MODEL_COLUMNS.items(), strict=True):
        for place, (name, row) in enumerate(rows.items()):
            if column in row:
                bar = axes.barh(place, row[column], color="C7" if _is_peer(name) else "C0")
                axes.bar_label(
                    bar, fmt="%.1f" if row[column] < 100 else "%.0f", padding=2, fontsize=8
                )
        axes.set_xlabel(f"{column}: {unit}", fontsize=9)
        axes.set_xticks([])
        axes.margins(x=0.25)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].set_yticks(range(len(rows)), list(rows))
    panels[0].invert_yaxis()
    figure.suptitle(title, fontsize=10, parse_math=False)
    figure.savefig(path, dpi=110)
