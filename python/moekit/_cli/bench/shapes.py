"""What can be measured. Imports nothing heavy, so that `--help` is quick."""

from __future__ import annotations

from typing import NamedTuple

OPERATIONS = (
    "route",
    "plan",
    "permute",
    "route_permute",
    "activate",
    "combine",
    "route_backward",
    "combine_backward",
    "quantize",
    "dequantize",
    "expert_ffn",
)
WEIGHTS = {
    **dict.fromkeys(("bfloat16", "transposed", "fp8"), 8),
    **dict.fromkeys(("mxfp4", "nvfp4", "int4", "q8_0"), 32),
    **dict.fromkeys(("q4_k", "q6_k"), 256),
}
"""With what a row's length must be a multiple of. PyTorch's products take 16-byte pieces."""


class Preset(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    expert_width: int
    sigmoid: bool = False  # with a selection bias; otherwise softmax
    groups: int = 1
    top_groups: int = 1


PRESETS = {
    "mixtral": Preset(8, 2, 4096, 14336),
    "qwen3": Preset(128, 8, 2048, 768),
    "qwen3-next": Preset(512, 10, 2048, 512),
    "gpt-oss": Preset(128, 4, 2880, 2880),
    "gpt-oss-20b": Preset(32, 4, 2880, 2880),
    "deepseek-v3": Preset(256, 8, 7168, 2048, True, 8, 4),
    "kimi-k2": Preset(384, 8, 7168, 2048, True),
}
