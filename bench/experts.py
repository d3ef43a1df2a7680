"""Times expert_ffn on the GPU, beside moekit's separate steps around torch._grouped_mm.

By default it prints a table of models and token counts. With --forms, it runs one size in the types
and layouts that are harder to run, and with --formats, quantised weights beside bfloat16.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import moekit
from moekit._cli.bench.timing import microseconds
from moekit._torch.products import grouped_product

MODELS = {  # experts, top_k, hidden, width
    "qwen3": (128, 8, 2048, 768),
    "mixtral": (8, 2, 4096, 14336),
    "gpt-oss": (128, 4, 2880, 2880),
    "qwen3-next": (512, 10, 2048, 512),
}


def random(*shape: int, scale: float = 1.0) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_(0, scale)


def make_matrices(experts: int, hidden: int, width: int) -> list[Tensor]:
    return [
        random(experts, 2 * width, hidden, scale=hidden**-0.5),
        random(experts, hidden, width, scale=width**-0.5),
    ]


def make_tokens(tokens: int, experts: int, top_k: int, hidden: int) -> list[Tensor]:
    return [random(tokens, hidden), *moekit.route(random(tokens, experts).float(), top_k)]


def steps(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    gate_up, down = (m.clone() if m.data_ptr() % 16 else m for m in (gate_up, down))
    plan = moekit.plan(ids, len(down))
    rows = moekit.activate(grouped_product(moekit.permute(x, plan), gate_up.mT, plan.ends))
    return moekit.combine(grouped_product(rows, down.mT, plan.ends), plan, weights)


def train(layer: Callable[..., Tensor], x: Tensor, ids: Tensor, *others: Tensor) -> object:
    leaves = [each.detach().requires_grad_() for each in (x, *others)]
    return torch.autograd.grad(layer(leaves[0], ids, *leaves[1:]), leaves, x)


def check(inputs: list[Tensor]) -> None:
    got, expected = moekit.expert_ffn(*inputs).float(), steps(*inputs).float()
    assert ((got - expected).norm(dim=-1) <= 0.01 * expected.norm(dim=-1)).all()


def time_model(model: str, counts: list[int], backward: bool) -> None:
    experts, top_k, hidden, width = MODELS[model]
    matrices = make_matrices(experts, hidden, width)
    for tokens in counts:
        sets = [make_tokens(tokens, experts, top_k, hidden) + matrices for _ in range(8)]
        check(sets[0])

        def run(layer: Callable[..., Tensor], inputs: list[Tensor]) -> None:
            train(layer, *inputs) if backward else layer(*inputs)

        layers = {"moekit": moekit.expert_ffn, "steps": steps}
        calls = {name: [partial(run, f, each) for each in sets] for name, f in layers.items()}
        ours, theirs = microseconds("cuda", calls).values()
        print(f"{model:12}{tokens:7}{ours:10.1f}{theirs:10.1f}{theirs / ours:7.2f}x", flush=True)


def eager_microseconds(call: Callable[[], object]) -> float:
    """Not from a graph, which PyTorch's float32 product cannot be captured in."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    for event in (start, end):
        for _ in range(20):
            call()
        event.record()
    end.synchronize()
    return start.elapsed_time(end) * 1000 / 20


def shifted(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.numel() + 4)[4:].view_as(tensor).copy_(tensor)


def time_formats(model: str, counts: list[int], backward: bool) -> None:
    """With exact tokens, unless a name says otherwise. The matrices get no gradients."""
    experts, top_k, hidden, width = MODELS[model]
    plain, odd = (make_matrices(experts, hidden, each) for each in (width, width + 8))
    fp8 = [moekit.quantize_weights(m, "fp8") for m in plain]

    def layer(matrices: list[Any], **options: bool) -> Callable[..., Tensor]:
        return partial(moekit.expert_ffn, gate_up=matrices[0], down=matrices[1], **options)

    def packed(matrices: list[Tensor], *form: Any) -> list[Any]:
        return [moekit.quantize_weights(m, *form) for m in matrices]

    layers = {
        "bfloat16": layer(plain),
        "fp8, quantize_tokens": layer(fp8, quantize_tokens=True),
        "fp8": layer(fp8),
        "fp8 by row": layer(packed(plain, "fp8", "row")),
        "fp8, only gate_up": layer([fp8[0], plain[1]]),
        "fp8, transposed": layer(
            packed([m.mT.contiguous() for m in plain], "fp8"), transposed=True
        ),
        f"fp8, width {width + 8}": layer(packed(odd, "fp8")),
        "mxfp4": layer(packed(plain, "mxfp4")),
        "nvfp4": layer(packed(plain, "nvfp4")),
        "int4": layer(packed(plain, "int4")),
        "int4, groups of 128": layer(packed(plain, "int4", 128)),
        **{name: layer(packed(plain, name)) for name in ("q4_k", "q6_k", "q8_0")},
    }
    if backward:
        layers = {name: partial(train, f) for name, f in layers.items()}
    for tokens in counts:
        sets = [make_tokens(tokens, experts, top_k, hidden) for _ in range(8)]
        calls = {name: [partial(f, *each) for each in sets] for name, f in layers.items()}
        times = microseconds("cuda", calls)
        for name, time in times.items():
            print(f"{model:12}{tokens:7}  {name:22}{time:10.1f}{time / times['bfloat16']:7.2f}")


def time_forms(model: str, tokens: int) -> None:
    experts, top_k, hidden, width = MODELS[model]
    x, *routes = make_tokens(tokens, experts, top_k, hidden)
    matrices = make_matrices(experts, hidden, width)
    forms = {
        "aligned bfloat16": lambda: [x, *matrices],
        "transposed": lambda: [x, *(m.mT.contiguous().mT for m in matrices)],
        "tokens 8 bytes off": lambda: [shifted(x), *matrices],
        "weights 8 bytes off": lambda: [x, *map(shifted, matrices)],
        f"width {width + 4}": lambda: [x, *make_matrices(experts, hidden, width + 4)],
        "float32": lambda: [each.float() for each in (x, *matrices)],
    }
    for name, make in forms.items():
        first, *rest = make()
        inputs = [first, *routes, *rest]
        check(inputs)
        ours, theirs = (eager_microseconds(partial(f, *inputs)) for f in (moekit.expert_ffn, steps))
        print(f"{name:20}{ours:10.1f}{theirs:10.1f}{theirs / ours:7.2f}x", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 128, 4096, 16384])
    parser.add_argument("--backward", action="store_true", help="time both passes together")
    parser.add_argument("--forms", action="store_true", help="the first model at the last count")
    parser.add_argument(
        "--formats", action="store_true", help="times, and their share of bfloat16's"
    )
    chosen = parser.parse_args()
    torch.manual_seed(0)
    beside = "over bfloat16's" if chosen.formats else "of the steps"
    print(f"microseconds of moekit, and {beside}, on {torch.cuda.get_device_name()}")
    if chosen.forms:
        time_forms(chosen.models[0], chosen.tokens[-1])
    elif chosen.formats:
        for name in chosen.models:
            time_formats(name, chosen.tokens, chosen.backward)
    else:
        for name in chosen.models:
            time_model(name, chosen.tokens, chosen.backward)
