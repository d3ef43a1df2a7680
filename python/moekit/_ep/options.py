"""A group's options, and their form for C."""

from __future__ import annotations

import array
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from moekit._core.types import dtype_name

_DTYPES = {"float32": (2, 32), "float16": (2, 16), "bfloat16": (4, 16), "int32": (0, 32)}


@dataclass(frozen=True, kw_only=True)
class Options:
    num_experts: int
    top_k: int
    hidden: int
    max_tokens: int
    dtype: Any
    timeout: float = 300.0
    align: int = 1
    max_rows: int | None = None
    placement: Sequence[Sequence[int]] | None = None
    max_sms: int | None = None
    window_ranks: int | None = None

    def count(self, name: str) -> int:
        """An option for which C's 0 is spelled None."""
        value = getattr(self, name)
        if value is not None and not hasattr(value, "__index__"):
            raise TypeError(f"{name}: expected an integer, got {value!r}")
        if value == 0 and name in ("align", "max_rows", "max_sms", "window_ranks"):
            raise ValueError(f"{name}: expected at least 1, got 0")
        return 0 if value is None else operator.index(value)

    def table(self, ranks: int) -> list[list[int]]:
        """Each rank's experts."""
        if self.placement is None:
            each, spare = divmod(self.num_experts, ranks)
            starts = [rank * each + min(rank, spare) for rank in range(ranks + 1)]
            return [list(range(starts[rank], starts[rank + 1])) for rank in range(ranks)]
        if len(self.placement) != ranks:
            raise ValueError(
                f"placement: expected a list for each of {ranks} ranks, got {len(self.placement)}"
            )
        return [
            [operator.index(expert) for expert in experts if expert != -1]
            for experts in self.placement
        ]

    def for_c(self, ranks: int) -> tuple[Any, ...]:
        if dtype_name(self.dtype) not in _DTYPES:
            raise TypeError(
                f"dtype: expected float32, float16, bfloat16 or int32, got {self.dtype}; "
                "FP8 rows fit a group of any float type"
            )
        if not self.timeout > 0:
            raise ValueError(f"timeout: expected a positive number, got {self.timeout}")
        cells = None
        if self.placement is not None:
            table = self.table(ranks)
            width = max(1, *map(len, table))
            cells = array.array(
                "q", [e for row in table for e in row + [-1] * (width - len(row))]
            ).tobytes()
        counts = (
            "num_experts",
            "top_k",
            "hidden",
            "max_tokens",
            "max_rows",
            "align",
            "window_ranks",
        )
        return (
            *map(self.count, counts),
            self.timeout,
            *_DTYPES[str(dtype_name(self.dtype))],
            self.count("max_sms"),
            cells,
        )
