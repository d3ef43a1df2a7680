"""Tables and charts, of operations and of a whole model."""

from __future__ import annotations

from pathlib import Path
from statistics import geometric_mean
from typing import Any, TypeAlias

from matplotlib.figure import Figure

Results: TypeAlias = list[dict[str, Any]]
ModelResults: TypeAlias = dict[str, dict[str, float]]

_LEADS = {"moekit": "lead", "moekit 8-bit": "8-bit lead"}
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
        "  ".join(f"{cell:{'<' if i < labels else '>'}{widths[i]}}" for i, cell in enumerate(each))
        for each in lines
    ]


def _lead(result: dict[str, Any], ours: str) -> tuple[float, str]:
    """Over the fastest peer, which may round tokens to 8 bits only if moekit may."""
    times, rounding = result["microseconds"], result.get("rounding", ())
    peers = [
        name for name in times if _is_peer(name) and (ours in rounding or name not in rounding)
    ]
    peer = min(peers, key=times.__getitem__)
    return times[peer] / times[ours], peer


def in_order(results: Results) -> Results:
    """Each series of sizes from its smallest."""
    series = [(each["operation"], each["preset"]) for each in results]
    return sorted(results, key=lambda r: (series.index((r["operation"], r["preset"])), r["tokens"]))


def label(result: dict[str, Any]) -> str:
    return "{operation}, {preset}, {tokens} tokens".format_map(result)


def line(result: dict[str, Any]) -> str:
    ours, (lead, peer) = result["microseconds"]["moekit"], _lead(result, "moekit")
    return f"{label(result)}: {ours:.2f} us, {lead:.2f} times as fast as {peer}"


def table(results: Results) -> str:
    names = _contenders(results)
    leads = {name: lead for name, lead in _LEADS.items() if name in names}
    lines = [["operation", "preset", "tokens", *names, "GB/s", *leads.values()]]
    for result in results:
        times = result["microseconds"]
        lines.append(
            [
                result["operation"],
                result["preset"],
                str(result["tokens"]),
                *(f"{times[name]:.2f}" if name in times else "-" for name in names),
                f"{result['bytes'] / times['moekit'] / 1e3:.1f}" if "bytes" in result else "-",
                *("{:.2f}x {}".format(*_lead(result, n)) if n in times else "-" for n in leads),
            ]
        )
    key = "In microseconds. lead: over the fastest peer."
    if "copy" in names:
        key += " copy: a plain copy of as many bytes."
    if len(leads) > 1:
        key += " 8-bit: with quantize_tokens, and with the peers that round tokens."
    return "\n".join([*_aligned(lines, 2), key])


def _draw_operations(results: Results) -> Figure:
    """A bar for each operation and peer."""
    operations = list(dict.fromkeys(result["operation"] for result in results))
    peers = [name for name in _contenders(results) if _is_peer(name)]
    figure = Figure(figsize=(8, 1.4 + 0.2 * len(operations) * len(peers)), layout="constrained")
    axes = figure.subplots()
    height = 0.84 / len(peers)
    for index, peer in enumerate(peers):
        places, leads = [], []
        for place, operation in enumerate(operations):
            cells = [each["microseconds"] for each in results if each["operation"] == operation]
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
    axes.legend(frameon=False)
    return figure


def _draw_sizes(results: Results) -> Figure:
    """A bar for each size, from 1 to the lead over its fastest peer, so that losses point left."""
    bars = []
    for preset in dict.fromkeys(result["preset"] for result in results):
        for ours, note in zip(_LEADS, ("", ", 8-bit tokens"), strict=True):
            for result in results:
                if result["preset"] == preset and ours in result["microseconds"]:
                    bars.append((preset + note, result["tokens"], *_lead(result, ours)))
    figure = Figure(figsize=(8, 1.4 + 0.22 * len(bars)), layout="constrained")
    axes = figure.subplots()
    groups = list(dict.fromkeys(group for group, *_ in bars))
    places = [index + groups.index(group) / 2 for index, (group, *_) in enumerate(bars)]
    for place, (_, _, lead, peer) in zip(places, bars, strict=True):
        axes.barh(place, lead - 1, left=1, color="C0" if lead >= 1 else "C3")
        words = f"{lead:.2f}  {peer}"
        spot = max(lead, 1), place
        axes.annotate(words, spot, (4, 0), textcoords="offset points", va="center", fontsize=8)
    labels = [f"{group}, {tokens} token{'s' * (tokens > 1)}" for group, tokens, *_ in bars]
    axes.set_yticks(places, labels, fontsize=8)
    axes.set_ylim(places[-1] + 1, -1)
    least, most = (extreme(1, *(bar[2] for bar in bars)) for extreme in (min, max))
    axes.set_xlim(least - 0.02, most + 0.4 * (most - least) + 0.02)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(f"{results[0]['operation']}: the fastest peer's time over moekit's")
    return figure


def chart(title: str, results: Results, path: Path) -> None:
    has_several = len({result["operation"] for result in results}) > 1
    figure = _draw_operations(results) if has_several else _draw_sizes(results)
    figure.suptitle(title, fontsize=9, parse_math=False, wrap=True)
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
