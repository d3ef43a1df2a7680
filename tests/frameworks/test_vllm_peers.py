"""vLLM's kernels as peers in `moekit bench`, which checks their answers."""

import json

import pytest

from moekit._cli.main import main


@pytest.mark.parametrize("form", ["bfloat16", "fp8", "mxfp4", "nvfp4", "int4"])
def test_they_agree_with_pytorch(gpu, tmp_path, form):
    is_4_bit, data = form.endswith("4"), tmp_path / "times.json"
    sizes = ["--experts", "16", "--hidden", "320" if is_4_bit else "256"]  # Marlin gets padding
    command = ["bench", "expert_ffn", *sizes, "--tokens", "1", "70", "--weights", form]
    assert main([*command, "--no-compile", "--json", str(data)]) == 0
    for result in json.loads(data.read_text())["results"]:
        assert ("vLLM Marlin" if is_4_bit else "vLLM Triton") in result["microseconds"]
