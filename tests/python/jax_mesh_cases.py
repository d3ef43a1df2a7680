"""Layers on a mesh of CPU devices against one device. JAX counts its devices as it starts, so
test_jax.py runs this in a process of its own."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import moekit

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)

SHAPES = (8, 16), (4, 16), (4, 12, 16), (4, 16, 6)
GIVEN = [np.random.default_rng(0).normal(0, 0.5, shape).astype("float32") for shape in SHAPES]
BY_TOKEN = P("d"), P(), P(), P()


def whole(x, router, gate_up, down):
    return moekit.layer(x, router, gate_up, down, top_k=2)


def in_steps(x, router, gate_up, down):
    _, weights, plan, rows = moekit.route_permute(x, x @ router.T, 2)
    rows = moekit.activate(moekit.grouped_mm(rows, gate_up, plan.offsets))
    return moekit.combine(moekit.grouped_mm(rows, down, plan.offsets), plan, weights)


def scanned(x, *matrices):
    step = jax.checkpoint(lambda x, _: (whole(x, *matrices), None))
    return jax.lax.scan(step, x, length=2)[0]


def results(function, arrays):
    def loss(*arrays):
        y = function(*arrays)
        return jnp.sin(y).sum(), y

    return jax.jit(jax.grad(loss, range(4), has_aux=True))(*arrays)


def check(name, got, expected):
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4, err_msg=name)


def mesh_of(*kinds):
    return jax.make_mesh((2,) * len(kinds), ("d", "e")[: len(kinds)], kinds)


def placed(mesh, specs):
    return [jax.device_put(a, NamedSharding(mesh, s)) for a, s in zip(GIVEN, specs, strict=True)]


def sharded_experts(x, router, gate_up, down):
    """Each device along "e" has half of the experts."""
    local = jnp.arange(4) - 2 * jax.lax.axis_index("e")
    expert_map = jnp.where((local >= 0) & (local < 2), local, -1)
    return jax.lax.psum(moekit.layer(x, router, gate_up, down, 2, expert_map=expert_map), "e")


def main():
    once, twice = results(whole, GIVEN), results(scanned, GIVEN)
    auto, explicit = mesh_of(AxisType.Auto), mesh_of(AxisType.Explicit)
    for function, expected in (whole, once), (in_steps, once), (scanned, twice):
        mapped = jax.shard_map(function, mesh=auto, in_specs=BY_TOKEN, out_specs=P("d"))
        check(f"shard_map of {function.__name__}", results(mapped, GIVEN), expected)
    mapped = jax.shard_map(whole, mesh=auto, in_specs=BY_TOKEN, out_specs=P("d"), check_vma=False)
    check("shard_map without its checks", results(mapped, GIVEN), once)
    check("an automatic mesh", results(whole, placed(auto, BY_TOKEN)), once)
    check("an explicit mesh that is not set", results(whole, placed(explicit, BY_TOKEN)), once)
    with jax.set_mesh(explicit):
        arrays = placed(explicit, (P("d"), P(), P("d"), P(None, "d")))
        grads, y = results(scanned, arrays)
        check("scan on an explicit mesh", (grads, y), twice)
        for result, array in zip((y, *grads), (arrays[0], *arrays), strict=True):
            assert jax.typeof(result).sharding == jax.typeof(array).sharding
        check("steps on an explicit mesh", results(in_steps, placed(explicit, BY_TOKEN)), once)
    square, specs = mesh_of(AxisType.Explicit, AxisType.Explicit), (P("d"), P(), P("e"), P("e"))
    with jax.set_mesh(square):
        mapped = jax.shard_map(sharded_experts, out_specs=P("d"))
        check("tokens and experts sharded", results(mapped, placed(square, specs)), once)
        mapped = jax.shard_map(whole, out_specs=P("d"), axis_names={"d"})
        check("a manual and an explicit axis", results(mapped, placed(square, specs)), once)


if __name__ == "__main__":
    main()
