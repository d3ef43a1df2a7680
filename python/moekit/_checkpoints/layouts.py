"""Finding the tensors that make up each quantised matrix, however a checkpoint names them."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from moekit._checkpoints import integers
from moekit._checkpoints.files import Stored
from moekit._checkpoints.matrices import (
    SMALLEST_GROUP,
    Matrix,
    Parts,
    Source,
    Sources,
    common_group,
    misfit,
    spread,
)
from moekit._checkpoints.schemes import TILE, Block, Scheme

Tensors = dict[str, Stored]

# What follows the name that the matrix would have as floats: for the codes, and for their scales.
_NAMINGS = (
    ("_blocks", "_scales"),  # gpt-oss
    ("_packed", "_scale"),  # compressed-tensors' words and nibbles
    ("", "_scale_inv"),  # block FP8, MXFP8 and W4AFP8
    ("", "_scale"),  # compressed-tensors' bytes, ModelOpt and Quark
)
_MORE = {
    "_scale_2": "global",
    "_global_scale": "inverse_global",
    "_zero_point": "zero_points",
    "_g_idx": "order",
    "_shape": "shape",
}
_OF_GPTQ = {"qweight": "codes", "scales": "scales", "qzeros": "zero_points", "g_idx": "order"}
_CODES = "F8_E4M3", "U8", "I8", "I32"
# These are for the inputs, which stay exact here.
_UNUSED = "input_scale", "input_global_scale", "input_zero_point", "activation_scale"


def _refuse(name: str, what: str) -> ValueError:
    return ValueError(
        f"{name}: expected floats, or FP8, MXFP4, NVFP4 or integers with their scales, got {what}"
    )


def _lacks(name: str, codes: Stored) -> ValueError:
    return ValueError(f"{name}: the checkpoint lacks this tensor, which {codes.name} needs")


def _fitting(
    parts: Tensors, format: str, shape: Block, grid: tuple[int, ...], stated: set[Block]
) -> Block | None:
    """The stated block that gives a `grid` of scales. Its shape alone may fit another as well."""
    if not stated or len(grid) < len(parts["codes"].shape) or grid[-2:] in ((1, 1), (shape[0], 1)):
        return None
    fits = {b for b in stated if grid[-2:] == (-(-shape[0] // b[0]), -(-shape[1] // b[1]))}
    if len(fits) == 1:
        return fits.pop()
    if not fits and TILE in stated and len(grid) > 2 and grid[-2] == 2 * -(-shape[0] // 256):
        return None  # gates and ups that were tiled apart
    sizes = " or ".join(f"{rows} x {columns}" for rows, columns in sorted(fits or stated))
    raise misfit(parts, format, f"the config has a scale for each {sizes} of {list(shape)}")


def _decoded(
    parts: Tensors, what: str, shape: Block, block: Block | None, unpack: integers.Unpack, zero: int
) -> Stored:
    """What the kernels lack, read as floats. `zero` stands in for absent zero points."""

    def read() -> Tensor:
        found = unpack({role: stored.read() for role, stored in parts.items()}, as_values=True)
        values = found["codes"][..., : shape[1]].float()

        def for_each_weight(role: str) -> Tensor:
            given = found[role].float()
            given = given.view(*values.shape[:-2], -1, 1) if given.ndim < values.ndim else given
            if "order" in parts:
                return given[..., parts["order"].read().long()]
            even = -(-shape[0] // given.shape[-2]), -(-shape[1] // given.shape[-1])
            return spread(given, block or even, shape)

        values -= for_each_weight("zero_points") if "zero_points" in found else zero
        return values * for_each_weight("scales")

    codes = parts["codes"]
    return Stored(codes.name, (*codes.shape[:-2], *shape), "F32", read, what)


def _has_small_groups(block: Block | None, length: int) -> bool:
    return bool(block and block[1] < length and common_group(block, length) < SMALLEST_GROUP)


def _integers(
    parts: Tensors,
    bits: int,
    shape: Block,
    grid: tuple[int, ...],
    scheme: Scheme,
    unpack: integers.Unpack,
) -> Source:
    block = _fitting(parts, f"int{bits}", shape, grid, scheme.groups)
    what = "" if bits == 4 else f"int{bits} weights"
    if "order" in parts:
        width = block[1] if block else -(-shape[1] // grid[-1])
        order = parts["order"].read()  # compressed-tensors has -1 for none
        if (order == torch.arange(shape[1]) // width).all() or (order == -1).all():
            del parts["order"]
        else:
            what = what or "groups in the activations' order"
    if _has_small_groups(block, shape[1]):
        what = what or f"groups that are no multiple of {SMALLEST_GROUP}"
    if what:
        return _decoded(parts, what, shape, block, unpack, 1 << bits - 1)
    return Matrix("int4", parts, block, unpack, is_upright=True)


def _as_gptq_or_awq(module: str, others: Tensors, scheme: Scheme) -> Source:
    codes = others[f"{module}.qweight"]
    if scheme.method not in ("gptq", "awq", "auto-round"):
        raise _refuse(codes.name, "no quantization_config to say whose layout this is")
    for last in "scales", "qzeros":
        if f"{module}.{last}" not in others:
            raise _lacks(f"{module}.{last}", codes)
    names = {role: f"{module}.{last}" for last, role in _OF_GPTQ.items()}
    parts = {role: others.pop(name) for role, name in names.items() if name in others}
    scales, zeros = parts["scales"], parts["zero_points"]
    if {codes.dtype, zeros.dtype} != {"I32"} or {len(p.shape) for p in (codes, scales, zeros)} != {
        2
    }:
        raise _refuse(codes.name, f"{list(codes.shape)} in {codes.dtype}")
    groups, rows = scales.shape
    bits = 32 * zeros.shape[1] / max(rows, 1)
    is_awq = "awq" in scheme.method + scheme.layout
    if bits not in ((4,) if is_awq else (2, 4, 8)) or len({zeros.shape[0], groups}) > 1:
        raise _refuse(zeros.name, f"{list(zeros.shape)}, as for {bits:g} bits")
    length = codes.shape[0] if is_awq else codes.shape[0] * 32 // int(bits)
    unpack = (
        integers.awq if is_awq else partial(integers.gptq, int(bits), scheme.lowers_zero_points)
    )
    return _integers(parts, int(bits), (rows, length), (rows, groups), scheme, unpack)


def _as_integers(parts: Tensors, stated: Stored | None, module: str, scheme: Scheme) -> Source:
    """`stated` holds the matrix's shape."""
    codes, grid = parts["codes"], parts["scales"].shape
    rows, length = codes.shape[-2:]
    if scheme.method == "w4afp8":
        return _integers(parts, 4, (rows, 2 * length), grid, scheme, integers.signed_pairs)
    widths = {each.get("num_bits", 8) for each in scheme.settings(module, "int")}
    if codes.dtype == "I8":
        if not widths:
            raise _refuse(codes.name, "bytes that the config does not call integers")
        bits = 4 if widths == {4} else 8
        return _integers(
            parts, bits, (rows, length), grid, scheme, partial(integers.in_bytes, bits)
        )
    if widths == {4} or stated is None:
        bits = max(widths) if len(widths) == 1 else 0
        length = 32 * length // max(bits, 1)
    else:
        words, length = length, int(stated.read().flatten()[-1])
        bits = next((b for b in widths or (4, 8) if -(-length * b // 32) == words), 0)
    if bits not in (2, 4, 8):
        raise _refuse(codes.name, f"integers of {bits or 'unstated'} bits")
    return _integers(parts, bits, (rows, length), grid, scheme, partial(integers.in_words, bits))


def _as_they_are(parts: Parts, as_values: bool) -> Parts:
    return parts


def _as_fp8(parts: Tensors, scheme: Scheme) -> Source:
    scales, (rows, length) = parts["scales"], parts["codes"].shape[-2:]
    stated = scheme.blocks | scheme.groups
    are_exponents = scales.dtype in ("U8", "F8_E8M0")
    if stated:  # and what the methods imply, for layers that the config leaves out
        stated |= {(1, 32)} if are_exponents else set() if scheme.blocks else {TILE}
    block = _fitting(parts, "fp8", (rows, length), scales.shape, stated)
    what = "FP8 with zero points" if "zero_points" in parts else ""
    if _has_small_groups(block, length) and block and block[1] != TILE[1]:
        what = f"blocks that are no multiple of {SMALLEST_GROUP}"
    if not what:
        return Matrix("fp8", parts, block)
    if are_exponents:
        raise _refuse(scales.name, what)
    return _decoded(parts, what, (rows, length), block, _as_they_are, 0)


def _source(plain: str, parts: Tensors, scheme: Scheme) -> Source:
    codes, scales, stated = parts["codes"], parts["scales"], parts.pop("shape", None)
    module = plain.removesuffix(".weight")
    is_fp4_scale = scales.dtype in ("U8", "F8_E8M0", "F8_E4M3")
    is_integer = codes.dtype == "I32" or (codes.dtype == "I8" and not is_fp4_scale)
    settings = scheme.settings(module, "int" if is_integer else "float")
    is_asymmetric = settings and not any(each.get("symmetric", True) for each in settings)
    if is_asymmetric and "zero_points" not in parts:
        raise _lacks(f"{plain}_zero_point", codes)
    if is_integer:
        return _as_integers(parts, stated, module, scheme)
    if "order" in parts:
        raise _refuse(parts["order"].name, "a further tensor, which changes what they mean")
    if "zero_points" in parts and not parts["zero_points"].read().float().any():
        del parts["zero_points"]
    if codes.dtype == "F8_E4M3":
        return _as_fp8(parts, scheme)
    if "zero_points" in parts:
        raise _refuse(parts["zero_points"].name, "FP4 with zero points")
    if scales.dtype != "F8_E4M3":
        if is_in_blocks := codes.name.endswith("_blocks"):  # [E, N, K/32, 16]
            parts["codes"] = codes.changed(lambda blocks: blocks.flatten(-2))
        return Matrix("mxfp4", parts, is_upright=is_in_blocks)
    if not parts.keys() & {"global", "inverse_global"}:
        raise _lacks(plain + ("_scale_2" if codes.name == plain else "_global_scale"), codes)
    return Matrix("nvfp4", parts)


def _scales_of(name: str, tensors: Tensors) -> tuple[str, str] | None:
    """The matrix's plain name and that of its scales, if `name` holds codes."""
    if tensors[name].dtype not in _CODES or len(tensors[name].shape) < 2:
        return None
    for of_codes, of_scales in _NAMINGS:
        plain = name.removesuffix(of_codes)
        if name.endswith(of_codes) and plain + of_scales in tensors:
            return plain, plain + of_scales
    beside = name.removesuffix("weight") + "scale"  # DeepSeek-V4
    return (name, beside) if name.endswith("weight") and beside in tensors else None


def _looks_quantized(stored: Stored) -> bool:
    """Not by an integer type alone, which masks and tables have too."""
    if stored.dtype in ("U8", "I8", "I32", "U32"):
        return stored.name.endswith(("weight", "proj", "_packed", "_blocks"))
    return stored.dtype.startswith(("F8", "F6", "F4"))


def find_matrices(tensors: Tensors, scheme: Scheme) -> tuple[Sources, Tensors]:
    """The quantised matrices by their plain names, and the other tensors."""
    if unknown := scheme.what_is_unknown():
        example = next((n for n, stored in tensors.items() if _looks_quantized(stored)), None)
        raise _refuse(example or "quantization_config", unknown)
    matrices: Sources = {}
    others = dict(tensors)
    for name in tensors:
        module, _, last = name.rpartition(".")
        if last == "qweight":
            matrices[f"{module}.weight"] = _as_gptq_or_awq(module, others, scheme)
        elif name in others and (found := _scales_of(name, others)):
            plain, scales = found
            names = {role: plain + end for end, role in _MORE.items() if plain + end in others}
            names |= {"codes": name, "scales": scales}
            parts = {role: others.pop(each) for role, each in names.items()}
            matrices[plain] = _source(plain, parts, scheme)
    for name, stored in list(others.items()):
        module, _, last = name.rpartition(".")
        if matrices and last.endswith(_UNUSED):
            del others[name]
        elif _looks_quantized(stored):
            raise _refuse(name, f"{stored.dtype} without any")
        elif f"{module}.weight" in matrices and last.startswith(("weight_", "pre_quant")):
            raise _refuse(name, "a further tensor, which changes what they mean")
    return matrices, others
