"""moekit in a transformers model. PyTorch and transformers are imported only when these run."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from moekit._core.types import Array

Model = TypeVar("Model")


def patch(model: Model) -> Model:
    """Makes a transformers MoE model, or a part of one, use moekit. Works in place.

    Experts get the implementation "moekit". Routers of the families that moekit knows are replaced
    too, and the others are left alone. Parameters and saved checkpoints do not change.
    """
    from moekit._transformers import model as patching

    patching.patch(model)
    return model


def unpatch(model: Model) -> Model:
    """Undoes `patch`."""
    from moekit._transformers import model as patching

    patching.unpatch(model)
    return model


def record(model: Any) -> AbstractContextManager[dict[str, Array]]:
    """Collects a patched model's ids: on leaving, each router's name maps to [batch, position, k].

    Consecutive passes, such as the steps of `generate`, are joined along the positions.
    """
    from moekit._transformers import replay as replaying

    return replaying.record(model)


def replay(model: Any, routes: Mapping[str, Array]) -> AbstractContextManager[None]:
    """Forces recorded ids on a patched model. The weights, and their gradients, are its own.

    Each pass takes the next positions, starting over after the last. With activation
    checkpointing, run the backward pass inside the block too.
    """
    from moekit._transformers import replay as replaying

    return replaying.replay(model, routes)
