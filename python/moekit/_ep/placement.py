"""Evening the ranks' load: where experts and their replicas go."""

from __future__ import annotations

import itertools
import math
import operator
from typing import Any


def _replicate(counts: list[float], ranks: int, replicas: int) -> list[int]:
    copies = [1] * len(counts)
    for _ in range(replicas):
        allowed = (expert for expert, made in enumerate(copies) if made < ranks)
        copies[max(allowed, key=lambda expert: counts[expert] / copies[expert])] += 1
    return copies


def _swap_once(placement: list[list[int]], shares: list[float]) -> bool:
    """Makes the exchange with the busiest rank that lowers its load most, if there is one."""
    loads = [sum(shares[expert] for expert in experts) for experts in placement]
    busiest = max(range(len(loads)), key=loads.__getitem__)
    mine, best, peak = placement[busiest], None, loads[busiest] * (1 - 1e-9)
    for load, theirs in zip(loads, placement, strict=True):
        given, taken = sorted({*mine} - {*theirs}), sorted({*theirs} - {*mine})
        for heavy, light in itertools.product(given, taken):
            shift = shares[heavy] - shares[light]
            if (after := max(loads[busiest] - shift, load + shift)) < peak:
                best, peak = (theirs, heavy, light), after
    if best is not None:
        theirs, heavy, light = best
        mine[mine.index(heavy)], theirs[theirs.index(light)] = light, heavy
    return best is not None


def place_experts(counts: Any, ranks: int, replicas: int = 0) -> list[list[int]]:
    """A `placement` that evens the load of `ranks` ranks, from all ranks' `counts` [E].

    The busiest experts get `replicas` further copies between them, each on another rank. Ranks hold
    equally many experts, or one more. The same counts give the same placement everywhere.
    """
    counts = counts.tolist() if hasattr(counts, "tolist") else list(counts)
    if not counts or not all(isinstance(c, (int, float)) and 0 <= c < math.inf for c in counts):
        raise ValueError("counts: expected a finite number of at least 0 for each expert")
    if operator.index(ranks) < 1:
        raise ValueError(f"ranks: expected at least 1, got {ranks}")
    if not 0 <= operator.index(replicas) <= len(counts) * (ranks - 1):
        raise ValueError(f"replicas: expected 0 to {len(counts) * (ranks - 1)}, got {replicas}")
    copies = _replicate(counts, ranks, replicas)
    shares = [count / made for count, made in zip(counts, copies, strict=True)]
    placement: list[list[int]] = [[] for _ in range(ranks)]
    for expert in sorted(range(len(counts)), key=lambda expert: -shares[expert]):
        placement.sort(key=lambda experts: (len(experts), sum(shares[e] for e in experts)))
        for experts in placement[: copies[expert]]:
            experts.append(expert)
    while _swap_once(placement, shares):
        pass
    return sorted(map(sorted, placement))
