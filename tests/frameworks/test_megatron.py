"""What starts processes. The quick tests are in tests/python/test_compat_megatron_experts.py."""

import subprocess
import sys

import megatron_layers
import pytest
import torch
from megatron_layers import exchange_checkpoints, ranks

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize(
    "options",
    [{"add_bias_linear": True}, {"gated_linear_unit": False}, {"singleton": True}],
    ids=str,
)
def test_sharded_checkpoints(tmp_path, options):
    with ranks(DEVICE, tmp_path / "store"):
        exchange_checkpoints(DEVICE, tmp_path, **options)


def test_two_ranks_split_the_experts_or_their_matrices(tmp_path):
    command = [sys.executable, megatron_layers.__file__, tmp_path]
    processes = [subprocess.Popen([*command, rank]) for rank in "01"]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
