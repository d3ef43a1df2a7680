"""What a checkpoint's `quantization_config` says that its tensors' names and types cannot."""

from __future__ import annotations

from typing import Any, TypeAlias

Block: TypeAlias = tuple[int, int]
"""The rows and columns that share an FP8 scale."""
TILE = 128, 128
_METHODS = "fp8", "mxfp4", "compressed-tensors", "modelopt"


def _groups(config: dict[str, Any]) -> list[dict[str, Any]]:
    groups = (config.get("config_groups") or {}).values()
    return [
        group["weights"] for group in groups if isinstance(group, dict) and group.get("weights")
    ]


def _blocks(config: dict[str, Any]) -> set[Block]:
    given = [config.get("weight_block_size"), *(g.get("block_structure") for g in _groups(config))]
    return {(block[0], block[1]) for block in given if block}


def fp8_block(config: dict[str, Any]) -> Block:
    return _blocks(config).pop() if _blocks(config) else TILE


def what_is_unknown(config: dict[str, Any]) -> str | None:
    if (method := config.get("quant_method", "modelopt")) not in _METHODS:
        return f"the method {method!r}"
    for group in _groups(config):
        kind = group.get("type", "int"), group.get("num_bits", 8)
        if kind not in (("int", 4), ("float", 4), ("float", 8)):
            return f"{kind[0]}{kind[1]} weights"
    if config.get("transform_config"):
        return "transformed weights"
    if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        return "sparse weights"
    blocks = sorted(_blocks(config))
    if len(blocks) > 1 or any(columns & (columns - 1) for _, columns in blocks):
        return f"blocks of {' and '.join(f'{rows} x {columns}' for rows, columns in blocks)}"
    return None
