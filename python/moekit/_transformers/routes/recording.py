"""`moekit.record`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from moekit._transformers.layers import Layer
from moekit._transformers.routes.choices import Choice
from moekit._transformers.routes.ids import carrying
from moekit._transformers.routes.runs import Inputs, Run
from moekit._transformers.routes.sequences import Origins, columns, look_up, scramble
from moekit._transformers.routes.watcher import Call, Watcher, is_recomputing, name_of_visit


class _Pass:
    def __init__(self, run: Run, length: int) -> None:
        self.run, self.keys = run, run.whole.keys_by_column()[:, run.whole.width - length :].clone()


class _Layout(NamedTuple):
    origins: Origins
    sources: Tensor
    """For each token, its place among all the passes' tokens, or -1."""


def _within_groups(keys: Tensor, run: Run) -> Tensor:
    groups = columns(len(keys)) * run.groups // max(len(keys), 1)
    return keys + scramble(-2 - groups)[:, None]


def _lay_out(passes: tuple[_Pass, ...]) -> _Layout:
    """Gives each token that was kept the first pass that ran it after the same tokens."""
    runs: defaultdict[Run, list[_Pass]] = defaultdict(list)
    for each in passes:
        runs[each.run].append(each)
    origins = Origins.side_by_side([r.whole.origins(r.has_sequel, r.first_column) for r in runs])
    sources, earlier = [], 0
    for run, its_passes in runs.items():
        keys = torch.cat([_within_groups(each.keys, run).flatten() for each in its_passes])
        wanted = _within_groups(run.whole.keys_by_column()[:, run.first_column :], run)
        found = look_up(keys, wanted)
        below = (0, 0, 0, len(origins.tokens) - len(found))
        sources.append(pad(found.where(found < 0, found + earlier), below, value=-1))
        earlier += len(keys)
    return _Layout(origins, torch.cat(sources, 1))


class _Recorder(Watcher):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.ids: defaultdict[str, dict[_Pass, Tensor]] = defaultdict(dict)

    def place(self, run: Run, inputs: Inputs) -> _Pass:
        return _Pass(run, inputs.length)

    def visit(self, layer: Layer, call: Call, choice: Choice) -> Callable[[], object]:
        if is_recomputing():
            return lambda: None
        its_pass, name = self.locate(call), name_of_visit(layer, call)
        return lambda: self.ids[name].update({its_pass: choice.ids})

    def routes(self) -> Iterator[tuple[str, Tensor]]:
        layouts: dict[tuple[_Pass, ...], _Layout] = {}
        for name, by_pass in self.ids.items():
            if (passes := tuple(by_pass)) not in layouts:
                layouts[passes] = _lay_out(passes)
            origins, sources = layouts[passes]
            ids = pad(torch.cat(list(by_pass.values())), (0, 0, 0, 1), value=-1)[sources]
            yield name, carrying(ids, origins)


@contextmanager
def record(model: Any) -> Iterator[dict[str, Tensor]]:
    routes: dict[str, Tensor] = {}
    recorder = _Recorder(model)
    with recorder.watching():
        yield routes
    routes.update(recorder.routes())
