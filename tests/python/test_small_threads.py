"""Calls on threads with small stacks, as under musl."""

import os
import subprocess
import sys
from pathlib import Path

PROGRAM = """
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from valid_calls import flatten, valid_calls

import moekit

torch.set_num_threads(3)
calls = valid_calls("cpu").values()
x = torch.randn(300, 256, dtype=torch.bfloat16, requires_grad=True)
shapes = (2, 256), (2, 512, 256), (2, 256, 256)
router, *plain = (torch.randn(shape, dtype=x.dtype, requires_grad=True) for shape in shapes)
packed = [moekit.quantize_weights(matrix.detach(), "mxfp4") for matrix in plain]


def results():
    found = [function(**tensors) for function, tensors in calls]
    for matrices, leaves in (plain, [x, router, *plain]), (packed, [x]):
        y = moekit.layer(x, router, *matrices, 2)
        found += y, torch.autograd.grad(y, leaves, y)
        with torch.no_grad():
            found.append(moekit.layer(x[:1], router, *matrices, 2))
    return flatten(found)


expected = results()
threading.stack_size(128 << 10)
with ThreadPoolExecutor(2) as pool:
    for future in [pool.submit(results) for _ in range(2)]:
        for a, b in zip(future.result(), expected, strict=True):
            assert torch.equal(a.float(), b.float())
"""


def test_every_operation_runs_on_threads_of_128_kib():
    environment = os.environ | {"OMP_STACKSIZE": "128K"}
    command = [sys.executable, "-c", PROGRAM]
    subprocess.run(command, env=environment, cwd=Path(__file__).parent, check=True)
