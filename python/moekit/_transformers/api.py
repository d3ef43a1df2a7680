"""moekit in a transformers model. PyTorch and transformers are imported only when these run."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from moekit._core.types import Array
from moekit._transformers.registration import register

Model = TypeVar("Model")


def patch(model: Model, batch_invariant: bool = False, quantize_tokens: bool = False) -> Model:
    """Makes a transformers MoE model, or a part of one, use moekit. Works in place.

    Parameters, configs and saved checkpoints do not change. `describe` says what was replaced.
    With `batch_invariant`, an MoE block gives a token the same bits alone and among any others.
    `quantize_tokens` is `expert_ffn`'s, and matters only to quantised experts and linear layers.
    """
    register()
    from moekit._transformers import model as patching

    patching.patch(model, bool(batch_invariant), bool(quantize_tokens))
    return model


def unpatch(model: Model) -> Model:
    """Gives the model its own code again. Packed experts have none, and are refused."""
    from moekit._transformers import model as patching

    patching.unpatch(model)
    return model


def merge_packed(model: Any) -> tuple[Any, float]:
    """PEFT's `merge_and_unload`, but that packed experts are rounded back to their format.

    That can erase an adapter. So it returns the model, and how much of the change to the experts'
    weights was kept: 1 - |error| / |change|, or 0 if the error is the larger.
    """
    from moekit._transformers.adapters import merging

    return merging.merge_packed(model)


def describe(model: Any) -> str:
    """A table of the model's MoE layers: what moekit runs in each, and why not more."""
    from moekit._transformers import description

    return description.describe(model)


def record(model: Any) -> AbstractContextManager[dict[str, Array]]:
    """Collects a patched model's ids: on leaving, each router's name maps to [batch, position, k].

    For `generate`, in any mode, the rows are those of the sequences that it returns, without their
    last tokens. Passes over other sequences follow along the positions. The ids keep their tokens
    when they are copied, moved, sliced, joined or saved.
    """
    from moekit._transformers.routes import recording

    return recording.record(model)


def replay(
    model: Any,
    routes: Mapping[str, Array],
    *,
    input_ids: Array | None = None,
    attention_mask: Array | None = None,
) -> AbstractContextManager[None]:
    """Forces recorded ids on a patched model. The weights, and their gradients, are its own.

    Each sequence gets the ids that it was recorded with, wherever it now lies in a padded or packed
    batch, and one that was not recorded raises ValueError. `input_ids` and `attention_mask` state
    whose the ids are, as for ids from a server. Without them, those serve one batch, by row and
    position.
    """
    from moekit._transformers.routes import replaying

    return replaying.replay(model, routes, input_ids, attention_mask)
