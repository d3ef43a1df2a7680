"""Autocast, torch.func, second derivatives and unbacked sizes."""

import pytest
import torch
from ffn_reference import differentiate, problem
from torch.nn.functional import linear
from torch.testing import assert_close
from valid_calls import valid_calls

import moekit

EXACTLY = dict(rtol=0, atol=0)
DIFFERENTIABLE = {
    "route": ["logits"],
    "permute": ["x"],
    "route_permute": ["x", "logits"],
    "combine": ["rows", "weights"],
    "combine FP8": ["weights"],
    "activate": ["x", "weights"],
    "grouped_mm": ["rows", "matrices", "bias"],
    "experts": ["rows", "gate_up", "up", "down", "gate_up_bias", "down_bias"],
    "expert_ffn": ["x", "weights", "gate_up", "up", "down", "gate_up_bias", "down_bias", "shared"],
    "expert_ffn FP8": ["x", "weights", "down_bias"],
    "balance_loss": ["logits"],
    "z_loss": ["logits"],
}


def loss_of(function, tensors):
    def loss(changed):
        results = function(**tensors | changed)
        return sum(result.sin().sum() for result in results if result.dtype == torch.float32)

    return loss


def autograd(loss, given):
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in given.items()}
    return dict(zip(leaves, torch.autograd.grad(loss(leaves), [*leaves.values()]), strict=True))


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_torch_func_gives_autograds_gradients(device, name):
    function, tensors = valid_calls(device)[name]
    loss, given = loss_of(function, tensors), {n: tensors[n] for n in DIFFERENTIABLE[name]}
    expected = autograd(loss, given)
    assert_close(torch.func.grad(loss)(given), expected, **EXACTLY)
    value, pull_back = torch.func.vjp(loss, given)
    assert_close(pull_back(torch.ones_like(value))[0], expected, **EXACTLY)
    batch = {n: torch.stack([tensor / 2, tensor]) for n, tensor in given.items()}
    each = torch.func.vmap(torch.func.grad(loss))(batch)
    summed = torch.func.grad(lambda batch: torch.func.vmap(loss)(batch).sum())(batch)
    for grads in each, summed:
        assert_close({n: grad[1] for n, grad in grads.items()}, expected)


@pytest.mark.parametrize("name", [n for n in DIFFERENTIABLE if n != "permute"])
def test_a_second_derivative_raises(name):
    function, tensors = valid_calls("cpu")[name]
    for place in set(DIFFERENTIABLE[name]) - {"shared", *["x"] * (name == "route_permute")}:

        def total(tensor, place=place):
            results = function(**tensors | {place: tensor})
            return sum(r.sum() for r in results if r.dtype == torch.float32)

        with pytest.raises(NotImplementedError, match="no second derivatives"):
            torch.autograd.functional.hvp(total, tensors[place], tensors[place])
        with pytest.raises(NotImplementedError, match="no second derivatives"):
            torch.func.grad(lambda t, f=total: torch.func.grad(f)(t).sum())(tensors[place])
        with pytest.raises(NotImplementedError, match="no forward mode"):
            torch.func.hessian(total)(tensors[place])


def test_permute_is_linear_and_has_every_derivative():
    plan, x = moekit.plan(torch.tensor([[0, 1], [1, -1]]), 2), torch.ones(2, 3)
    cubes = lambda x: moekit.permute(x, plan).pow(3).sum()  # noqa: E731
    assert torch.autograd.functional.hvp(cubes, x, x)[1].tolist() == [[12] * 3, [6] * 3]


def test_a_second_derivative_through_a_group_raises():
    tensors = valid_calls("cpu")["expert_ffn"][1]
    x, weights = tensors["x"].requires_grad_(), tensors["weights"].requires_grad_()
    with moekit.ExpertParallel(None, 4, 2, 16, 6, torch.float32) as ep:
        y = ep.combine(*ep.dispatch(x, tensors["ids"]), weights)
        for grad in torch.autograd.grad(y.sum(), (x, weights), create_graph=True):
            with pytest.raises(NotImplementedError, match="no second derivatives"):
                grad.sum().backward()


def test_a_tangent_through_an_exported_operator_is_refused():
    x = torch.ones(2, 2)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError):
        dual = torch.autograd.forward_ad.make_dual(x, x)
        torch.ops.moekit.activate(dual, "relu", False, None, 1.0, 0.0, None, None, False)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("also_x", [False, True])
def test_fp8_codes_and_scales_get_no_gradient(device, compiled, also_x):
    given = problem(device, 5, 16, 8)
    pairs = {
        name: tuple(map(torch.nn.Parameter, moekit.quantize(given[name], block_rows=128)))
        for name in ("gate_up", "down")
    }
    layer = moekit.expert_ffn
    layer = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    y = layer(**given | pairs | {"x": given["x"].requires_grad_(also_x)})
    assert y.requires_grad == also_x
    if also_x:
        y.sum().backward()
        assert given["x"].grad.any()
    assert all(part.grad is None for pair in pairs.values() for part in pair)


def layer(x, ids, weights, gate_up, down, dense, bias):
    plan = moekit.plan(ids, len(down))
    rows = moekit.experts(moekit.permute(x, plan), plan.offsets, gate_up, down)
    rows = moekit.grouped_mm(rows, gate_up, plan.offsets, bias=bias)
    shared = linear(x, dense) + moekit.combine(rows, plan)
    return moekit.expert_ffn(x, ids, weights, gate_up, down, shared=shared, down_bias=bias)


@pytest.mark.parametrize("how", ["eager", "compiled", "torch.func"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("wide_tokens", [False, True])
def test_autocast_rounds_as_for_linear(device, how, dtype, wide_tokens):
    given = problem(device, 12, 16, 8)
    given |= dict(dense=torch.randn(16, 16, device=device), bias=torch.randn(5, 16, device=device))
    given["x"] = given["x"] if wide_tokens else given["x"].to(dtype)
    rounded = {name: given[name].to(dtype) for name in given.keys() - {"ids", "weights"}}
    expected = differentiate(layer, given | rounded)
    function = torch.autocast(device, dtype)(layer)
    if how == "torch.func":
        y, pull_back = torch.func.vjp(
            lambda down: function(**given | {"down": down}), given["down"]
        )
        grad = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
        got = {"y": y, "down": pull_back(grad.to(y))[0]}
    else:
        if how == "compiled":
            function = torch.autocast(device, dtype)(
                torch.compile(layer, fullgraph=True, backend="aot_eager")
            )
        got = differentiate(function, given)
    assert_close(got.pop("y"), expected["y"], **EXACTLY)
    for name, grad in got.items():  # where a tensor is used twice, the sum is not rounded
        assert grad.dtype == given[name].dtype
        steps = 2 * torch.finfo(dtype).eps
        assert_close(grad.float(), expected[name].float(), rtol=0, atol=steps * grad.abs().max())


def test_autocast_reaches_an_exported_program_and_spares_out(device):
    class Layer(torch.nn.Module):
        forward = staticmethod(lambda *arguments: moekit.expert_ffn(*arguments))

    given = tuple(problem(device, 4, 16, 8).values())
    program, wide = torch.export.export(Layer(), given).module(), moekit.expert_ffn(*given)
    with torch.autocast(device, torch.bfloat16):
        assert_close(program(*given), moekit.expert_ffn(*given), **EXACTLY)
        assert program(*given).dtype == torch.bfloat16
        assert_close(moekit.expert_ffn(*given, out=torch.empty_like(wide)), wide, **EXACTLY)


@pytest.mark.parametrize("group_dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("deferred", [False, True])
def test_autocast_between_a_groups_calls(device, group_dtype, deferred):
    given = problem(device, (2, 3), 16, 8)
    given["x"] = given["x"].bfloat16().float()
    ep = moekit.ExpertParallel(None, 5, 3, 16, 6, group_dtype, device=device)

    def sharded(x, ids, weights, gate_up, down):
        rows, handle = ep.dispatch(x, ids)
        rows = moekit.experts(rows, handle.offsets, gate_up, down)
        return (
            ep.start_combine(rows, handle, weights).wait()
            if deferred
            else ep.combine(rows, handle, weights)
        )

    autocast = torch.autocast(device, torch.bfloat16)
    got, expected = (differentiate(autocast(f), given) for f in (sharded, moekit.expert_ffn))
    assert_close(got["y"], expected["y"], **EXACTLY)
    assert_close(got, expected, rtol=0.05, atol=0.05)


@pytest.mark.parametrize("options", [{}, dict(align=4), dict(align=4, capacity=3)], ids=str)
def test_compiles_with_an_unbacked_token_count(device, options):
    def function(x, router, gate_up, down):
        logits = x @ router
        ids, weights, plan, rows = moekit.route_permute(x, logits, 2, **options)
        rows = moekit.experts(rows, plan.offsets, gate_up, down)
        shared = moekit.combine(
            rows + moekit.permute(x, moekit.plan(ids, 5, **options)), plan, weights
        )
        y = moekit.expert_ffn(x, ids, weights, gate_up, down, shared=shared)
        return (
            y + moekit.balance_loss(logits, ids) + moekit.dequantize(*moekit.quantize(x), x.dtype)
        )

    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    for tokens in 7, 1, 20:
        given = problem(device, tokens, 16, 8)
        leaves = [given["x"], torch.randn(16, 5, device=device), given["gate_up"], given["down"]]
        leaves = [leaf.requires_grad_() for leaf in leaves]
        torch._dynamo.decorators.mark_unbacked(leaves[0], 0)
        with torch.compiler.set_stance("default" if tokens == 7 else "fail_on_recompile"):
            results = [f(*leaves) for f in (compiled, function)]
        assert_close(*([y, *torch.autograd.grad(y.sum(), leaves)] for y in results))


def test_torch_func_reaches_exported_and_compiled_programs():
    class Loss(torch.nn.Module):
        def forward(self, *arguments):
            return moekit.expert_ffn(*arguments).sin().sum()

    given = tuple(problem("cpu", 4, 16, 8).values())
    program, expected = torch.export.export(Loss(), given).module(), torch.func.grad(Loss())(*given)
    assert_close(torch.func.grad(program)(*given), expected, **EXACTLY)
    compiled = torch.compile(torch.func.grad(Loss()), fullgraph=True, backend="aot_eager")
    assert_close(compiled(*given), expected)
    with pytest.raises(NotImplementedError, match="no forward mode"):
        torch.func.jvp(lambda x: program(x, *given[1:]), given[:1], given[:1])
