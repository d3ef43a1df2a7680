"""The experts in plain float64 PyTorch, and a comparison that no wrong element passes."""

import torch
from torch.nn.functional import gelu, relu, silu

GATES = {"swiglu": silu, "geglu": gelu, "geglu_tanh": lambda g: gelu(g, approximate="tanh")}
UNGATED = {
    "relu2": lambda g: relu(g).square(),
    "relu": relu,
    "silu": silu,
    "gelu": gelu,
    "gelu_tanh": GATES["geglu_tanh"],
}


def expert(rows, e, gate_up, down, activation="swiglu", gate_up_bias=None, down_bias=None, up=None):
    h = rows @ (gate_up[e] if up is None else torch.cat([gate_up[e], up[e]])).T
    h = h if gate_up_bias is None else h + gate_up_bias[e]
    if activation in GATES:
        h = GATES[activation](h.chunk(2, -1)[0]) * h.chunk(2, -1)[1]
    else:
        h = UNGATED[activation](h)
    return h @ down[e].T + (0 if down_bias is None else down_bias[e])


def expert_ffn(x, ids, weights, down, shared=0, expert_map=None, weights_on_input=False, **experts):
    tokens, slots = x.reshape(-1, x.shape[-1]), ids.reshape(-1, ids.shape[-1])
    if expert_map is not None:
        slots = torch.where(slots < 0, -1, expert_map[slots])
    y, weights = tokens * 0, weights.reshape(slots.shape)
    for e in slots[slots >= 0].unique().tolist():
        token, slot = torch.where(slots == e)
        weight = weights[token, slot, None]
        before, after = (weight, 1) if weights_on_input else (1, weight)
        y = y.index_add(0, token, after * expert(before * tokens[token], e, down=down, **experts))
    return y.reshape(x.shape) + shared


def by_groups(rows, offsets, width, function):
    """`function(rows, e)` for each expert's rows, and zeros for the others."""
    out, bounds = rows.new_zeros(len(rows), width), offsets.tolist()
    for e in range(len(bounds) - 1):
        out[bounds[e] : bounds[e + 1]] = function(rows[bounds[e] : bounds[e + 1]], e)
    return out


def experts(rows, offsets, **options):
    return by_groups(rows, offsets, rows.shape[1], lambda part, e: expert(part, e, **options))


def grouped_mm(rows, matrices, offsets, bias=None):
    return by_groups(
        rows,
        offsets,
        matrices.shape[1],
        lambda part, e: part @ matrices[e].T + (0 if bias is None else bias[e]),
    )


def problem(device, tokens, hidden, width, dtype=torch.float32, gated=True, experts=5, top_k=3):
    """`expert_ffn`'s arguments by name. Some slots are empty, and the last expert gets none."""

    def normal(*shape, scale=1.0):
        return (torch.randn(shape, device=device) * scale).to(dtype)

    tokens, outputs = tokens if isinstance(tokens, tuple) else (tokens,), width * (1 + gated)
    return {
        "x": normal(*tokens, hidden),
        "ids": torch.randint(-1, experts - 1, (*tokens, top_k), device=device),
        "weights": torch.rand(*tokens, top_k, device=device) + 0.25,
        "gate_up": normal(experts, outputs, hidden, scale=hidden**-0.5),
        "down": normal(experts, hidden, width, scale=width**-0.5),
    }


def assert_near(name, got, exact, dtype):
    """Each element is within a few roundings of its own size, its row's and its column's.

    An element is a sum of rounded terms, so where they cancel its error is that of its neighbours:
    in a matrix's gradient, which is a sum of outer products, those in either direction.
    A float32 sum of 2048 terms strays by about their square root in roundings, which only a
    float32 result shows.
    """
    assert got.shape == exact.shape, name
    if not exact.numel():
        return
    got, exact = got.detach().double(), exact.detach()
    rounding = torch.finfo(dtype).eps * (48 if dtype == torch.float32 else 1)
    row = exact.square().mean(-1, keepdim=True).sqrt()
    live = row > 0  # a row that nothing contributes to must be exactly zero
    usual = (row.square().sum() / live.sum().clamp(min=1)).sqrt()
    column = exact.square().mean(-2, keepdim=True).sqrt()
    allowed = rounding * (2 * exact.abs() + 4 * row + (4 * column + usual) * live)
    wrong = ~((got - exact).abs() <= allowed)
    if wrong.any():
        place = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(
            f"{name}: {int(wrong.sum())} elements are wrong; {list(place)} is {got[place]:.6g}, "
            f"not {exact[place]:.6g} within {allowed[place]:.3g}"
        )


def is_float(value):
    return torch.is_tensor(value) and value.is_floating_point()


def differentiate(function, arguments, grad=None, names=None):
    """The result as "y", and the gradients of `names`: by default, of all float arguments."""
    names = names or [name for name, value in arguments.items() if is_float(value)]
    leaves = {name: arguments[name].detach().requires_grad_() for name in names}
    y = function(**arguments | leaves)
    if grad is None:
        grad = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    grads = torch.autograd.grad(y, [*leaves.values()], grad.to(y), materialize_grads=True)
    return {"y": y.detach(), **dict(zip(names, grads, strict=True))}


def widened(arguments):
    return {name: value.double() if is_float(value) else value for name, value in arguments.items()}


def assert_like_float64(ours, reference, arguments, dtype, names=None):
    got = differentiate(ours, arguments, names=names)
    for name, exact in differentiate(reference, widened(arguments), names=names).items():
        assert got[name].dtype == (dtype if name == "y" else arguments[name].dtype), name
        assert_near(name, got[name], exact, min(dtype, got[name].dtype, key=lambda t: t.itemsize))
    return got


SCALES = {"gate_up": 2.0, "down": 0.75}


def adapted(function):
    """It takes each factor as an argument of its own, so that it can be differentiated."""

    def call(**arguments):
        for name, scale in SCALES.items():
            arguments[f"{name}_lora"] = (
                arguments.pop(f"{name}_a"),
                arguments.pop(f"{name}_b"),
                scale,
            )
        return function(**arguments)

    return call
