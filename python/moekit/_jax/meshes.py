"""The types of a call's arrays on a mesh, of which a custom call knows nothing."""

from __future__ import annotations

from collections.abc import Iterable

import jax
from jax.sharding import NamedSharding, PartitionSpec, reshard


def _varying(array: jax.Array) -> frozenset[str]:
    return frozenset(jax.typeof(array).manual_axis_type.varying)


def varying_like(array: jax.Array, others: Iterable[jax.Array]) -> jax.Array:
    """Inside `shard_map`: as differing between devices wherever one of `others` does."""
    for axis in sorted(frozenset().union(*map(_varying, others)) - _varying(array), key=str):
        array = jax.lax.pcast(array, axis, to="varying")
    return array


def _resharded(array: jax.Array, sharding: NamedSharding) -> jax.Array:
    return array if jax.typeof(array).sharding == sharding else reshard(array, sharding)  # type: ignore[no-any-return]


def _replicated(array: jax.Array) -> jax.Array:
    whole = PartitionSpec(*[None] * array.ndim)
    return _resharded(array, jax.typeof(array).sharding.update(spec=whole))


def in_common(arrays: dict[str, jax.Array]) -> dict[str, jax.Array]:
    """Whole over explicit axes, and all varying over the same manual ones. JAX differentiates these
    casts itself, so it sums a replicated matrix's gradient, and shards each like its array."""
    return {name: varying_like(_replicated(a), arrays.values()) for name, a in arrays.items()}


def sharded_like(result: jax.Array, first: jax.Array) -> jax.Array:
    """A result with the tokens' shape gets their sharding back, as the carry of a `scan` must."""
    sharding = jax.typeof(first).sharding
    is_alike = result.shape == first.shape and not sharding.mesh.empty
    return _resharded(result, sharding) if is_alike else result
