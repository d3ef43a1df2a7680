"""What a checkpoint's `quantization_config` says that its tensors' names and types cannot."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, TypeAlias

Block: TypeAlias = tuple[int, int]
"""The rows and columns that share a scale."""
TILE = 128, 128

# Each method's setting that names a layout, and the values that are known. The first is implied.
_LAYOUTS = {
    "gptq": (("checkpoint_format", "format"), ("gptq", "gptq_v2")),
    "awq": (("version", "format"), ("gemm",)),
    "auto-round": (
        ("packing_format",),
        (
            "auto_round:auto_gptq",
            "auto_round:auto_awq",
            "auto_round:gptqmodel",
            "auto_round:llm_compressor",
            "auto_round:fp8",
            "auto_round",
        ),
    ),
}
_METHODS = (
    "fp8",
    "mxfp8",
    "mxfp4",
    "w4afp8",
    "compressed-tensors",
    "modelopt",
    "quark",
    "moekit",
    *_LAYOUTS,
)
_OF_ACTIVATIONS = "input_activations", "output_activations", "input_tensors", "output_tensors"


def _values(config: Any, *keys: str) -> Iterator[Any]:
    """At any depth, since each method has its own way to set layers apart."""
    for key, value in config.items() if isinstance(config, dict) else ():
        if key in keys and value is not None:
            yield value
        elif key not in (*_OF_ACTIVATIONS, "kv_cache_scheme"):
            yield from _values(value, *keys)


def _block(key: str, given: Any) -> Block:
    is_pair = isinstance(given, (list, tuple)) and len(given) == 2
    if not (is_pair and all(isinstance(size, int) and size > 0 for size in given)):
        raise ValueError(f"quantization_config: expected two positive sizes as {key}, got {given}")
    return given[0], given[1]


def _is_named(module: str, target: str) -> bool:
    return bool(re.match(target[3:], module)) if target.startswith("re:") else target == module


class Scheme:
    def __init__(self, config: dict[str, Any]) -> None:
        self.config = config
        self.method = str(config.get("quant_method", "modelopt")).lower()
        keys, known = _LAYOUTS.get(self.method, ((), ("",)))
        self.layout = next((str(config[k]).lower() for k in keys if config.get(k)), known[0])
        self._is_known_layout = self.layout in known
        groups = (config.get("config_groups") or {}).values()
        self._groups = [g for g in groups if isinstance(g, dict) and g.get("weights")]
        self.blocks = {
            _block(key, given)
            for key in ("weight_block_size", "block_structure", "block_size")
            for given in _values(config, key)
        }
        sizes = _values(config, "group_size", "q_group_size")
        self.groups = {(1, size) for size in sizes if isinstance(size, int) and size > 0}

    @property
    def lowers_zero_points(self) -> bool:
        """GPTQ's first layout stores each one less than it is."""
        return self.layout in ("gptq", "auto_round:auto_gptq")

    def settings(self, module: str, kind: str) -> list[dict[str, Any]]:
        """compressed-tensors' settings for "int" or "float" weights that may be `module`'s."""
        groups = [g for g in self._groups if g["weights"].get("type", "int") == kind]
        named = [g for g in groups if any(_is_named(module, t) for t in g.get("targets", ()))]
        by_class = [g for g in groups if "Linear" in g.get("targets", ())]
        return [group["weights"] for group in named or by_class or groups]

    def what_is_unknown(self) -> str | None:
        config = self.config
        if self.method not in _METHODS:
            return f"the method {self.method!r}"
        if not self._is_known_layout:
            return f"{self.method}'s layout {self.layout!r}"
        if "quant_method" not in config and "bits" in config:
            return "MLX's layout"
        algorithms = [each.get("name") for each in config.get("algo_config") or ()]
        is_rotated = config.get("rotation") or config.get("rotation_config")
        if config.get("transform_config") or is_rotated or {"rotation", "quarot"} & {*algorithms}:
            return "transformed weights"
        if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
            return "sparse weights"
        for weight in _values(config, "weight") if self.method == "quark" else ():
            kind = weight.get("dtype") if isinstance(weight, dict) else "twice quantised"
            if kind not in ("fp4", "fp8_e4m3"):
                return f"Quark's {kind} weights"
        return None
