"""Elementwise formulas in one normal form, so that any spelling of a formula compares equal."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from itertools import product
from typing import Any

Monomial = tuple[str, ...]


class Formula:
    """A polynomial. Its unknowns are inputs, and curves of other formulas, by their text."""

    def __init__(self, terms: Mapping[Monomial, float]) -> None:
        self.terms = terms

    def __str__(self) -> str:
        """Seven digits are float32's."""
        terms = sorted(self.terms.items())
        return " + ".join(" ".join((f"{factor:.7g}", *names)) for names, factor in terms)

    def __add__(self, other: Formula | float) -> Formula:
        if not isinstance(other, Formula):
            return self + Formula({(): other}) if other else self
        return Formula(
            {
                names: self.terms.get(names, 0) + other.terms.get(names, 0)
                for names in (*self.terms, *other.terms)
            }
        )

    def __mul__(self, other: Formula | float) -> Formula:
        other = other if isinstance(other, Formula) else Formula({(): other})
        terms: defaultdict[Monomial, float] = defaultdict(float)
        for (left, first), (right, second) in product(self.terms.items(), other.terms.items()):
            terms[tuple(sorted(left + right))] += first * second
        return Formula(terms)

    __radd__, __rmul__ = __add__, __mul__


def curve(name: str, *operands: Any) -> Formula:
    return Formula({(f"{name}({', '.join(map(str, operands))})",): 1.0})


def clamp(x: Formula, low: float | None, high: float | None) -> Formula:
    bounds = -math.inf if low is None else float(low), math.inf if high is None else float(high)
    return x if bounds == (-math.inf, math.inf) else curve("clamp", x, *bounds)


def soft_cap(x: Formula, cap: float) -> Formula:
    return x if cap == math.inf else cap * curve("tanh", x * (1 / cap))


def silu(x: Formula, alpha: float = 1.0) -> Formula:
    return x * curve("sigmoid", alpha * x)


def gelu(x: Formula, approximate: str = "none") -> Formula:
    if approximate == "tanh":
        return 0.5 * x * (1 + curve("tanh", math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + curve("erf", math.sqrt(0.5) * x))
