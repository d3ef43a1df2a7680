"""How other libraries' kernels join `moekit bench`. tests/frameworks has vLLM's real ones."""

import json
import os
import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

import moekit
from moekit._cli.bench import gpu_peers, report
from moekit._cli.bench.experts import Experts
from moekit._cli.main import main

COMMAND = ["bench", "expert_ffn", "--no-compile", "--device", "cpu"]
COMMAND += ["--experts", "2", "--top-k", "2", "--hidden", "128"]


def multiply(rows, matrices, out, row_experts):
    """As DeepGEMM does: the first row of each 128 names the expert of them all."""
    if isinstance(rows, tuple):
        assert rows[1].stride(0) == 1
        rows, matrices = moekit.dequantize(*rows), moekit.dequantize(*matrices, block_rows=128)
    for start in range(0, len(rows), 128):
        block = slice(start, start + 128)
        out[block] = rows[block].float() @ matrices[row_experts[start]].float().T


@pytest.fixture
def deep_gemm(monkeypatch):
    """A plain stand-in, which is let in on the CPU, and alone."""
    library = SimpleNamespace(
        __spec__=ModuleSpec("deep_gemm", None),
        __version__="0.0",
        set_pdl=lambda _: None,
        get_mk_alignment_for_contiguous_layout=lambda: 128,
        m_grouped_bf16_gemm_nt_contiguous=multiply,
        m_grouped_fp8_gemm_nt_contiguous=multiply,
    )
    monkeypatch.setitem(sys.modules, "deep_gemm", library)
    monkeypatch.setattr(gpu_peers, "PEERS", {"DeepGEMM": gpu_peers.PEERS["DeepGEMM"]})
    joined = property(lambda self: gpu_peers.installed(self.form, self.stored, self.trains))
    monkeypatch.setattr(Experts, "in_gpu_peers", joined)
    monkeypatch.setattr("moekit._cli.bench.timing._MOST_SETS", 2)
    monkeypatch.setattr(
        "moekit._cli.bench.timing.microseconds", lambda _, calls, __: dict.fromkeys(calls, 1.0)
    )
    return library


def test_a_peer_joins_in_its_formats(deep_gemm, tmp_path):
    data = tmp_path / "times.json"
    sizes = ["--tokens", "3", "1", "--weights", "bfloat16", "fp8", "int4"]
    assert main([*COMMAND, *sizes, "--json", str(data)]) == 0
    written = json.loads(data.read_text())
    cells = [(each["tokens"], "DeepGEMM" in each["microseconds"]) for each in written["results"]]
    assert cells == [(1, True), (3, True)] * 2 + [(1, False), (3, False)]
    assert written["setup"].endswith("\nDeepGEMM 0.0")


def test_a_peer_that_fails_is_named_and_one_that_is_wrong_stops_all(deep_gemm, capsys):
    deep_gemm.m_grouped_bf16_gemm_nt_contiguous = lambda *_: 1 / 0
    assert main([*COMMAND, "--tokens", "3"]) == 0
    printed = capsys.readouterr()
    assert "DeepGEMM is left out: ZeroDivisionError" in printed.err
    assert "DeepGEMM" not in printed.out

    def with_other_scales(rows, matrices, *rest):
        multiply(rows, (matrices[0], 1.04 * matrices[1]), *rest)

    deep_gemm.m_grouped_fp8_gemm_nt_contiguous = with_other_scales
    assert main([*COMMAND, "--tokens", "3", "--weights", "fp8"]) == 2
    assert "DeepGEMM and stock PyTorch give different answers" in capsys.readouterr().err


def test_vllm_is_imported_only_once_it_is_kept_offline(tmp_path, monkeypatch, capsys):
    names = "VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "VLLM_HOST_IP"
    source = f"import os\nraise ImportError([os.environ.get(name) for name in {names}])"
    (tmp_path / "vllm.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "vllm", raising=False)
    monkeypatch.setattr(os, "environ", dict.fromkeys(names, "0"))
    assert not gpu_peers.installed("int4", [None, None], trains=False)
    assert "Marlin is left out: ImportError: ['1', '1', '127.0.0.1']" in capsys.readouterr().err


@pytest.mark.parametrize("form", ["mxfp4", "nvfp4", "int4"])
def test_padding_for_marlin_adds_zeros_to_gates_and_ups(form):
    matrices = moekit.quantize_weights(torch.randn(2, 2 * 32, 96), form)
    codes, scales = gpu_peers._padded(matrices, 2, 128, 128)
    padded = moekit.QuantizedWeights(form, codes, scales, matrices.global_scales).dequantize()
    expected = padded.new_zeros(2, 2, 128, 128)
    expected[:, :, :32, :96] = matrices.dequantize().unflatten(1, (2, 32))
    assert torch.equal(padded, expected.flatten(1, 2))


def test_the_lead_is_over_the_fastest_peer_with_tokens_as_exact(tmp_path):
    times = {"moekit": 10, "copy": 1, "PyTorch": 30, "moekit 8-bit": 4, "Exact": 9, "DeepGEMM": 8}
    cell = {"operation": "expert_ffn", "preset": "qwen3 fp8", "tokens": 1, "bytes": 1}
    results = [cell | {"microseconds": times, "rounding": ["moekit 8-bit", "DeepGEMM"]}]
    leads = report.table(results).splitlines()[1].split()[-4:]
    assert leads == ["0.90x", "Exact", "2.00x", "DeepGEMM"]
    report.chart("", results, chart := tmp_path / "chart.svg")
    assert "0.90  Exact" in chart.read_text() and "2.00  DeepGEMM" in chart.read_text()


@pytest.mark.parametrize("form", ["fp8", "mxfp4", "nvfp4", "int4"])
def test_humming_agrees_with_pytorch_on_cuda(tmp_path, form):
    if not (torch.cuda.is_available() and find_spec("humming")):
        pytest.skip("needs a GPU and humming-kernels")
    sizes = ["--experts", "16", "--hidden", "256", "--tokens", "1", "300", "--weights", form]
    data = tmp_path / "times.json"
    assert main(["bench", "expert_ffn", "--no-compile", *sizes, "--json", str(data)]) == 0
    expected = {n for n, e in gpu_peers.PEERS.items() if "Humming" in n and form in e.forms}
    for result in json.loads(data.read_text())["results"]:
        assert expected <= result["microseconds"].keys()
