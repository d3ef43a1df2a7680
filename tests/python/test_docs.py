import re
from contextlib import nullcontext

import pytest
import torch
import transformers
from checkpoints import as_gpt_oss, rewrite
from conftest import present
from manual import PAGES, ROOT, samples
from small_models import random_tokens, small_model

import moekit

ALONE, WITH_MODELS = samples("python"), samples("py")
ELSEWHERE = {"MoELayer": "test_compat_megatron_experts.py", "ep_size": "stack_cases.py"}


@pytest.mark.parametrize("name", ALONE)
def test_sample_runs(name):
    names = {}
    exec(ALONE[name], names)
    assert "moekit" in names


def stand_in(folder, gguf_file):
    """A small model where `load` looks before it asks the hub, in the real one's format."""
    if gguf_file:
        from test_load_gguf import write

        folder.mkdir(parents=True)
        write("qwen3_moe", folder / gguf_file)
    elif "gpt-oss" in folder.name:
        small_model("gpt_oss", intermediate_size=64).save_pretrained(folder)
        rewrite(folder, as_gpt_oss, {"quant_method": "mxfp4"})
    else:
        sizes = {"hidden_size": 256, "moe_intermediate_size": 256, "num_hidden_layers": 1}
        small_model("qwen3_moe", **sizes).save_pretrained(folder)


@pytest.mark.parametrize(
    "name", [name for name, code in WITH_MODELS.items() if not any(w in code for w in ELSEWHERE)]
)
def test_sample_runs_on_small_models(name, tmp_path, monkeypatch):
    code = WITH_MODELS[name]
    if "expert_memory" in code or "cuda" in code:
        present("cuda")
    monkeypatch.chdir(tmp_path)
    named = dict(re.findall(r'"([\w.-]+/[\w.-]+)"(?:, gguf_file="(.*?)")?', code))
    for folder, gguf_file in (named | {"own": ""}).items():
        stand_in(tmp_path / folder, gguf_file)
    names = {"moekit": moekit, "torch": torch, "name": "own", "process_group": None}
    names["AutoModelForCausalLM"] = transformers.AutoModelForCausalLM
    names["model"] = moekit.load("own", quantize="int4")
    with torch.device("meta") if "nn.MoE" in code else nullcontext():  # its sizes are real
        exec(code, names)
    assert names["model"](random_tokens(names["model"].device)).logits.isfinite().all()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_make_targets_exist(page):
    text = page.read_text()
    for link in re.findall(r"]\(([^)#]+)", text):
        assert (page.parent / link).exists()
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"(?:^|`)make ([a-z-]+)", text, re.MULTILINE)) <= set(targets)
