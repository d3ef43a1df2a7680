"""JAX gets PyTorch's bits, under jit, grad and vmap too."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from test_transforms import DIFFERENTIABLE
from valid_calls import valid_calls

import moekit

jax = pytest.importorskip("jax")
jnp = jax.numpy


def to_jax(tensor):
    tensor = tensor.detach().cpu()
    if tensor.dtype in (torch.bfloat16, torch.float8_e4m3fn):
        return jnp.asarray(tensor.float().numpy(), str(tensor.dtype).removeprefix("torch."))
    return jnp.asarray(tensor.numpy())


def assert_same(results, expected):
    for got, tensor in zip(results, expected, strict=True):
        assert isinstance(got, jax.Array) and got.dtype == to_jax(tensor).dtype
        np.testing.assert_array_equal(np.float64(got), np.float64(to_jax(tensor)), strict=True)


def converted(name, device):
    function, tensors = valid_calls(device)[name]
    return function, tensors, {place: to_jax(tensor) for place, tensor in tensors.items()}


@pytest.mark.parametrize("name", valid_calls("cpu"))
def test_each_operation_alone_under_jit_and_under_vmap(device, jax_device, name):
    function, tensors, arrays = converted(name, device)
    expected = function(**tensors)
    results = function(**arrays)
    assert all(result.device == jax_device for result in results)
    assert_same(results, expected)
    assert_same(jax.jit(function)(**arrays), expected)
    first = next(iter(tensors))
    other = (
        tensors | {first: tensors[first].flip(0)}
        if tensors[first].dtype == torch.float32
        else tensors
    )
    batch = jnp.stack([arrays[first], to_jax(other[first])])
    results = jax.jit(jax.vmap(lambda array: function(**arrays | {first: array})))(batch)
    assert_same([result[0] for result in results], expected)
    assert_same([result[1] for result in results], function(**other))


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradients(device, jax_device, name):
    function, tensors, arrays = converted(name, device)
    leaves = {place: tensors[place].detach().requires_grad_() for place in DIFFERENTIABLE[name]}
    results = [result for result in function(**tensors | leaves) if result.requires_grad]
    grads = [torch.randn_like(result) for result in results]
    expected = torch.autograd.grad(results, [*leaves.values()], grads)
    cotangents = list(map(to_jax, grads))

    def loss(changed):
        floats = [result for result in function(**arrays | changed) if result.dtype == jnp.float32]
        return sum((a * b).sum() for a, b in zip(floats, cotangents, strict=True))

    given = {place: arrays[place] for place in leaves}
    batch = jax.tree.map(lambda array: jnp.stack([array / 2, array]), given)
    for found in (
        jax.grad(loss)(given),
        jax.jit(jax.grad(jax.checkpoint(loss)))(given),
        jax.tree.map(lambda grad: grad[1], jax.jit(jax.vmap(jax.grad(loss)))(batch)),
    ):
        assert_same([found[place] for place in leaves], expected)


def layer(x, router, gate_up, down):
    logits = x @ router
    ids, weights, plan, rows = moekit.route_permute(x, logits, 2, align=8)
    shared = moekit.combine(moekit.experts(rows, plan.offsets, gate_up, down), plan, weights)
    y = moekit.expert_ffn(x, moekit.drop(ids, 8, 100), weights, gate_up, down, shared=shared)
    return (y * y).mean() + moekit.balance_loss(logits, ids)


def weights_of_a_layer(dtype):
    shapes, keys = (
        [(300, 128), (128, 8), (8, 128, 128), (8, 128, 64)],
        jax.random.split(jax.random.key(0), 4),
    )
    return [jax.random.normal(k, s, dtype) / 4 for k, s in zip(keys, shapes, strict=True)]


def test_a_bfloat16_layer_trains_with_numpy_tokens(jax_device):
    x, *parameters = weights_of_a_layer(jnp.bfloat16)
    x = np.asarray(x)

    @jax.jit
    def step(parameters):
        loss, grads = jax.value_and_grad(lambda p: layer(x, *p))(parameters)
        return loss, [p - 0.01 * jnp.sign(grad) for p, grad in zip(parameters, grads, strict=True)]

    first, parameters = step(parameters)
    for _ in range(10):
        last, parameters = step(parameters)
    assert last < 0.7 * first and all(p.dtype == jnp.bfloat16 for p in parameters)
    assert "callback" not in step.lower(parameters).as_text()


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_the_host_does_not_wait(jax_device):
    given, big = weights_of_a_layer(jnp.bfloat16), jnp.ones((16384, 16384), jnp.bfloat16)

    @jax.jit
    def after_long_work(big, x, *others):
        for _ in range(8):
            big = big @ big / 16384
        return jax.grad(layer)(x * big[:300, :128], *others)

    after_long_work(big, *given).block_until_ready()
    result = after_long_work(big, *given)
    assert not result.is_ready()
    assert jnp.isfinite(result).all()


def test_a_plan_passes_through_jit(jax_device):
    plan = jax.jit(partial(moekit.plan, num_experts=2))(jnp.array([[1], [0]]))
    assert jax.jit(moekit.permute)(jnp.array([[1.0], [2.0]]), plan).tolist() == [[2], [1]]


def test_a_symbolic_token_count(jax_device):
    function = jax.jit(lambda x, z: moekit.route_permute(x, z, 2, align=4)[3])
    (tokens,) = jax.export.symbolic_shape("tokens")
    shapes = [jax.ShapeDtypeStruct((tokens, 4), jnp.float32)] * 2
    allowed = [jax.export.DisabledSafetyCheck.custom_call("moekit")]
    platforms = ["cpu" if jax_device.platform == "cpu" else "cuda"]
    exported = jax.export.export(function, platforms=platforms, disabled_checks=allowed)(*shapes)
    x = jnp.eye(5, 4)
    np.testing.assert_array_equal(exported.call(x, x), function(x, x))


def test_fp8_stops_gradients(jax_device):
    def total(x):
        rows = moekit.permute(x, plan, scale_format="float32")
        return moekit.dequantize(*moekit.quantize(x), "float32").sum() + rows[1].sum() + x.sum()

    plan = moekit.plan(jnp.array([[1], [0]]), 2)
    assert jax.grad(total)(jnp.ones((2, 4))).tolist() == [[1] * 4] * 2


def test_derivatives_that_are_lacking_raise():
    logits = jnp.eye(3)
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(moekit.z_loss, (logits,), (logits,))
    with pytest.raises(NotImplementedError, match="no second derivatives"):
        jax.grad(lambda z: jax.grad(moekit.z_loss)(z).sum())(logits)


def test_refusals_name_the_argument_while_tracing():
    z = jnp.zeros((3, 4))
    for error, words, call in [
        (ValueError, "top_k: expected 1 to 4", lambda z: moekit.route(z, 5)),
        (TypeError, "top_k: expected an integer", lambda z: moekit.route(z, z.argmax())),
        (ValueError, r"bias: expected shape \[4\]", lambda z: moekit.route(z, 1, bias=z)),
        (TypeError, "bias: expected an array", lambda z: moekit.route(z, 1, bias=[0] * 4)),
        (TypeError, "ids: expected int32 or int64", lambda z: moekit.plan(z, 4)),
        (TypeError, "x: expected a type that", lambda z: moekit.activate(z.astype("complex64"))),
        (ValueError, r"out: jax\.numpy arrays cannot", lambda z: moekit.activate(z, out=z)),
        (ValueError, "column_major: ", lambda z: moekit.quantize(z, column_major=True)),
    ]:
        with pytest.raises(error, match=f"^{words}"):
            jax.jit(call)(z)


def test_ids_out_of_range_fail_on_the_cpu():
    ids = jax.device_put(jnp.array([[7]]), jax.devices("cpu")[0])
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="ids: expected ids from -1"):
        moekit.plan(ids, 2).counts.block_until_ready()


def test_neither_framework_is_imported_before_its_first_array():
    code = """
import sys, moekit, numpy
moekit.z_loss(numpy.ones(2, "f"))
assert not {"jax", "torch"} & set(sys.modules)
import jax
moekit.z_loss(jax.numpy.ones(2)).block_until_ready()
assert "torch" not in sys.modules
"""
    subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"JAX_PLATFORMS": "cpu"}, check=True
    )


def test_a_mesh_gives_one_devices_results_and_gradients():
    subprocess.run([sys.executable, Path(__file__).with_name("jax_mesh_cases.py")], check=True)
