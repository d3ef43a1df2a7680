"""The back end inside llama.cpp's own programs, which `make test-llama` builds."""

import json
import os
import re
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

BUILD = Path(__file__).parents[2] / "build/ggml"
TOOLS = BUILD / "tools/bin"
SOURCE = Path(os.environ["LLAMA_CPP"])
MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
STOCK = {name: value for name, value in os.environ.items() if name != "GGML_BACKEND_PATH"}
# Named, so that a processor on which the back end would decline is tested too.
TYPES = "q2_k,q3_k,q4_0,q4_k,q5_0,q5_1,q5_k,q6_k,q8_0,iq4_nl,iq4_xs,mxfp4"
OURS = STOCK | {"GGML_BACKEND_PATH": str(BUILD / "new.so"), "MOEKIT_GGML_TYPES": TYPES}


def run(tool, *arguments, env=STOCK):
    """Its output, and its peak resident memory."""
    command = [TOOLS / tool, *map(str, arguments)]
    with subprocess.Popen(
        command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
    ) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, output[-4000:]
    return output, usage.ru_maxrss


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    file = BUILD / "granite-Q4_K_M.gguf"
    if not file.exists():
        from huggingface_hub import snapshot_download

        whole, part = tmp_path_factory.mktemp("model") / "bf16.gguf", file.with_suffix(".part")
        converter = sys.executable, SOURCE / "convert_hf_to_gguf.py"
        subprocess.run([*converter, snapshot_download(MODEL), "--outfile", whole], check=True)
        run("llama-quantize", whole, part, "Q4_K_M")
        part.rename(file)
        whole.unlink()
    return file


def test_backend_ops():
    operations = "MUL_MAT,MUL_MAT_ID,MUL_MAT_ID_FUSION,MUL_MAT_VEC_FUSION,ADD_ID"
    output, _ = run("test-backend-ops", "-b", "MOEKIT", "-o", operations, env=OURS)
    passed, cases = map(int, re.search(r"(\d+)/(\d+) tests passed", output).groups())
    print(f"\n{passed} of {cases} cases")
    assert passed == cases > 100


def test_divergence_and_memory(model, tmp_path):
    """Another order of summing flips some roundings and routes, so ggml differs from itself too."""
    logits = tmp_path / "logits"
    common = "-m", model, "-c", 512, "-b", 512, "--kl-divergence-base", logits, "-lv", 4
    run("llama-perplexity", *common, "-f", SOURCE / "docs/build.md", "--chunks", 4)

    def divergence(*arguments, env=STOCK):
        output, memory = run("llama-perplexity", *common, "--kl-divergence", *arguments, env=env)
        assert ("MOEKIT model buffer size" in output) == (env is OURS)
        return float(re.search(r"Mean +KLD: +(\S+)", output)[1]), memory

    own, stock_memory = divergence("--no-repack")
    ours, _ = divergence(env=OURS)
    # Without repacking, stock llama.cpp is at its smallest.
    _, memory = divergence("--no-repack", env=OURS)
    print(f"\nKL divergence {ours}, ggml's own {own}; {memory / stock_memory:.3f} of its memory")
    assert 0 < ours <= 2 * own
    assert memory < 1.03 * stock_memory


def briefly(model):
    return "-m", model, "-c", 64, "-b", 64, "-f", SOURCE / "docs/build.md", "--chunks", 1


def test_one_line_says_what_is_taken(model):
    output, _ = run("llama-perplexity", *briefly(model), env=OURS | {"MOEKIT_GGML_TYPES": "q6_k"})
    assert len(re.findall(r"^moekit .*: takes the CPU's matrices in q6_K, with", output, re.M)) == 1


def test_memory_without_mapping(model):
    """The model's embeddings are tied, and a twentieth of it."""
    arguments = *briefly(model), "--load-mode", "none", "--no-repack"
    _, stock = run("llama-perplexity", *arguments)
    _, ours = run("llama-perplexity", *arguments, env=OURS)
    assert ours < 1.03 * stock


def test_another_ggml_runs_as_stock(model):
    stock, _ = run("llama-perplexity", *briefly(model))
    misfit = OURS | {"GGML_BACKEND_PATH": str(BUILD / "old.so")}
    output, _ = run("llama-perplexity", *briefly(model), env=misfit)
    assert output.count("moekit: not used") == 1
    assert re.search(r"PPL = .*", stock)[0] in output


@pytest.fixture
def server(model, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    log = tmp_path / "log"
    command = [TOOLS / "llama-server", "-m", model, "--host", "127.0.0.1", "--port", str(port)]
    options = ["--offline", "--cpu-moe", "-np", "4", "-c", "2048", "-lv", "4"]
    with (
        log.open("w") as file,
        subprocess.Popen(command + options, env=OURS, stdout=file, stderr=file) as process,
    ):
        try:
            deadline = time.monotonic() + 600
            while "listening on" not in log.read_text() or "model loaded" not in log.read_text():
                assert process.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.2)
            assert "MOEKIT model buffer size" in log.read_text()
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


def test_server_answers_parallel_requests(server):
    capitals = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Egypt": "Cairo"}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(country):
        messages = [{"role": "user", "content": f"What is the capital of {country}?"}]
        body = json.dumps({"messages": messages, "temperature": 0, "max_tokens": 16}).encode()
        with direct.open(f"{server}/v1/chat/completions", body, timeout=600) as reply:
            return json.load(reply)["choices"][0]["message"]["content"]

    with ThreadPoolExecutor(len(capitals)) as pool:
        answers = list(pool.map(ask, capitals))
    assert all(city in text for city, text in zip(capitals.values(), answers, strict=True)), answers
