"""`moekit.load`. PyTorch and transformers are imported only when it runs."""

from __future__ import annotations

import os
from functools import partial
from typing import Any, Literal

from moekit._core.formats import QUANTIZABLE
from moekit._ops.weights import Format
from moekit._transformers.api import patch


def load(
    name_or_folder: str | os.PathLike[str],
    quantize: Format | None = None,
    *,
    group: int | Literal["row", "tensor"] | None = None,
    zero_points: bool = False,
    quantize_tokens: bool = False,
    batch_invariant: bool = False,
    expand_others: bool | None = None,
    expert_memory: int | str | None = None,
    **options: Any,
) -> Any:
    """A patched transformers model, whose quantised experts stay as they are stored.

    It has the class that the checkpoint names. A GGUF file is given by its path, or as `gguf_file`.
    `quantize`, `group` and `zero_points` round the experts as they are read, as `quantize_weights`
    does. The other two are `patch`'s, and `options` are those of `from_pretrained`. A tensor that
    is missing raises ValueError.

    Other quantised linear layers are frozen, and stay packed except on a GPU that has room for
    their floats, which are faster there. `expand_others=True` gives floats that train; False, none.

    With `device_map="auto"`, experts that do not fit the GPU stay in host memory, frozen, behind an
    `ExpertCache` of what is free. `expert_memory` asks for such a cache, of that size.
    """
    if quantize is not None and quantize not in QUANTIZABLE:
        names = ", ".join(map(repr, QUANTIZABLE))
        raise ValueError(f"quantize: expected None or one of {names}, got {quantize!r}")
    if quantize is None and (group is not None or zero_points):
        raise ValueError("quantize: expected a format with group or zero_points, got None")
    from moekit._checkpoints import fitting, loading, packing

    options.setdefault("use_kernels", False)  # a hub kernel may replace a whole MoE block
    options["expand_others"] = expand_others
    rounding = packing.Rounding(quantize, group, zero_points) if quantize else None
    read = partial(loading.load, os.fspath(name_or_folder), rounding)
    model, report = fitting.load(read, expert_memory, options)
    if expand_others is None:
        fitting.expand_slower_layers(model, options.get("max_memory"))
    patch(model, batch_invariant, quantize_tokens)
    return (model, report) if options.get("output_loading_info") else model
