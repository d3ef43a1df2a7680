import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from small_models import small_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, GPT2Config, PreTrainedTokenizerFast

import moekit
from moekit._cli.bench.shapes import OPERATIONS, WEIGHTS
from moekit._cli.main import main

ROOT = Path(__file__).parents[2]


def save(model, folder):
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(96)}, unk_token="w3"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    model.save_pretrained(folder)
    return str(folder)


def test_check_compares_text_logits_and_speed(tmp_path, capsys, device):
    folder = save(small_model("mixtral"), tmp_path)
    assert main(["check", folder, "--prompt", "w5 w6", "--tokens", "4", "--device", device]) == 0
    printed = capsys.readouterr().out
    stock, ours = re.findall(r"^(?:stock|moekit): +('w.*')$", printed, re.MULTILINE)
    assert stock == ours
    assert printed.count("route (softmax, top 2)") == 2
    assert "at 6 of 6 positions" in printed and "tokens/s" in printed


@pytest.mark.parametrize("rounding", [[], ["--quantize", "fp8"]])
def test_check_shows_a_caches_hits(tmp_path, capsys, device, rounding):
    folder = save(small_model("mixtral"), tmp_path)
    options = ["--tokens", "4", "--device", device, "--expert-memory", "64KiB", *rounding]
    assert main(["check", folder, "--prompt", "w5 w6", *options]) == 0
    assert re.search(r"are cached on .*% hits of \d+ slots", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("family", "format", "options"),
    [
        ("mixtral", None, []),
        ("mixtral", "int4", ["--expert-memory", "64KiB"]),
        ("gpt_oss", None, ["--quantize", "q8_0"]),
    ],
)
def test_check_takes_an_adapter(tmp_path, capsys, family, format, options):
    floats = save(small_model(family, intermediate_size=64), tmp_path / "floats")
    model = moekit.load(save(moekit.load(floats, format), tmp_path / "base"))
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    settings = LoraConfig(
        lora_alpha=80, target_modules=[], target_parameters=targets, init_lora_weights=False
    )
    get_peft_model(model, settings).save_pretrained(tmp_path / "adapter")
    options = ["--prompt", "w5 w6", "--tokens", "4", "--device", "cpu", *options]
    assert main(["check", str(tmp_path / "adapter"), *options]) == 0
    assert "at 6 of 6 positions" in capsys.readouterr().out


def test_bench_times_a_cache_on_recorded_routes(tmp_path, capsys, device):
    np.savez(tmp_path / "routes.npz", prompt=np.tile(np.uint8([3, 5]), (8, 4, 1)))
    sizes = ["--experts", "16", "--hidden", "64", "--expert-width", "32", "--layers", "2"]
    options = ["--tokens", "1", "--routes", str(tmp_path / "routes.npz"), "--device", device]
    assert main(["bench", "cache", *sizes, *options, "--json", str(tmp_path / "r.json")]) == 0
    (result,) = json.loads((tmp_path / "r.json").read_text())["results"]
    assert result["cache"]["hits"] == 1
    assert result["all on the CPU"]["microseconds"] > 0
    assert "100.0%" in capsys.readouterr().out


def test_check_shows_the_load(tmp_path, capsys):
    model = small_model("mixtral")
    for layer in model.model.layers:
        layer.mlp.gate.weight.data.zero_()  # all ties, so experts 0 and 1 get everything
    folder, plot = save(model, tmp_path / "$_{x"), tmp_path / "load.png"
    main(["check", folder, "--prompt", "w5 w6", "--tokens", "3", "--plot", str(plot)])
    rows = re.findall(r"^model.layers.\d.mlp.experts +(.*)$", capsys.readouterr().out, re.MULTILINE)
    experts = model.config.num_local_experts
    assert [row.split() for row in rows] == [
        ["10", "0", f"{experts / 2:.2f}x", str(experts - 2), "of", str(experts)]
    ] * 2
    assert plot.read_bytes().startswith(b"\x89PNG")
    assert main(["check", folder, "--plot", str(plot)]) == 2
    assert "exists" in capsys.readouterr().err


def test_a_missing_extra_gets_one_line(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert main(["check", "any"]) == 2
    assert capsys.readouterr().err.endswith("pip install '.[models]'\n")


def test_check_notices_a_wrong_answer(tmp_path, capsys, monkeypatch):
    combine = moekit.combine
    monkeypatch.setattr("moekit._transformers.experts.own_products_win", lambda *_: False)
    monkeypatch.setattr("moekit._transformers.experts.combine", lambda *given: -combine(*given))
    assert main(["check", save(small_model("mixtral"), tmp_path), "--tokens", "2"]) == 1
    assert "DO NOT agree" in capsys.readouterr().out


def test_check_explains_a_dense_or_missing_model(tmp_path, capsys):
    dense = AutoModelForCausalLM.from_config(
        GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=96)
    )
    assert main(["check", save(dense, tmp_path / "dense")]) == 2
    assert "has no experts" in capsys.readouterr().err
    assert main(["check", str(tmp_path / "absent")]) == 2
    assert "cannot load" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "spoil", "cause"),
    [
        ("model.safetensors", lambda data: data[: len(data) // 2], "header|incomplete"),
        ("config.json", lambda data: data.replace(b'size": 32', b'size": "32"'), "hidden_size"),
        ("config.json", lambda data: data.replace(b"silu", b"sliu"), "sliu"),
        ("config.json", lambda data: data[:-9], "JSON"),
        ("tokenizer.json", lambda data: b"{}", "KeyError"),
    ],
)
def test_check_names_what_is_wrong_with_a_checkpoint(tmp_path, capsys, name, spoil, cause):
    folder = save(small_model("mixtral"), tmp_path)
    (tmp_path / name).write_bytes(spoil((tmp_path / name).read_bytes()))
    capsys.readouterr()
    assert main(["check", folder]) == 2
    assert re.match(
        f"moekit check: cannot load .*({cause})", capsys.readouterr().err.splitlines()[-1]
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--experts", "4"], "--top-k: expected at most 4"),
        (["--preset", "deepseek-v3", "--experts", "100"], "--experts: expected a multiple of"),
        (["expert_ffn", "--hidden", "100"], "--hidden: expected a multiple of 8"),
        (["--weights", "fp8"], "--weights: expected the operation expert_ffn"),
        (["--ranks", "2"], "unknown operation 'route'; choose from dispatch"),
        (["--vllm"], "--vllm: expected no operation"),
    ],
)
def test_bench_names_sizes_that_do_not_fit(capsys, arguments, cause):
    assert main(["bench", "route", *arguments]) == 2
    assert cause in capsys.readouterr().err


@pytest.fixture
def untimed(monkeypatch):
    monkeypatch.setattr("moekit._cli.bench.timing._SAMPLES", 1)
    monkeypatch.setattr("moekit._cli.bench.timing._MOST_SETS", 2)


def test_bench_writes_a_table_json_and_a_chart(tmp_path, capsys, device, untimed):
    data, chart = tmp_path / "times.json", tmp_path / "times.png"
    sizes = ["--preset", "qwen3", "deepseek-v3", "--hidden", "136", "--tokens", "5"]
    options = ["--logits", "bfloat16", "--no-compile", "--device", device]
    assert main(["bench", *sizes, *options, "--json", str(data), "--chart", str(chart)]) == 0
    results = json.loads(data.read_text())["results"]
    assert [result["operation"] for result in results[::2]] == list(OPERATIONS)
    assert all(result["microseconds"].keys() >= {"moekit", "copy", "PyTorch"} for result in results)
    assert capsys.readouterr().out.count("deepseek-v3 hidden=136") == len(OPERATIONS)
    assert chart.read_bytes().startswith(b"\x89PNG")


def test_bench_times_the_experts_in_each_format(tmp_path, capsys, untimed):
    """With ggml too, if MOEKIT_TEST_GGML names its library."""
    data, ggml = tmp_path / "times.json", os.environ.get("MOEKIT_TEST_GGML")
    sizes = ["--experts", "8", "--hidden", "256", "--expert-width", "256", "--tokens", "3"]
    sizes += ["--weights", *list(WEIGHTS)[1:]]
    command = ["bench", "expert_ffn", *sizes, "--no-compile", "--device", "cpu"]
    assert main([*command, "--json", str(data), *(["--ggml", ggml] if ggml else [])]) == 0
    for form, result in zip(
        list(WEIGHTS)[1:], json.loads(data.read_text())["results"], strict=True
    ):
        times = result["microseconds"]
        assert result["preset"].endswith(form) and "moekit bfloat16" in times
        assert ("moekit 8-bit" in times) == (form not in ("transposed", "fp8"))
        assert ("ggml" in times) == (bool(ggml) and form in ("mxfp4", "int4"))
    assert main([*command, "--ggml", str(tmp_path / "libggml.so")]) == 2
    assert "libggml.so: cannot open" in capsys.readouterr().err


def test_bench_times_both_passes(tmp_path, capsys, device, untimed):
    sizes = ["--experts", "8", "--hidden", "64", "--tokens", "3", "--device", device]
    command = ["bench", "expert_ffn", "--backward", "--no-compile", *sizes]
    chart = tmp_path / "times.svg"
    assert main([*command, "--weights", "transposed", "int4", "--chart", str(chart)]) == 0
    assert (
        "forward and backward" in capsys.readouterr().out and "int4, 3 tokens" in chart.read_text()
    )
    assert main(["bench", "route", "--backward"]) == 2
    assert "--backward: expected the operation expert_ffn" in capsys.readouterr().err


def test_bench_times_ranks_and_reports_as_it_goes(tmp_path, capsys, device, monkeypatch):
    monkeypatch.setattr("moekit._cli.bench.timing.ROUNDS", 2)
    data, sizes = tmp_path / "times.json", ["--experts", "9", "--hidden", "128", "--tokens", "3"]
    command = ["bench", "--ranks", "2", *sizes, "--expert-width", "8", "--device", device]
    assert main([*command, "--json", str(data)]) == 0
    assert capsys.readouterr().err.count("times as fast as one rank") == 2
    data.unlink()
    monkeypatch.setattr(moekit, "expert_ffn", lambda x, *_: x + 1)
    assert main([*command, "--json", str(data)]) == 2
    assert "moekit and one rank give different answers" in capsys.readouterr().err
    assert [each["operation"] for each in json.loads(data.read_text())["results"]] == ["dispatch"]


def test_bench_times_a_whole_model(tmp_path, capsys, device, monkeypatch):
    monkeypatch.setattr("moekit._cli.bench.timing._RUNS", 1)
    monkeypatch.setattr("moekit._cli.bench.model._NEW_TOKENS", 2)
    small_model("qwen3_moe", moe_intermediate_size=32).save_pretrained(tmp_path / "model")
    data, chart = tmp_path / "times.json", tmp_path / "times.png"
    command = ["bench", "--model", str(tmp_path / "model"), "--no-compile", "--device", device]
    command += ["--layers", "1", "--tokens", "40"]
    assert main([*command, "--weights", "mxfp4", "--json", str(data), "--chart", str(chart)]) == 0
    rows = json.loads(data.read_text())["results"]
    assert rows["moekit"].keys() == {"generate", "prefill", "train", "weights", "kept"}
    assert rows["moekit"]["kept"] < rows["stock grouped_mm"]["kept"]
    assert rows["moekit mxfp4"]["weights"] < rows["moekit"]["weights"]
    assert "1 layers, 40 tokens" in capsys.readouterr().out and chart.exists()
    monkeypatch.setattr("moekit._transformers.experts.run", lambda _, __, x, *___: x * torch.nan)
    assert main(command) == 2
    assert "moekit and the stock model give different answers" in capsys.readouterr().err


def test_bench_times_torch_compile(capsys, untimed):
    assert main(["bench", "activate", "--tokens", "2", "--skew"]) == 0
    assert "torch.compile" in capsys.readouterr().out


def test_bench_refuses_a_wrong_answer_and_an_existing_file(tmp_path, capsys, monkeypatch):
    (kept := tmp_path / "kept.json").write_text("mine")
    assert main(["bench", "--json", str(kept)]) == 2
    assert kept.read_text() == "mine" and "exists" in capsys.readouterr().err
    monkeypatch.setattr(moekit, "activate", lambda x: torch.zeros_like(x.chunk(2, -1)[0]))
    assert main(["bench", "activate", "--tokens", "2"]) == 2
    assert "different answers" in capsys.readouterr().err


def test_the_training_example():
    done = subprocess.run(
        [sys.executable, ROOT / "examples/train.py", "150"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count(": yes") == 3
