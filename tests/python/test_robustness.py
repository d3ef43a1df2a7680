"""Hostile arguments, limits, threads, forks and long runs."""

import gc
import multiprocessing
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from deadline import HUNG
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import moekit

ODD_VALUES = [
    None,
    -1,
    0,
    1,
    3,
    257,
    4097,
    2**31,
    2**70,
    0.5,
    float("nan"),
    "max",
    b"",
    (),
    [1],
    np.ones(3),
]
DTYPES = [
    torch.float32,
    torch.bfloat16,
    torch.float64,
    torch.int32,
    torch.int64,
    torch.uint8,
    torch.bool,
]
HARMS = {
    "shorter": lambda t: t[1:],
    "narrower": lambda t: t[..., 1:],
    "empty": lambda t: t[..., :0],
    "flat": lambda t: t.flatten(),
    "scalar": lambda t: t.flatten()[0],
    "turned": lambda t: t.transpose(0, -1),
    "repeated": lambda t: t[:1].expand_as(t),
    "strided": lambda t: torch.stack([t, t], -1)[..., 0],
    "on the CPU": lambda t: t.cpu(),
    "scrambled": lambda t: t if t.is_floating_point() else t * 7919 - 40000,
    "negative": lambda t: t if t.is_floating_point() else t - 2,
    **{str(dtype): lambda t, dtype=dtype: t.to(dtype) for dtype in DTYPES},
}


def calls(device):
    """A valid call of each function. A list stands for a plan."""
    x, logits = torch.randn(6, 16, device=device), torch.randn(6, 8, device=device)
    ids, weights = moekit.route(logits, 2)
    made = moekit.plan(ids, 8, 2)
    plan, rows, counts = list(vars(made).values()), moekit.permute(x, made), made.counts
    matrices = torch.randn(8, 16, 16, device=device), torch.randn(8, 16, 8, device=device)
    return {
        "route": [logits, 2, "sigmoid", True, logits[0], 2.0, 2, 1, "top2", None],
        "route_backward": [weights, logits, ids, "softmax"],
        "plan": [ids, 8, 2, 3],
        "permute": [x, plan],
        "route_permute": [x, logits, 2, 2],
        "combine": [rows, plan, weights],
        "combine_backward": [x, rows, plan, weights],
        "quantize": [x, "ue8m0"],
        "dequantize": [*moekit.quantize(x), "float32"],
        "activate": [x, "geglu"],
        "activate_backward": [logits, x, "swiglu"],
        "expert_ffn": [x, ids, weights, *matrices, "swiglu"],
        "experts": [rows, made.offsets, *matrices, "swiglu"],
        "grouped_mm": [rows, matrices[0], made.offsets],
        "count": [ids, 8],
        "balance_loss": [logits, ids],
        "z_loss": [logits],
        "balance_bias": [logits[0], counts, 0.1],
        "drop": [ids, 8, counts, weights],
        "random_routing": [ids, weights, x[:, 0]],
        "share_capacity": [counts[None], counts],
    }


def harm(data, value):
    if isinstance(value, list):
        index = data.draw(st.integers(0, len(value) - 1))
        return [*value[:index], harm(data, value[index]), *value[index + 1 :]]
    if torch.is_tensor(value) and value.ndim and value.numel() and data.draw(st.integers(0, 5)):
        return HARMS[data.draw(st.sampled_from(list(HARMS)))](value)
    return data.draw(st.sampled_from(ODD_VALUES))


@pytest.mark.parametrize("name", calls("cpu"))
@settings(
    max_examples=60,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(data=st.data())
def test_damaged_arguments_work_or_are_refused_by_name(device, name, data):
    good = calls(device)[name]

    def call(arguments):
        return getattr(moekit, name)(
            *(moekit.Plan(*a) if isinstance(a, list) and len(a) == 5 else a for a in arguments)
        )

    try:
        call(harm(data, good))
    except (TypeError, ValueError) as error:
        subject, colon, _ = str(error).partition(": ")
        assert colon and len(subject) < 30, error
    call(good)
    if device == "cuda":
        torch.cuda.synchronize()  # a stray access would surface here


PAST_THE_LIMITS = """
import moekit, numpy as np, pytest
def wide(dtype, *shape):
    return np.broadcast_to(np.zeros(shape[-1], dtype), shape)
logits, ids = wide("f", 2, 300), wide("i", 2, 1)
group = dict(group=None, num_experts=8, top_k=2, hidden=8, max_tokens=8, dtype="float32")
for words, call in [
    ("4096 experts", lambda: moekit.route(wide("f", 1, 4097), 1)),
    ("4096 experts", lambda: moekit.plan(ids, 10**12)),
    ("256 slots", lambda: moekit.route(logits, 257)),
    ("256 groups", lambda: moekit.route(logits, 1, groups=300)),
    ("2147483647 tokens", lambda: moekit.route(wide("f", 2**40, 8), 2)),
    ("2147483647 slots", lambda: moekit.plan(wide("i", 2**30, 8), 8)),
    ("2147483647 slots", lambda: moekit.route_permute(wide("f", 2**30, 8), wide("f", 2**30, 8), 8)),
    ("rows with padding", lambda: moekit.plan(ids, 8, align=2**31 - 1)),
    ("rows with padding", lambda: moekit.plan(ids, 8, capacity=2**40, fixed=True)),
    ("slots on all ranks", lambda: moekit.ExpertParallel(**group | {"max_tokens": 2**30})),
    ("elements a row", lambda: moekit.ExpertParallel(**group | {"hidden": 2**24 + 1})),
    ("1024 ranks", lambda: moekit.ExpertParallel.local(1025, **dict(list(group.items())[1:]))),
]:
    with pytest.raises(ValueError, match=words):
        call()
"""


def test_past_each_limit_comes_a_quick_refusal():
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (10, 10))

    program = "import os; os.environ['OPENBLAS_NUM_THREADS'] = '1'" + PAST_THE_LIMITS
    done = subprocess.run(
        [sys.executable, "-c", program], preexec_fn=cap, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def layer(x, logits, gate_up, down):
    ids, weights, plan, rows = moekit.route_permute(x, logits, 4, scale_format="float32")
    return moekit.combine(rows, plan, weights, dtype=x.dtype) + moekit.expert_ffn(
        x, ids, weights, gate_up, down
    )


def inputs(device, tokens, dtype=torch.float32):
    shapes = (tokens, 256), (tokens, 16), (16, 64, 256), (16, 256, 32)
    return [torch.randn(shape, device=device, dtype=dtype) for shape in shapes]


def test_several_threads_on_several_streams(device):
    problems = [inputs(device, tokens, torch.bfloat16) for tokens in (1, 7, 300, 700)]
    expected = [layer(*problem).cpu() for problem in problems]

    def repeat(problem):
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            with pytest.raises(ValueError, match=f"got {len(problem[0]) + 16}$"):  # its own error
                moekit.route(problem[1], len(problem[0]) + 16)
            return [y.cpu() for y in [layer(*problem) for _ in range(20)]]

    with ThreadPoolExecutor(len(problems)) as pool:
        for results, wanted in zip(pool.map(repeat, problems), expected, strict=True):
            assert all(torch.equal(y, wanted) for y in results)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_the_same_answer():
    arrays = [tensor.numpy() for tensor in inputs("cpu", 2000)]
    expected = layer(*arrays)  # starts the threads that the child will lack
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(not np.array_equal(layer(*arrays), expected)), daemon=True
    )
    child.start()
    child.join(HUNG)
    assert child.exitcode == 0


def test_a_long_run_leaks_nothing(device):
    problem = [tensor.requires_grad_() for tensor in inputs(device, 3, torch.bfloat16)]
    arrays = [tensor.numpy() for tensor in inputs("cpu", 3)]

    def memory_after(rounds):
        for _ in range(rounds):
            layer(*arrays)
            with pytest.raises(TypeError):
                moekit.route(arrays[1].astype(np.int32), 2)
            ids, weights = moekit.route(problem[1], 2)
            with moekit.ExpertParallel(None, 16, 2, 256, 64, torch.bfloat16, device=device) as ep:
                torch.autograd.grad(
                    ep.combine(*ep.dispatch(problem[0], ids), weights).sum(), problem[:2]
                )
            with torch.no_grad():
                layer(*problem)
        gc.collect()
        sys._clear_type_cache()  # it keeps up to 4096 names that any C code has looked up
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
        return np.array([sys.getallocatedblocks(), resident, torch.cuda.memory_allocated()])

    settled = memory_after(100)
    objects, resident, on_gpu = memory_after(600) - settled
    assert objects < 300 and resident < 1 << 20 and on_gpu == 0
