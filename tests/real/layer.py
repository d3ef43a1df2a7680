"""One layer of a real model on real text, forward and backward, against float64.

    python tests/real/layer.py save MODEL FILE     needs transformers; runs on the CPU
    python tests/real/layer.py check FILE          on the GPU if there is one

Real hidden states have outliers and real routes are uneven, which random inputs are not.
"""

import argparse
import re
import sys
from pathlib import Path

import torch

EXPERTS, TOKENS = 12, 1024
TEXT = Path(__file__).parents[2] / "LICENSE"
# Each result passes through up to four roundings to bfloat16, each by up to half its epsilon.
TOLERANCE = 4 * torch.finfo(torch.bfloat16).eps / 2


def save(name, file):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    layers = [module for module in model.modules() if hasattr(module, "gate_up_proj")]

    def keep(experts, inputs):
        x, ids, weights = inputs
        saved = {
            "x": x,
            "ids": ids.where(ids < EXPERTS, -1),
            "weights": weights.float(),
            "gate_up": experts.gate_up_proj[:EXPERTS],
            "down": experts.down_proj[:EXPERTS],
        }
        torch.save({key: value.detach().clone() for key, value in saved.items()}, file)
        sys.exit()

    layers[len(layers) // 2].register_forward_pre_hook(keep)
    text = " ".join(TEXT.read_text().split())
    with torch.no_grad():
        model(AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[:, :TOKENS])


def plain(x, ids, weights, gate_up, down):
    y = 0
    for expert, (first, second) in enumerate(zip(gate_up, down, strict=True)):
        gate, up = (x @ first.T).chunk(2, -1)
        share = (weights * (ids == expert)).sum(1, keepdim=True)
        y = y + share * ((torch.nn.functional.silu(gate) * up) @ second.T)
    return y.to(x.dtype)


def results(function, ids, values, grad):
    leaves = [value.detach().requires_grad_() for value in values]
    y = function(leaves[0], ids, *leaves[1:])
    return [y, *torch.autograd.grad(y, leaves, grad.to(y.dtype))]


def worst_row(got, expected):
    """A row whose terms cancel is held to the typical row's size."""
    sizes = expected.norm(dim=-1)
    errors = (got - expected).norm(dim=-1) / sizes.clamp(min=sizes[sizes > 0].median())
    return errors.nan_to_num(1).max()


def check(file):
    import moekit

    device = "cuda" if torch.cuda.is_available() else "cpu"
    saved = torch.load(file, map_location=device)
    ids, names = saved.pop("ids"), ["y", *(f"grad {name}" for name in saved)]
    torch.manual_seed(0)
    grad = torch.randn_like(saved["x"])
    with torch.profiler.profile() as profile:
        ours = results(moekit.expert_ffn, ids, saved.values(), grad)
    exact = results(plain, ids, [value.double() for value in saved.values()], grad)
    stock = results(plain, ids, saved.values(), grad)
    print("rows of each expert:", ids[ids >= 0].bincount().tolist())
    kernels = {event.name for event in profile.events() if event.device_type.name == "CUDA"}
    print("kernels:", sorted({re.sub(r"void |[<(].*", "", name) for name in kernels}))
    worst = 0
    for name, got, theirs, expected in zip(names, ours, stock, exact, strict=True):
        error = worst_row(got, expected)
        print(f"{name}: {error:.2%} off at worst; plain PyTorch {worst_row(theirs, expected):.2%}")
        worst = max(worst, error)
    sys.exit(0 if worst <= TOLERANCE else f"expected at most {TOLERANCE:.2%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["save", "check"])
    parser.add_argument("arguments", nargs="+")
    chosen = parser.parse_args()
    {"save": save, "check": check}[chosen.action](*chosen.arguments)
