"""FP8 against ml_dtypes, and the layouts that other libraries' kernels read."""

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.testing import assert_close

import moekit

E4M3 = ml_dtypes.float8_e4m3fn


def as_bytes(codes):
    return codes.view(torch.uint8).cpu().numpy()


@pytest.mark.parametrize("anchor", [448.0, 0.0, 3e38])
def test_every_bfloat16_value(device, anchor):
    """Each value has a block to itself, beside an anchor; 448 makes the scale 1 for most."""
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    x = torch.stack([values, torch.full_like(values, anchor)], 1)
    codes, scales = moekit.quantize(x.to(device))
    wide, finite = x.float().numpy(), values.isfinite().numpy()
    scale = np.maximum(abs(wide[finite]).max(1, keepdims=True), np.float32(1e-4)) / np.float32(448)
    expected = np.clip(wide[finite] * (1 / scale), -448, 448).astype(E4M3)
    np.testing.assert_array_equal(scales.cpu().numpy()[finite], scale)
    np.testing.assert_array_equal(as_bytes(codes)[finite], expected.view(np.uint8))
    assert moekit.dequantize(codes, scales).cpu()[~finite].isnan().all()


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_every_code_with_every_scale_byte(device, dtype):
    every = torch.arange(256, dtype=torch.uint8)
    got = moekit.dequantize(
        every.expand(256, 256).to(device), every[:, None].expand(256, 2).to(device), dtype
    )
    scales = every.numpy().view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
    with np.errstate(over="ignore"):
        expected = (every.numpy().view(E4M3).astype(np.float32) * scales[:, None]).astype(dtype)
    np.testing.assert_array_equal(got.float().cpu().numpy(), expected.astype(np.float32))


@pytest.mark.parametrize(
    ("scale_format", "dtype", "columns"),
    [
        ("float32", torch.float32, 6),
        ("float32_pow2", torch.float32, 6),
        ("ue8m0", torch.uint8, 6),
        ("ue8m0_packed", torch.int32, 2),
    ],
)
def test_scale_formats_and_layouts(device, scale_format, dtype, columns):
    x = torch.randn(3, 7, 650, device=device)
    codes, scales = moekit.quantize(x, scale_format)
    assert (codes.dtype, scales.dtype, scales.shape) == (
        torch.float8_e4m3fn,
        dtype,
        (3, 7, columns),
    )
    assert_close(moekit.dequantize(codes, scales, x.dtype), x, rtol=2**-4, atol=1e-4)
    turned = moekit.quantize(x, scale_format, column_major=True)[1]
    assert torch.equal(turned, scales)
    assert turned.stride()[:2] == (7, 1) and turned.stride(2) * turned.element_size() % 16 == 0
    in_numpy = moekit.quantize(x.cpu().numpy(), scale_format, column_major=True)
    assert in_numpy[1].strides == tuple(
        stride * turned.element_size() for stride in turned.stride()
    )
    np.testing.assert_array_equal(in_numpy[0], as_bytes(codes))
    np.testing.assert_array_equal(in_numpy[1], scales.cpu().numpy())


@pytest.mark.parametrize("block_rows", [1, 128])
def test_stacks_of_weights_and_their_transposes(device, block_rows):
    weights = torch.randn(3, 200, 300, device=device, dtype=torch.bfloat16)
    codes, scales = moekit.quantize(weights, block_rows=block_rows, transpose=True)
    assert scales.shape == (3, 300 if block_rows == 1 else 3, 2)
    alone = moekit.quantize(weights[2].T, block_rows=block_rows)
    assert torch.equal(codes[2].float(), alone[0].float()) and torch.equal(scales[2], alone[1])
    assert_close(
        moekit.dequantize(codes, scales, block_rows=block_rows), weights.mT, rtol=0.07, atol=1e-3
    )


def test_more_than_two_billion_elements(device):
    tokens, hidden = 65537, 4096
    codes = torch.zeros(tokens, hidden, dtype=torch.uint8, device=device)
    codes[-4:] = torch.randint(0x7F, (4, hidden))
    scales = torch.ones(tokens, hidden // 128, device=device)
    plan = moekit.plan(torch.arange(8, device=device).expand(tokens, 8), 8)
    rows = moekit.permute((codes, scales), plan)
    assert rows[0].numel() > 2**31 and torch.equal(rows[0][-4:], codes[-4:])
    assert torch.equal(
        moekit.combine(rows, plan)[-4:], 8 * moekit.dequantize(codes[-4:], scales[-4:])
    )


def test_plan_outputs_for_grouped_products(device):
    ids = torch.tensor([[2, 0], [2, -1], [2, 0]], device=device)
    plan = moekit.plan(ids, 3, align=2)
    assert plan.ends.tolist() == [2, 2, 6]
    assert plan.row_experts().tolist() == [0, 0, 2, 2, 2, -1, -1, -1]
    assert plan.block_experts(2).tolist() == [0, 2, 2, -1]
    masked = moekit.plan(ids, 3, capacity=2, fixed=True)
    assert masked.counts.tolist() == [2, 0, 2]
    assert masked.slots.view(3, 2).tolist() == [[1, 5], [-1, -1], [0, 2]]

    x, weights = (
        torch.randn(3, 16, device=device).bfloat16(),
        torch.randn(3, 16, 16, device=device).bfloat16(),
    )
    y = moekit.combine(torch._grouped_mm(moekit.permute(x, plan), weights, offs=plan.ends), plan)
    expected = torch.einsum("th,tkho,tk->to", x.float(), weights.float()[ids], (ids >= 0).float())
    assert_close(y.float(), expected, rtol=2e-2, atol=5e-2)


def test_feeds_the_block_scaled_matrix_product(gpu):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("PyTorch has this product only on Hopper")
    x, weights = (
        torch.randn(256, 1024, device=gpu).bfloat16(),
        torch.randn(384, 512, device=gpu).bfloat16(),
    )
    a = moekit.activate(x, scale_format="float32", column_major=True)
    b = moekit.quantize(weights, block_rows=128)
    got = torch._scaled_mm(a[0], b[0].T, a[1], b[1].T, out_dtype=torch.bfloat16).double()
    exact = (
        moekit.dequantize(*a, "float32").double()
        @ moekit.dequantize(*b, "float32", block_rows=128).double().T
    )
    unquantised = moekit.activate(x).double() @ weights.double().T
    assert (got - exact).norm() < 3e-3 * exact.norm()  # bfloat16 rounding
    assert (got - unquantised).norm() < 5e-2 * unquantised.norm()  # e4m3 rounding on both sides
