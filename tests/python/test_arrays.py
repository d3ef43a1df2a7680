"""Arrays as users bring them. The kernels' answers are checked in tests/c."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import moekit

RNG = np.random.default_rng(0)
X, LOGITS = RNG.standard_normal((600, 136), np.float32), RNG.standard_normal((600, 16), np.float32)


def layer(x, logits):
    ids, weights = moekit.route(logits, 2)
    plan = moekit.plan(ids, logits.shape[-1], align=4)
    rows = moekit.permute(x, plan)
    fp8 = moekit.permute(x, plan, scale_format="ue8m0")
    y = moekit.combine(fp8, plan, weights, dtype="float32")
    return ids, weights, plan.slots, plan.ends, moekit.combine(rows * 2, plan, weights), y


def assert_same(results, expected, to_numpy=np.asarray):
    for got, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(to_numpy(got).reshape(wanted.shape), wanted, strict=True)


def python(code, **environment):
    return subprocess.run(
        [sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True
    )


def test_numpy_matches_a_plain_layer():
    ids, weights, _, _, y, _ = layer(X, LOGITS)
    np.testing.assert_array_equal(ids, np.argsort(-LOGITS, kind="stable")[:, :2])
    scores = np.exp(np.take_along_axis(LOGITS, ids, 1))
    np.testing.assert_allclose(weights, scores / scores.sum(1, keepdims=True), rtol=1e-6)
    np.testing.assert_allclose(y, 2 * X, rtol=1e-6)


def test_torch_gives_the_same_bits(device):
    results = layer(torch.from_numpy(X).to(device), torch.from_numpy(LOGITS).to(device))
    assert all(result.device.type == device for result in results)
    assert_same(results, layer(X, LOGITS), lambda tensor: tensor.cpu().numpy())


def test_cupy_gives_the_same_bits_on_its_stream(gpu):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        results = layer(cupy.asarray(np.asfortranarray(X)), cupy.asarray(LOGITS))
        assert all(isinstance(result, cupy.ndarray) for result in results)
        assert_same(results, layer(X, LOGITS), cupy.asnumpy)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def misaligned(array):
    return np.frombuffer(b" " + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


VIEWS = {
    "batched": lambda a: a.reshape(3, 4, 50, -1),
    "column-major": np.asfortranarray,
    "every other column": lambda a: a.repeat(2, 1)[:, ::2],
    "padded rows, one element in": lambda a: np.pad(a, ((0, 0), (1, 2)))[:, 1:-2],
    "batches out of order": lambda a: a.reshape(6, 100, -1).swapaxes(0, 1).copy().swapaxes(0, 1),
    "reversed rows": lambda a: a[::-1].copy()[::-1],
    "read-only": read_only,
    "misaligned": misaligned,
}


@pytest.mark.parametrize("view", VIEWS)
def test_numpy_layouts(view):
    x, logits = VIEWS[view](X), VIEWS[view](LOGITS)
    results = layer(x, logits)
    assert results[0].shape == (*logits.shape[:-1], 2)
    assert results[-1].shape == x.shape
    assert_same(results, layer(X, LOGITS))


@pytest.mark.parametrize("view", list(VIEWS)[:5])
def test_torch_layouts(view, device):
    def on_device(array):
        strides = [stride // 4 for stride in array.strides]
        return torch.empty_strided(array.shape, strides, device=device).copy_(
            torch.from_numpy(array)
        )

    assert_same(
        layer(on_device(VIEWS[view](X)), on_device(VIEWS[view](LOGITS))),
        layer(X, LOGITS),
        lambda tensor: tensor.cpu().numpy(),
    )


def test_a_single_token_and_no_tokens(device):
    ids, weights, plan, rows = moekit.route_permute(
        torch.ones(3, device=device), torch.arange(4.0, device=device), 2
    )
    assert ids.tolist() == [3, 2]
    assert_close(moekit.combine(rows, plan, weights), torch.ones(3, device=device))
    x, logits = (torch.empty(2, 0, n, device=device, requires_grad=True) for n in (3, 4))
    ids, weights, plan, rows = moekit.route_permute(x, logits, 2, align=8)
    loss = (
        moekit.combine(rows, plan, weights).sum()
        + moekit.balance_loss(logits, ids)
        + moekit.z_loss(logits)
    )
    loss.backward()
    assert (loss.item(), plan.counts.tolist(), x.grad.shape) == (0, [0] * 4, x.shape)


def test_out_is_written_in_place(device):
    x, logits = torch.from_numpy(X).to(device), torch.from_numpy(LOGITS).to(device)
    expected = moekit.route_permute(x, logits, 2)
    out = moekit.route_permute(x * 0, -logits, 2)
    assert moekit.route_permute(x, logits, 2, out=out) is out
    assert_close(
        (*out[:2], vars(out[2]), out[3]),
        (*expected[:2], vars(expected[2]), expected[3]),
        rtol=0,
        atol=0,
    )
    wide = torch.cat([x, x * 0], 1)  # two halves of one matrix do not overlap
    moekit.activate(wide[:, :136], "relu2", out=wide[:, 136:])
    assert_close(wide[:, 136:], x.relu().square())


IDS = moekit.route(LOGITS, 2)[0]
PLAN = moekit.plan(IDS, 16)
REFUSALS = [
    (TypeError, "logits: expected an array", lambda: moekit.route([[1.0]], 1)),
    (
        TypeError,
        "logits: expected float32 or float16 or bfloat16, got float64",
        lambda: moekit.route(LOGITS.astype(float), 1),
    ),
    (
        TypeError,
        "logits: expected an array that DLPack",
        lambda: moekit.route(LOGITS.astype(">f4"), 1),
    ),
    (TypeError, "logits: expected an array, got list", lambda: moekit.route_permute(X, [1.0], 1)),
    (TypeError, "top_k: expected an integer", lambda: moekit.route(LOGITS, 2.0)),
    (TypeError, "bias: expected an array", lambda: moekit.route(LOGITS, 2, bias=[0] * 16)),
    (TypeError, "scale: expected a number", lambda: moekit.route(LOGITS, 2, scale="2")),
    (ValueError, "top_k: expected 1 to 16", lambda: moekit.route(LOGITS, -1)),
    (ValueError, "top_k: expected 1 to 16", lambda: moekit.route(LOGITS, 10**12)),
    (
        ValueError,
        "score: expected one of 'softmax', 'sigmoid', 'sqrt_softplus', got 'tanh'",
        lambda: moekit.route(LOGITS, 2, "tanh"),
    ),
    (ValueError, "groups: expected 1 to", lambda: moekit.route(LOGITS, 2, groups=0)),
    (ValueError, "mask: expected shape", lambda: moekit.route(LOGITS, 2, mask=np.ones(5, bool))),
    (
        ValueError,
        "logits: expected at least one dimension",
        lambda: moekit.route(torch.tensor(1.0), 1),
    ),
    (ValueError, "ids: expected ids from -1 to 3", lambda: moekit.plan(IDS, 3)),
    (TypeError, "ids: expected int32 or int64", lambda: moekit.plan(LOGITS, 16)),
    (ValueError, "num_experts: expected 1 to 4096", lambda: moekit.plan(IDS, 10**12)),
    (ValueError, "align: expected 1 to", lambda: moekit.plan(IDS, 16, align=0)),
    (ValueError, "align: expected 0 to 2147483647 rows", lambda: moekit.plan(IDS, 16, align=2**30)),
    (ValueError, "capacity: expected at least 0", lambda: moekit.plan(IDS, 16, capacity=-1)),
    (TypeError, "plan: expected a moekit.Plan", lambda: moekit.permute(X, IDS)),
    (
        ValueError,
        r"x: expected shape \[600, 136\], got \[5, 136\]",
        lambda: moekit.permute(X[:5], PLAN),
    ),
    (
        ValueError,
        "weights: expected shape",
        lambda: moekit.combine(moekit.permute(X, PLAN), PLAN, X[:0, :2]),
    ),
    (ValueError, "scale_format: expected one of", lambda: moekit.quantize(X, "e5m2")),
    (
        ValueError,
        "scales: expected shape",
        lambda: moekit.dequantize(moekit.quantize(X)[0], X[:3, :2]),
    ),
    (TypeError, "dtype: expected", lambda: moekit.dequantize(*moekit.quantize(X), "bfloat16")),
    (
        ValueError,
        "out: expected a writable array",
        lambda: moekit.activate(X, "relu2", out=read_only(X)),
    ),
    (ValueError, "y: overlaps x", lambda: moekit.activate(X, "relu2", out=X)),
    (TypeError, "out: expected a tuple of 2", lambda: moekit.route(LOGITS, 2, out=IDS)),
    (ValueError, "limit: expected a number other than 0", lambda: moekit.activate(X, limit=0)),
    (TypeError, "logits: expected an array with", lambda: moekit.balance_loss(None, IDS)),
    (ValueError, "ids: expected shape", lambda: moekit.balance_loss(LOGITS, IDS[:5])),
    (
        ValueError,
        "counts: expected shape",
        lambda: moekit.balance_loss(LOGITS, counts=np.ones((2, 16), int)),
    ),
    (
        TypeError,
        "bias: expected float32",
        lambda: moekit.balance_bias(torch.zeros(2).bfloat16(), torch.tensor([1001, 999])),
    ),
]


@pytest.mark.parametrize(("kind", "message", "call"), REFUSALS, ids=[case[1] for case in REFUSALS])
def test_refusals_name_the_argument(kind, message, call):
    with pytest.raises(kind, match=f"^{message}"):
        call()


def test_mixed_devices_are_refused(gpu):
    with pytest.raises(
        ValueError, match="bias: expected a tensor on cuda:0, like logits, got one on the CPU"
    ):
        moekit.route(torch.zeros(1, 4, device=gpu), 1, bias=torch.zeros(4))


def test_imports_without_pytorch():
    done = python(
        "import sys; sys.modules['torch'] = None; import moekit, numpy;"
        "print(moekit.route(numpy.float32([1, 3, 2]), 2)[0])"
    )
    assert done.stdout == "[1 2]\n", done.stderr


@pytest.mark.parametrize(
    ("variant", "expected"),
    [("portable", "portable"), ("mmx", "ValueError: MOEKIT_CPU: expected one of")],
)
def test_choosing_a_cpu_variant(variant, expected):
    done = python(
        "import moekit, numpy; moekit.z_loss(numpy.float32([1]));print(moekit._native.CPU_VARIANT)",
        MOEKIT_CPU=variant,
    )
    assert expected in done.stdout + done.stderr


def test_threads():
    expected = layer(X, LOGITS)
    with ThreadPoolExecutor(4) as pool:
        for results in pool.map(lambda _: layer(X, LOGITS), range(16)):
            assert_same(results, expected)
