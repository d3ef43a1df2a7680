"""The ways that checkpoints pack integers, undone: to a value a byte, or to the library's INT4."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from moekit._checkpoints.matrices import Parts

_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of eight outputs lies in its word


def _fields(words: Tensor, bits: int) -> Tensor:
    """Along the last dimension, from the low bits up."""
    octets = words.flatten().view(torch.uint8).view(*words.shape[:-1], -1, 1)
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=words.device)
    return (octets >> shifts & (1 << bits) - 1).flatten(-2)


def awq_values(words: Tensor) -> Tensor:
    """[N, K], from words [K, N/8]."""
    return torch.unflatten(_fields(words, 4), -1, (-1, 8))[..., _AWQ_ORDER].flatten(-2).mT


def awq_codes(words: Tensor) -> Tensor:
    return _paired(awq_values(words))


def down_the_rows(bits: int, words: Tensor) -> Tensor:
    """The values, where a word holds those of several rows."""
    return _fields(words.mT, bits).mT


def gptq_zero_points(bits: int, is_lowered: bool, words: Tensor) -> Tensor:
    return (_fields(words, bits) + int(is_lowered) & (1 << bits) - 1).mT


def _codes(words: Tensor, bits: int, as_values: bool) -> Tensor:
    """Words of nibbles along a row are already the library's codes."""
    return _fields(words, bits) if as_values else words.contiguous()


def _paired(values: Tensor) -> Tensor:
    return (values[..., ::2] | values[..., 1::2] << 4).contiguous()


def _unsigned(values: Tensor, bits: int) -> Tensor:
    return (values.short() + (1 << bits - 1)).to(torch.uint8)


def gptq(bits: int, is_lowered: bool, parts: Parts, as_values: bool = False) -> Parts:
    return {
        "codes": _codes(parts["codes"].mT, bits, as_values),
        "scales": parts["scales"].mT.contiguous(),
        "zero_points": gptq_zero_points(bits, is_lowered, parts["zero_points"]).contiguous(),
    }


def awq(parts: Parts, as_values: bool = False) -> Parts:
    return {
        "codes": (awq_values if as_values else awq_codes)(parts["codes"]),
        "scales": parts["scales"].mT.contiguous(),
        "zero_points": awq_values(parts["zero_points"]).contiguous(),
    }


def _with_zero_points(bits: int, parts: Parts) -> Parts:
    """compressed-tensors has signed ones, or packs those of several rows into a word."""
    if (given := parts.get("zero_points")) is None:
        return parts
    if given.dtype != torch.int32:
        return parts | {"zero_points": _unsigned(given, bits)}
    rows = parts["codes"].shape[-2]
    return parts | {"zero_points": down_the_rows(bits, given)[..., :rows, :].contiguous()}


def in_words(bits: int, parts: Parts, as_values: bool = False) -> Parts:
    return _with_zero_points(bits, parts | {"codes": _codes(parts["codes"], bits, as_values)})


def in_bytes(bits: int, parts: Parts, as_values: bool = False) -> Parts:
    values = _unsigned(parts["codes"], bits)
    return _with_zero_points(bits, parts | {"codes": values if as_values else _paired(values)})


def signed_pairs(parts: Parts, as_values: bool = False) -> Parts:
    return parts | {"codes": _codes(parts["codes"].view(torch.uint8) ^ 0x88, 4, as_values)}


Unpack = Callable[..., Parts]
