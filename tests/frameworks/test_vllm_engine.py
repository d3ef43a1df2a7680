"""The whole engine, which finds moekit by its entry point and loads checkpoints by itself."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import pytest
import torch
from safetensors.torch import save_file
from vllm_checkpoints import write
from vllm_engine import ON_GPU, SETTINGS, environment, generate

import moekit

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPTS = [[(37 * n + length) % 500 + 2 for n in range(length)] for length in (1, 9, 40)]
GRAPHS = {"compilation_config": {"cudagraph_mode": "FULL_AND_PIECEWISE"}} if ON_GPU else {}
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 1}
needs_stock = pytest.mark.skipif(
    not ON_GPU and not version("vllm").startswith("0.26."),
    reason="this vLLM's own experts need its CPU build",
)


@torch.no_grad()
def error(answers, reference, prompts=PROMPTS):
    """The median step's distance from transformers, as rounding may change a few tokens' routes."""
    distances = []
    for prompt, steps in zip(prompts, answers, strict=True):
        tokens = torch.tensor([prompt + [token for token, _ in steps[:-1]]])
        expected = reference(tokens).logits[0, len(prompt) - 1 :].log_softmax(-1)
        for row, (_, best) in zip(expected, steps, strict=True):
            distances.append((row[list(best)] - torch.tensor(list(best.values()))).abs().mean())
    return torch.stack(distances).median().item()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def check(folder, family, scheme=None, **settings):
    if family == "glm":  # its chosen experts weigh alike, and bfloat16 swaps too many of them
        settings["dtype"] = "float32"
    reference = write(folder, family, scheme)
    answers, log = generate(folder, PROMPTS, 8, **settings)
    assert "moekit runs" in log and "moekit leaves" not in log
    # bfloat16 gives about 0.005. Rounding the experts to FP8 moves a model by 0.018.
    bound = 1e-4 if settings.get("dtype") == "float32" else 0.012
    # Rounding the prefill's tokens too gives 0.007, and experts that are 5% off 0.018.
    rounds_tokens = ON_GPU and "fp8" in str(scheme)  # in the prefill, as stock does
    assert error(answers, reference) < (0.015 if rounds_tokens else bound)
    return answers, reference


@pytest.mark.parametrize(
    ("family", "scheme"),
    [
        ("qwen2", None),
        ("glm", None),
        ("gpt-oss", None),
        ("gpt-oss", "mxfp4"),
        *(("qwen3", scheme) for scheme in ("fp8", "compressed-fp8")),
        *(("qwen3", scheme) for scheme in ("compressed-int4", "compressed-mxfp4")),
        *(("qwen3", scheme) for scheme in ("modelopt-nvfp4", "compressed-nvfp4", "gptq", "awq")),
        *(("qwen3", scheme) for scheme in ("fp8-tensor", "compressed-fp8-row")),
    ],
)
def test_a_checkpoint(tmp_path, family, scheme):
    check(tmp_path, family, scheme)


@pytest.mark.parametrize(
    ("family", "format"),
    [
        *(("qwen3", format) for format in ("fp8", "fp8-row", "fp8-tensor", "fp8-32")),
        *(("qwen3", format) for format in ("mxfp4", "nvfp4", "int4-zero_points")),
        ("granite", "int4"),
        ("granite", "fp8"),
        ("gpt-oss", "mxfp4"),
    ],
)
def test_what_moekit_saves(tmp_path, family, format):
    format, _, variant = format.partition("-")
    options = {"": {}, "32": {"group": 32}, "zero_points": {"zero_points": True}}
    options = options.get(variant, {"group": variant})
    if family == "granite" and version("vllm").startswith("0.26."):
        pytest.skip("this vLLM has other names for Granite's single experts, and raises KeyError")
    write(tmp_path / "floats", family)
    model = moekit.load(tmp_path / "floats", quantize=format, **options)
    model.save_pretrained(tmp_path / "saved", max_shard_size="1MB")
    answers, log = generate(tmp_path / "saved", PROMPTS, 8)
    assert "moekit runs" in log and "moekit leaves" not in log
    assert error(answers, model.to(torch.float32)) < 0.015


def test_quantising_while_loading(gpu, tmp_path):
    """vLLM rounds the attention's weights and tokens too, which it can only on a GPU."""
    reference = write(tmp_path, "qwen3")
    answers, log = generate(tmp_path, PROMPTS, 8, quantization="fp8", enforce_eager=True)
    assert "moekit runs the fp8" in log and "moekit leaves" not in log
    stock, _ = generate(tmp_path, PROMPTS, 8, switch="0", quantization="fp8", enforce_eager=True)
    assert error(answers, reference) < 1.5 * error(stock, reference)


def test_float16(tmp_path):
    check(tmp_path, "qwen3", dtype="float16")


@pytest.mark.skipif(version("vllm").startswith("0.26."), reason="any LoRA leaves it the experts")
def test_a_lora_on_the_router_alone(tmp_path):
    reference, factors = write(tmp_path, "qwen3"), {}
    for name, weight in reference.named_parameters():
        if name.endswith("mlp.gate.weight"):
            a, b = torch.randn(8, weight.shape[1]).bfloat16() / 8, torch.eye(8).bfloat16()
            start = f"base_model.model.{name.removesuffix('weight')}"
            factors |= {f"{start}lora_A.weight": a, f"{start}lora_B.weight": b}
            weight.data += b @ a
    (folder := tmp_path / "adapter").mkdir()
    save_file(factors, folder / "adapter_model.safetensors")
    config = {"r": 8, "lora_alpha": 8, "target_modules": ["gate"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    answers, log = generate(tmp_path, PROMPTS, 8, enable_lora=True, lora_target_modules=["gate"])
    assert "moekit runs" in log and "moekit leaves" not in log
    assert error(answers, reference) < 0.012


def test_compiled(tmp_path):
    check(tmp_path, "glm", enforce_eager=False)


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs, or none")
@pytest.mark.parametrize(
    ("family", "scheme", "by_expert"),
    [("glm", None, True), ("qwen3", "compressed-int4", False), ("gpt-oss", "mxfp4", False)],
)
def test_two_ranks(tmp_path, family, scheme, by_expert):
    check(tmp_path, family, scheme, tensor_parallel_size=2, enable_expert_parallel=by_expert)


@pytest.mark.parametrize(
    ("family", "by_expert", "width"), [("qwen3", True, 1), ("qwen2", False, 1), ("qwen3", True, 2)]
)
def test_data_parallelism(tmp_path, family, by_expert, width):
    """Each rank has prompts of its own, so their batches differ, and one ends first. With tensor
    parallelism too, vLLM also splits each batch by sequence."""
    if 0 < torch.cuda.device_count() < 2 * width:
        pytest.skip(f"needs {2 * width} GPUs, or none")
    settings = {"enable_expert_parallel": by_expert, "tensor_parallel_size": width}
    reference, port = write(tmp_path, family), str(free_port())
    shares = PROMPTS[:2], PROMPTS[2:]

    def as_rank(rank):
        place = {"VLLM_DP_SIZE": "2", "VLLM_DP_RANK": str(rank)}
        place["VLLM_DP_RANK_LOCAL"] = str(rank if ON_GPU else 0)  # a GPU, or a NUMA node
        place |= {"VLLM_DP_MASTER_IP": "127.0.0.1", "VLLM_DP_MASTER_PORT": port}
        place["VLLM_ENABLE_V1_MULTIPROCESSING"] = "1"  # whose loop keeps an idle rank in step
        return generate(tmp_path, shares[rank], 8 - 4 * rank, "1", place, **settings)

    with ThreadPoolExecutor() as ranks:
        (first, log), (second, _) = ranks.map(as_rank, (0, 1))
    assert "moekit runs" in log and "moekit leaves" not in log
    assert error(first, reference, shares[0]) < 0.012 > error(second, reference, shares[1])


@pytest.mark.parametrize("scheme", [None, "fp8"])
def test_cuda_graphs_match_stock(gpu, tmp_path, scheme):
    ours, reference = check(tmp_path, "qwen3", scheme, **GRAPHS)
    stock, log = generate(tmp_path, PROMPTS, 8, switch="0", **GRAPHS)
    assert "moekit runs" not in log and "Capturing CUDA graphs" in log
    assert error(ours, reference) < 1.5 * error(stock, reference)
    # Stock rounds the tokens to FP8 at every step, which gives 0.015.
    assert error(stock, reference) < (0.03 if scheme else 0.012)


@pytest.mark.parametrize(
    ("family", "scheme", "settings"),
    [
        ("qwen3", "modelopt-nvfp4", GRAPHS),
        ("gpt-oss", "mxfp4", {}),
        ("qwen3", "gptq", {"speculative_config": NGRAM}),
        ("qwen3", "awq", {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
    ],
    ids=["graphs", "biases", "speculation", "two ranks"],
)
def test_experts_in_host_memory(tmp_path, family, scheme, settings):
    """The one setting turns the plug-in on too. The pool holds about a quarter."""
    if "speculative_config" in settings and not ON_GPU:
        pytest.skip("vLLM's CPU build has operators of its own for this")
    if "tensor_parallel_size" in settings and torch.cuda.device_count() == 1:
        pytest.skip("needs two GPUs, or none")
    reference, variables = write(tmp_path, family, scheme), {"VLLM_MOEKIT_EXPERT_MEMORY": "450KiB"}
    answers, log = generate(tmp_path, PROMPTS, 24, "", variables, **settings)
    assert "2 layers' experts in host memory" in log and "moekit leaves" not in log
    assert error(answers, reference) < 0.012


@needs_stock
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_real_model_gives_stocks_tokens(dtype):
    prompts = ["The capital of France is", "def fibonacci(n):", "Water boils at"]
    ours, our_log = generate(GRANITE, prompts, 24, dtype=dtype)
    stock, stock_log = generate(GRANITE, prompts, 24, switch="", dtype=dtype)
    assert "moekit runs" in our_log and "moekit runs" not in stock_log
    # These logits are 1/8 apart in bfloat16, so rounding decides between the closest two.
    step = 0.13 if dtype == "bfloat16" else 5e-5
    for our_steps, stock_steps in zip(ours, stock, strict=True):
        for (token, our_best), (expected, stock_best) in zip(our_steps, stock_steps, strict=True):
            assert abs(our_best[token] - stock_best[token]) < 2 * step  # one for each engine
            if token != expected:
                assert dtype == "bfloat16" and stock_best[expected] - stock_best[token] < step
                break


def ask(server, port, request):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    url, headers = f"http://127.0.0.1:{port}/v1/completions", {"Content-Type": "application/json"}
    deadline = time.monotonic() + 900
    while server.poll() is None and time.monotonic() < deadline:
        try:
            body = json.dumps(request).encode()
            return json.load(direct.open(urllib.request.Request(url, body, headers), timeout=300))
        except urllib.error.URLError as refusal:
            if not isinstance(refusal.reason, ConnectionRefusedError):
                raise
            time.sleep(1)
    return None


def test_serve(tmp_path):
    folder, prompt = tmp_path / "model", PROMPTS[1]
    logits = write(folder, "qwen3", None)(torch.tensor([prompt])).logits[0, -1]
    port = free_port()
    flags = [
        f"--{name.replace('_', '-')}" + ("" if value is True else f"={json.dumps(value)}")
        for name, value in SETTINGS.items()
        if value
    ]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", folder, *flags]
    log = tmp_path / "log"
    with log.open("w") as file:
        server = subprocess.Popen(
            [*command, "--skip-tokenizer-init", "--host=127.0.0.1", f"--port={port}"],
            env=environment("1", SETTINGS),
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    try:
        request = {"prompt": prompt, "temperature": 0, "max_tokens": 1, "return_token_ids": True}
        answer = ask(server, port, request)
    finally:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGTERM)
        server.wait(120)
    assert answer, log.read_text()[-6000:]
    (token,) = answer["choices"][0]["token_ids"]
    assert logits[token] > logits.max() - 0.05 and "moekit runs" in log.read_text()
