"""`moekit.load`. PyTorch and transformers are imported only when it runs."""

from __future__ import annotations

import os
from typing import Any

from moekit._core.formats import QUANTIZABLE
from moekit._ops.weights import Format
from moekit._transformers.api import patch


def load(
    name_or_folder: str | os.PathLike[str], quantize: Format | None = None, **options: Any
) -> Any:
    """A patched transformers language model, whose quantised experts stay as they are stored.

    Other quantised layers are expanded. `quantize` packs experts that are floats as they are read,
    as `quantize_weights` does. `options` are those of `from_pretrained`.
    """
    if quantize is not None and quantize not in QUANTIZABLE:
        names = ", ".join(map(repr, QUANTIZABLE))
        raise ValueError(f"quantize: expected None or one of {names}, got {quantize!r}")
    from moekit._checkpoints import loading

    options.setdefault("use_kernels", False)  # a hub kernel may replace a whole MoE block
    loaded = loading.load(os.fspath(name_or_folder), quantize, options)
    patch(loaded[0] if options.get("output_loading_info") else loaded)
    return loaded
