"""A program written against the recorded names and arguments must keep working.

After adding to the interface, record it by running this file.
"""

import dataclasses
import importlib
import inspect
import json
from pathlib import Path

from moekit._cli import _parser

RECORD = Path(__file__).parents[1] / "abi" / "python.json"
MODULES = [
    "moekit",
    *(f"moekit.compat.{name}" for name in ("transformer_engine", "paddle", "megatron")),
]


def parameters(function):
    """Each as `name`, `name=default`, or with a * before it if it is only a keyword."""
    return [
        "*" * (p.kind == p.KEYWORD_ONLY)
        + "**" * (p.kind == p.VAR_KEYWORD)
        + p.name
        + ("" if p.default is p.empty else f"={p.default!r}")
        for p in inspect.signature(function).parameters.values()
    ]


def describe():
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            found[path] = (
                parameters(value) if inspect.isfunction(value) or name == "ExpertParallel" else []
            )
            if inspect.isclass(value):
                fields = (
                    [f.name for f in dataclasses.fields(value)]
                    if dataclasses.is_dataclass(value)
                    else []
                )
                for member in {*fields, *vars(value), *getattr(value, "__members__", ())}:
                    method = getattr(value, member, None)
                    if not member.startswith("_"):
                        found[f"{path}.{member}"] = (
                            parameters(method) if inspect.isroutine(method) else []
                        )
    for command, parser in _parser()._subparsers._group_actions[0].choices.items():
        found |= {f"moekit {command} {flag}": [] for flag in parser._option_string_actions}
    return found


def breaks(recorded, current):
    for name, before in recorded.items():
        now = current.get(name)
        in_order = [parameter for parameter in before if parameter[0] != "*"]
        if (
            now is None
            or now[: len(in_order)] != in_order
            or not set(before) <= set(now)
            or any("=" not in added for added in set(now) - set(before))
        ):
            yield name


def test_nothing_recorded_has_changed():
    assert not list(breaks(json.loads(RECORD.read_text()), describe()))


def test_all_that_is_public_is_recorded():
    assert json.loads(RECORD.read_text()) == describe()


def test_what_counts_as_a_break():
    recorded = {"f": ["x", "y=1", "*z=2"]}
    assert not list(breaks(recorded, {"f": ["x", "y=1", "w=0", "*z=2"]}))
    for now in {}, {"f": ["y=1", "x", "*z=2"]}, {"f": ["x", "y=1"]}, {"f": [*recorded["f"], "*w"]}:
        assert list(breaks(recorded, now)) == ["f"]


if __name__ == "__main__":
    current = describe()
    assert not RECORD.exists() or not list(breaks(json.loads(RECORD.read_text()), current))
    lines = (f" {json.dumps(name)}: {json.dumps(current[name])}" for name in sorted(current))
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
