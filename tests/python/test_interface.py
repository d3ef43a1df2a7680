"""A program written against the recorded names and arguments must keep working.

After adding to the interface, record it by running this file.
"""

import dataclasses
import importlib
import inspect
import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import moekit._torch
from moekit._cli.main import _parser
from moekit._core.table import OPERATIONS

RECORD = Path(__file__).parents[1] / "abi" / "python.json"
MODULES = [
    "moekit",
    "moekit.nn",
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


def declarations(operator):
    """What a schema returns, then each of its arguments."""
    arguments, result = str(operator.default._schema).partition("(")[2].split(") -> ")
    return [result, *arguments.split(", ")]


def describe():
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            found[path] = (
                parameters(value)
                if inspect.isfunction(value) or name in ("ExpertParallel", "MoE", "Experts")
                else []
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
    for name, operation in OPERATIONS.items():
        if operation.has_operator:
            found[f"torch.ops.moekit.{name}"] = declarations(getattr(torch.ops.moekit, name))
    found["torch.ops.moekit_products.grouped_mm"] = declarations(
        torch.ops.moekit_products.grouped_mm
    )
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


class Exported(torch.nn.Module):
    """What released.pt2 holds, as moekit 0.1.0 and PyTorch 2.10 exported it with gradients on."""

    def __init__(self):
        super().__init__()
        shapes = (8, 4), (4, 6, 8), (4, 8, 3), (4, 8)
        self.weights = torch.nn.ParameterList(torch.randn(shape) for shape in shapes)

    def forward(self, x):
        router, gate_up, down, bias = self.weights
        logits = x @ router
        ids, weights, plan, rows = moekit.route_permute(x, logits, 2, align=2)
        shared = moekit.combine(moekit.activate(rows, "relu2"), plan, weights)
        y = moekit.expert_ffn(x, ids, weights, gate_up, down, down_bias=bias, shared=shared)
        with torch.no_grad():
            constant = moekit.expert_ffn(x, ids, None, gate_up, down, "geglu")
        return y + constant + moekit.balance_loss(logits, ids)


def test_a_program_exported_by_the_release_runs_forward_and_backward():
    program, model = torch.export.load(RECORD.with_name("released.pt2")).module(), Exported()
    model.load_state_dict(program.state_dict())
    x = torch.randn(5, 8, requires_grad=True)

    def results(module):
        y = module(x)
        return y, torch.autograd.grad(y.square().sum(), [x, *module.parameters()])

    torch.testing.assert_close(results(program), results(model))


def test_a_program_exported_without_gradients_still_has_them():
    model, x = Exported(), torch.randn(5, 8, requires_grad=True)
    model.requires_grad_(False)
    program = torch.export.export(model, (x.detach(),)).module()
    torch.testing.assert_close(*(torch.autograd.grad(m(x).sum(), x) for m in (program, model)))


def test_importing_after_pytorch_is_enough_to_load_one():
    code = "import sys, torch, moekit; torch.export.load(sys.argv[1])"
    subprocess.run([sys.executable, "-c", code, RECORD.with_name("released.pt2")], check=True)


@pytest.mark.parametrize(
    "name", sorted(OPERATIONS.keys() & set(moekit.__all__) - {"layer", "route_backward"})
)
def test_every_option_reaches_its_operation_under_its_own_name(name):
    """As one that is left out counts as None or False, nothing else would notice."""
    function, parameters = getattr(moekit, name), OPERATIONS[name].parameters
    given = {each: torch.empty(1) for each in inspect.signature(function).parameters}
    special = {"plan": moekit.plan(torch.tensor([[0]]), 1), "out": None, "dtype": None}
    adapters = {f"{m}_lora": (torch.empty(1), torch.empty(1), 2.0) for m in ("gate_up", "down")}
    special |= adapters | {"cache": None}
    given |= {each: value for each, value in special.items() if each in given}
    given |= {each: torch.empty(()) for each in given.keys() & {"capacity", "fixed"}}
    module = sys.modules[function.__module__]
    with mock.patch.object(module, "run", side_effect=EOFError) as run, pytest.raises(EOFError):
        function(**given)
    passed = run.call_args.args[1]
    assert passed.keys() <= parameters.keys()
    for each in given.keys() & adapters.keys():
        parts = (each.replace("lora", part) for part in ("a", "b", "lora_scale"))
        given |= dict(zip(parts, given.pop(each), strict=True))
    assert all(passed[each] is given[each] for each in given.keys() - {"plan", "out"})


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
