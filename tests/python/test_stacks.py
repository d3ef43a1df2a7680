"""Patched models inside the packages that people train with, each beside the stock model."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from accelerate import cpu_offload, dispatch_model
from deadline import HUNG
from peft import LoraConfig, get_peft_model
from small_models import (
    ROUTER_KINDS,
    logits_and_gradients,
    random_tokens,
    runs_moekit,
    small_model,
)
from torch.nn.utils import parametrize
from torch.testing import assert_close
from transformers import Trainer, TrainingArguments

import moekit

CLOSE = dict(rtol=1e-4, atol=2e-5)
each_kind = pytest.mark.parametrize("family", ROUTER_KINDS)
either_order = pytest.mark.parametrize("patch_first", [True, False], ids=["before", "after"])


def stock_and_patched(family, wrap, patch_first, device="cpu"):
    def make(patch):
        torch.manual_seed(1)
        model = small_model(family, device)
        return wrap(patch(model)) if patch_first else patch(wrap(model))

    return make(lambda model: model), make(moekit.patch)


def router_name(family):
    return "router" if family in ("gpt_oss", "llama4_text") else "gate"


@each_kind
def test_trainer(family, tmp_path):
    data = [{"input_ids": row, "labels": row} for row in random_tokens(batch=8)]
    options = TrainingArguments(
        tmp_path,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        num_train_epochs=1,
        optim="sgd",
        learning_rate=0.1,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    models = stock_and_patched(family, lambda model: model, True)
    trainers = [Trainer(model, options, train_dataset=data) for model in models]
    trainers[0].train()
    assert runs_moekit(trainers[1].train)
    saved = type(models[0]).from_pretrained(tmp_path / "checkpoint-2")
    assert_close(saved.state_dict(), models[0].state_dict(), **CLOSE)
    assert moekit.describe(saved).count("not patched") == 4


@either_order
@pytest.mark.parametrize("router", ["lora", "whole"])
@pytest.mark.parametrize("family", [*ROUTER_KINDS, "llama4_text"])
def test_peft(family, router, patch_first, device):
    name = router_name(family)
    matrices = ["experts.gate_up_proj", "experts.down_proj"]
    config = LoraConfig(
        r=2,
        init_lora_weights=False,
        target_modules=[],
        target_parameters=matrices + [f"{name}.weight"] * (router == "lora"),
        modules_to_save=[name] * (router == "whole"),
    )

    def wrap(model):
        model = get_peft_model(model, copy.deepcopy(config))
        for name, parameter in model.named_parameters():
            if "modules_to_save" in name:
                parameter.data.normal_(0, 0.3)
        return model

    (stock, model), tokens = (
        stock_and_patched(family, wrap, patch_first, device),
        random_tokens(device),
    )
    expected = logits_and_gradients(stock, tokens)
    assert_close(logits_and_gradients(model, tokens), expected, **CLOSE)
    assert any(name in key for key in expected[1]) and runs_moekit(lambda: model(tokens))
    assert moekit.describe(model).count("route (") == 2

    sampler = moekit.patch(small_model(family, device))
    with moekit.record(sampler) as routes:
        sampler(tokens)
    with moekit.replay(model, routes), moekit.record(model) as seen:
        model(tokens)
    assert_close(list(seen.values()), list(routes.values()))
    with model.disable_adapter(), stock.disable_adapter():
        assert_close(model(tokens).logits, stock(tokens).logits, **CLOSE)
    assert_close(model.merge_and_unload()(tokens).logits, expected[0], **CLOSE)


@either_order
@each_kind
def test_parametrisations(family, patch_first):
    def wrap(model):
        for block in (layer.mlp for layer in model.model.layers):
            for module in block.get_submodule(router_name(family)), block.experts:
                for name, _ in list(module.named_parameters()):
                    parametrize.register_parametrization(module, name, torch.nn.Softsign())
        return model

    (stock, model), tokens = stock_and_patched(family, wrap, patch_first), random_tokens()
    assert_close(logits_and_gradients(model, tokens), logits_and_gradients(stock, tokens), **CLOSE)
    assert runs_moekit(lambda: model(tokens))


@either_order
@pytest.mark.parametrize("where", ["disk", "cpu"])
@pytest.mark.parametrize("family", [*ROUTER_KINDS, "ernie4_5_moe", "gemma4_text", "llama4_text"])
def test_offload(family, where, patch_first, tmp_path_factory):
    def wrap(model):
        if where == "cpu" and family != "llama4_text":  # whose stock embedding fails there
            return cpu_offload(model, torch.device("cpu"), offload_buffers=True)
        places = {name: "cpu" for name, _ in model.named_modules() if name.count(".") == 1}
        places |= {"lm_head": "cpu", "model.layers": "disk"}
        return dispatch_model(model, places, offload_dir=tmp_path_factory.mktemp("offload"))

    (stock, model), tokens = stock_and_patched(family, wrap, patch_first), random_tokens()
    assert all(p.is_meta for p in model.model.layers.parameters())
    assert_close(model(tokens).logits, stock(tokens).logits, **CLOSE)
    assert runs_moekit(lambda: model(tokens))
    assert_close(moekit.unpatch(model)(tokens).logits, stock(tokens).logits)


def test_weights_off_alignment_as_when_mapped_from_a_file():
    def wrap(model):
        for weight in model.model.layers[0].mlp.experts.parameters():
            weight.data = torch.cat([torch.zeros(2), weight.flatten()])[2:].view_as(weight).detach()
        return model

    (stock, model), tokens = stock_and_patched("gpt_oss", wrap, True), random_tokens()
    assert_close(logits_and_gradients(model, tokens), logits_and_gradients(stock, tokens), **CLOSE)


@each_kind
def test_a_replica_uses_its_own_weights(family):
    """What nn.DataParallel does for each GPU."""

    def replica(module):
        twin = module._replicate_for_data_parallel()
        for name, parameter in module._parameters.items():
            setattr(twin, name, None if parameter is None else -parameter)
        for name, child in module.named_children():
            setattr(twin, name, replica(child))
        return twin

    x = torch.randn(2, 5, 32)
    stock, block = (
        replica(m.model.layers[0].mlp) for m in stock_and_patched(family, lambda m: m, True)
    )
    assert_close(block(x), stock(x), **CLOSE)
    assert runs_moekit(lambda: block(x))


@each_kind
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(family, reentrant, device):
    def wrap(model):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model.train()

    (stock, model), tokens = stock_and_patched(family, wrap, True, device), random_tokens(device)
    assert_close(logits_and_gradients(model, tokens), logits_and_gradients(stock, tokens), **CLOSE)


@pytest.mark.parametrize(
    ("family", "batch_invariant"),
    [*((family, False) for family in (*ROUTER_KINDS, "ernie4_5_moe")), ("llama4_text", True)],
)
def test_compile_and_export(family, batch_invariant, device):
    stock, tokens = small_model(family, device, num_hidden_layers=1), random_tokens(device)
    model = moekit.patch(copy.deepcopy(stock), batch_invariant=batch_invariant)
    expected = logits_and_gradients(stock, tokens)
    program = torch.export.export(model, (tokens,), {"use_cache": False})
    assert "moekit.route" in str(program.graph_module.print_readable(False))
    assert_close(program.module()(tokens, use_cache=False).logits, expected[0], **CLOSE)
    model.model.layers[0].compile(fullgraph=True, backend="aot_eager")
    assert_close(logits_and_gradients(model, tokens), expected, **CLOSE)
    assert runs_moekit(lambda: model(tokens, use_cache=False))


def test_like_blocks_compile_once():
    model, graphs = moekit.patch(small_model("deepseek_v3")), []
    backend = lambda graph, _: graphs.append(graph) or graph  # noqa: E731
    for layer in model.model.layers:
        layer.mlp.compile(fullgraph=True, backend=backend)
        layer.mlp(torch.randn(1, 3, 32))
    assert len(graphs) == 1


def test_two_processes(tmp_path):
    for family in *ROUTER_KINDS, "llama4_text":
        small_model(family).save_pretrained(tmp_path / family)
    variables = {"WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    ranks = [
        subprocess.Popen(
            [sys.executable, Path(__file__).with_name("stack_cases.py"), tmp_path],
            env=os.environ
            | variables
            | {"RANK": rank, "LOCAL_RANK": rank, "CUDA_VISIBLE_DEVICES": ""},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in "01"
    ]
    try:
        output = "".join(rank.communicate(timeout=HUNG)[0] for rank in ranks)
    finally:
        for rank in ranks:
            rank.terminate()
    assert output.splitlines().count("passed") == 2, output
