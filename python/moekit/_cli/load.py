"""How a model spreads its tokens over its experts: a table, and a heat map."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import Tensor

import moekit
from moekit._transformers.layers import is_experts

Loads: TypeAlias = dict[str, Tensor]
"""Each layer's slots per expert."""


@contextmanager
def counting(model: Any) -> Iterator[Loads]:
    """Listens at the experts, so it works with any router."""
    loads: Loads = {}

    def note(name: str, experts: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        ids = next(a for a in (*args, *kwargs.values()) if not a.is_floating_point())
        loads[name] = loads.get(name, 0) + moekit.count(ids, experts.num_experts).cpu()

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if is_experts(module):
                hooks.enter_context(
                    module.register_forward_pre_hook(partial(note, name), with_kwargs=True)
                )
        yield loads


def _relative(counts: Tensor) -> Tensor:
    return counts / counts.float().mean().clamp_min(1e-9)


def table(loads: Loads) -> str:
    width = max(map(len, ["layer", *loads]))
    lines = [f"{'layer':{width}}  slots  busiest  imbalance  idle"]
    for name, counts in loads.items():
        lines.append(
            f"{name:{width}} {int(counts.sum()):6} {int(counts.argmax()):8} "
            f"{_relative(counts).max():9.2f}x  {int((counts == 0).sum())} of {len(counts)}"
        )
    return "\n".join(lines)


def plot(title: str, loads: Loads, path: Path) -> None:
    from matplotlib.figure import Figure

    rows = torch.nn.utils.rnn.pad_sequence(
        [_relative(counts) for counts in loads.values()], True, torch.nan
    )
    figure = Figure(figsize=(9, 2 + 0.15 * len(rows)), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(rows, aspect="auto", cmap="magma", vmin=0, interpolation="nearest")
    axes.set(xlabel="expert", ylabel="MoE layer")
    axes.set_title(title, parse_math=False)
    axes.locator_params(integer=True)
    figure.colorbar(image, label="load / even load")
    figure.savefig(path)
