"""Replacing the checkpoint in a folder only once the new one is written whole."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from shutil import rmtree
from tempfile import mkdtemp


def _is_opened_first(name: str) -> bool:
    return name.endswith((".safetensors", ".index.json")) and "-of-" not in name


def _replace(new: Path, folder: Path, variant: str | None) -> None:
    """The index leaves first and comes last, so that no reader finds the two saves mixed."""
    if not (arriving := sorted(os.listdir(new), key=_is_opened_first)):  # another rank writes
        return
    for name in arriving:
        with (new / name).open("rb") as file:
            os.fsync(file.fileno())
    tag = re.escape(f".{variant}" if variant else "")
    weights = rf"model{tag}(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index{tag}\.json"
    leaving = [n for n in os.listdir(folder) if n in arriving or re.fullmatch(weights, n)]
    old = Path(mkdtemp(prefix=".replaced-", dir=folder))
    moves = [(folder / n, old / n) for n in sorted(leaving, key=_is_opened_first, reverse=True)]
    moves += [(new / name, folder / name) for name in arriving]
    begun = []
    try:
        for source, target in moves:
            begun.append((source, target))
            os.replace(source, target)
    except BaseException:
        for source, target in reversed(begun):
            if not os.path.lexists(source):
                os.replace(target, source)
        old.rmdir()
        raise
    rmtree(old)


@contextmanager
def replacing(folder: Path, variant: str | None) -> Iterator[Path]:
    """An empty folder to save into. Its files take their places in `folder` if nothing fails."""
    folder.mkdir(parents=True, exist_ok=True)
    new = Path(mkdtemp(prefix=".saving-", dir=folder))
    try:
        yield new
        _replace(new, folder, variant)
    finally:
        rmtree(new)
