"""Finding the tensors that make up each quantised matrix, however a checkpoint names them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moekit._checkpoints import schemes
from moekit._checkpoints.files import Stored
from moekit._core.formats import whole_if_it_fits
from moekit._ops.weights import Format, QuantizedWeights

# What follows the name that the matrix would have as floats: for the codes, and for their scales.
_NAMINGS = (
    ("_blocks", "_scales"),  # gpt-oss
    ("_packed", "_scale"),  # compressed-tensors' 4-bit formats
    ("", "_scale_inv"),  # block FP8
    ("", "_scale"),  # compressed-tensors' FP8, and ModelOpt
)
_MORE = {"_scale_2": "global", "_global_scale": "inverse_global", "_zero_point": "zero_points"}
_CODES = "F8_E4M3", "U8", "I8", "I32"
# These are for the inputs, which stay exact here, or repeat what the shapes say.
_UNUSED = (
    "input_scale",
    "input_global_scale",
    "input_zero_point",
    "activation_scale",
    "weight_shape",
)


@dataclass(frozen=True)
class Matrix:
    """One matrix [N, K], or a stack [E, N, K]."""

    format: Format
    tensors: dict[str, Stored]
    block: schemes.Block

    @property
    def name(self) -> str:
        return self.tensors["codes"].name

    @property
    def is_in_blocks(self) -> bool:
        """As in gpt-oss: [E, N, K/32, 16], even where the model's parameter is transposed."""
        return self.name.endswith("_blocks")

    @property
    def is_stack(self) -> bool:
        return len(self.tensors["codes"].shape) - self.is_in_blocks > 2

    @property
    def signature(self) -> dict[str, Any]:
        return {role: (stored.shape, stored.dtype) for role, stored in self.tensors.items()}

    def _scales(self, scales: Tensor, experts: int, rows: int) -> Tensor:
        if scales.ndim < 2 + self.is_stack:  # for the matrix, or for each row
            scales = scales.reshape(experts, -1, 1)
        scales = scales if scales.ndim == 3 else scales[None]
        if self.format != "fp8":
            return scales
        height = self.block[0]
        if self.block != schemes.TILE and scales.shape[1] == -(-rows // height):
            scales = scales.view(torch.uint8) if scales.element_size() == 1 else scales
            scales = scales.repeat_interleave(height, 1)[:, :rows]
        return scales.float() if scales.element_size() == 2 else scales

    def get(self, meta: bool = False) -> QuantizedWeights:
        parts = {role: stored.get(meta) for role, stored in self.tensors.items()}
        codes = parts["codes"].view(torch.uint8)
        codes = codes.flatten(-2) if self.is_in_blocks else codes
        codes = codes if self.is_stack else codes[None]
        experts, rows = codes.shape[:2]
        global_scales = zero_points = None
        if "global" in parts or "inverse_global" in parts:
            given = parts["global"] if "global" in parts else 1 / parts["inverse_global"].float()
            global_scales = given.float().reshape(experts, -1)
        if "zero_points" in parts and self.format == "int4":  # float formats are symmetric
            zero_points = _zero_points(parts["zero_points"], experts, rows)
        scales = self._scales(parts["scales"], experts, rows)
        halves = whole_if_it_fits(codes, scales)  # a file's tiles are those of its tensor
        return QuantizedWeights(self.format, codes, scales, global_scales, zero_points, halves)

    def check(self) -> QuantizedWeights:
        """The weights as meta tensors, once the library has accepted their shapes and types."""
        try:
            weights = self.get(meta=True)
            weights.dequantize()
        except (RuntimeError, TypeError, ValueError) as error:
            scales = self.tensors["scales"]
            raise ValueError(
                f"{scales.name}: {list(scales.shape)} in {scales.dtype} does not fit "
                f"{self.name} as {self.format} ({error})"
            ) from error
        return weights

    def expand(self, dtype: torch.dtype) -> Any:
        matrices = self.get().dequantize(dtype)
        return matrices if self.is_stack else matrices[0]


def _zero_points(stored: Tensor, experts: int, rows: int) -> Tensor:
    """compressed-tensors has signed ones, or packs eight rows' nibbles into an int32."""
    words = stored.reshape(experts, -1, 1, stored.shape[-1])
    if stored.dtype != torch.int32:
        return (words[:, :, 0] + 8).to(torch.uint8)
    nibbles = words >> torch.arange(0, 32, 4, device=stored.device)[:, None] & 15
    return nibbles.flatten(1, 2)[:, :rows].to(torch.uint8)


def _format_of(codes: Stored, scales: Stored) -> Format:
    if codes.dtype in ("F8_E4M3", "I32"):
        return "fp8" if codes.dtype == "F8_E4M3" else "int4"
    return "nvfp4" if scales.dtype == "F8_E4M3" else "mxfp4"


def _scales_of(name: str, tensors: dict[str, Stored]) -> tuple[str, str] | None:
    """The matrix's plain name and that of its scales, if `name` holds codes."""
    if tensors[name].dtype not in _CODES or len(tensors[name].shape) < 2:
        return None
    for of_codes, of_scales in _NAMINGS:
        plain = name.removesuffix(of_codes)
        if name.endswith(of_codes) and plain + of_scales in tensors:
            return plain, plain + of_scales
    beside = name.removesuffix("weight") + "scale"  # DeepSeek-V4
    return (name, beside) if beside in tensors else None


def _looks_quantized(stored: Stored) -> bool:
    """Not by a byte type alone, which masks have too."""
    if stored.dtype in ("U8", "I8", "I32"):
        return stored.name.endswith(("weight", "proj", "_packed", "_blocks"))
    return stored.dtype.startswith(("F8", "F6", "F4"))


def _refuse(name: str, what: str) -> ValueError:
    return ValueError(
        f"{name}: expected floats, or FP8, MXFP4, NVFP4 or INT4 with their scales, got {what}"
    )


def find_matrices(
    tensors: dict[str, Stored], config: dict[str, Any]
) -> tuple[dict[str, Matrix], dict[str, Stored]]:
    """The quantised matrices by their plain names, and the other tensors."""
    if unknown := schemes.what_is_unknown(config):
        example = next((n for n, stored in tensors.items() if _looks_quantized(stored)), None)
        raise _refuse(example or "quantization_config", unknown)
    matrices, others, block = {}, dict(tensors), schemes.fp8_block(config)
    for name in tensors:
        if name not in others or not (found := _scales_of(name, others)):
            continue
        plain, scales = found
        parts = {"codes": others.pop(name), "scales": others.pop(scales)}
        parts |= {
            role: others.pop(plain + end) for end, role in _MORE.items() if plain + end in others
        }
        matrices[plain] = Matrix(_format_of(parts["codes"], parts["scales"]), parts, block)
    for name, stored in list(others.items()):
        module, _, last = name.rpartition(".")
        if matrices and last.endswith(_UNUSED):
            del others[name]
        elif _looks_quantized(stored):
            raise _refuse(name, f"{stored.dtype} without any")
        elif f"{module}.weight" in matrices and last.startswith(("weight_", "pre_quant")):
            raise _refuse(name, "a further tensor, which changes what they mean")
    return matrices, others
