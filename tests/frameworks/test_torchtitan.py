import json
import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest
import titan_trainer
import torch
from torchtitan.config.override import OverrideConfig, apply_overrides
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.models.common.activation import SiTUGLU
from torchtitan.models.common.moe import RoutedExperts
from torchtitan.models.common.nn_modules import RMSNorm
from torchtitan.models.gpt_oss import flavors as gpt_oss
from torchtitan.models.qwen3 import flavors as qwen3

from moekit.compat.torchtitan import experts

OVERRIDE = "moekit.compat.torchtitan.experts"
DEVICE = "cuda" if titan_trainer.ON_GPU else "cpu"


def debug_model(family):
    flavors, name = {"qwen3": (qwen3, "debugmodel_moe"), "gpt-oss": (gpt_oss, "debugmodel")}[family]
    return flavors.build_model_config(name, parallelism=ParallelismConfig(), attn_backend="flex")


def layers(model):
    return [config for _, config, _, _ in model.traverse(RoutedExperts.Config)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("family", "norm"), [("qwen3", 0), ("gpt-oss", 0), ("gpt-oss", 1)])
def test_outputs_and_gradients(family, norm, dtype):
    config = layers(debug_model(family))[0]
    hidden, count, top_k = config.w13.in_features, config.w13.group_size, 4
    if norm:
        config.output_postprocess = RMSNorm.Config(normalized_shape=hidden)
    config.token_dispatcher.top_k = top_k
    stock, ours = (each.build().to(DEVICE, dtype) for each in (config, experts(config)))
    for parameter in stock.parameters():
        parameter.data.normal_(std=0.2)  # enough to reach gpt-oss's limit
    ours.load_state_dict(stock.state_dict())
    x = torch.randn(40, hidden, dtype=dtype, device=DEVICE)
    scores, ids = torch.rand(40, count, device=DEVICE).topk(top_k)
    grad, results = torch.randn_like(x), []
    for module in ours, stock:
        leaves = [x.clone().requires_grad_(), scores.clone().requires_grad_()]
        with torch.compiler.set_stance("force_eager"):
            y = module(*leaves, ids, ids.flatten().bincount(minlength=count))
        results.append([y, *torch.autograd.grad(y, [*leaves, *module.parameters()], grad)])
    assert type(ours) is not type(stock)
    for got, expected in zip(*results, strict=True):
        # Both round to bfloat16, at different points, which also moves values across the limit.
        assert got.dtype == expected.dtype
        assert (got - expected).float().norm() < 0.03 * expected.float().norm()


def test_a_layer_that_moekit_cannot_run_stays(caplog):
    model = debug_model("qwen3")
    layers(model)[1].activation_fn = SiTUGLU.Config()
    with caplog.at_level(logging.WARNING):
        apply_overrides(OverrideConfig(imports=[OVERRIDE]), model)
    stayed = [n for n, config in enumerate(layers(model)) if type(config) is RoutedExperts.Config]
    assert stayed == [1]
    assert caplog.messages == [
        "moekit leaves a layer to torchtitan: its activation_fn is a SiTUGLU.Config"
    ]


@pytest.fixture
def assets(tmp_path):
    """The text and the tokenizer that the debug recipes look for: the licence, by letter."""
    text = (Path(__file__).parents[2] / "LICENSE").read_text()
    data, folder = (tmp_path / "tests" / "assets" / name for name in ("c4_test", "tokenizer"))
    data.mkdir(parents=True)
    folder.mkdir()
    lines = [json.dumps({"text": " ".join(part.split())}) for part in text.strip().split("\n\n")]
    (data / "data.json").write_text("\n".join(lines))
    letters = {letter: n for n, letter in enumerate(["<s>", "</s>", *sorted(set(text))])}
    model = {"type": "BPE", "vocab": letters, "merges": []}
    (folder / "tokenizer.json").write_text(json.dumps({"version": "1.0", "model": model}))
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    return tmp_path


def train(folder, recipe, ranks, *flags):
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    eager = {} if titan_trainer.ON_GPU else {"TORCHDYNAMO_DISABLE": "1"}
    run = subprocess.run(
        [
            sys.executable,
            *launcher,
            titan_trainer.__file__,
            "--module=titan_trainer",
            recipe,
            *flags,
        ],
        cwd=folder,
        env=os.environ
        | eager
        | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "cache")},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=1200,
    )
    assert run.returncode == 0, run.stdout[-9000:]
    return torch.tensor(json.loads((folder / "steps.json").read_text())), run.stdout


@pytest.mark.parametrize(
    ("model", "ranks"), [("deepseek_v3", 1), ("gpt_oss", 1), ("deepseek_v3", 2)]
)
def test_the_trainer_follows_stocks_loss(assets, model, ranks):
    if 0 < torch.cuda.device_count() < ranks:
        pytest.skip("needs two GPUs, or none")
    ours, log = train(assets, f"--config={model}", ranks, f"--override={OVERRIDE}")
    stock, _ = train(assets, f"--config={model}", ranks)
    assert "MoekitExperts" in log and not torch.equal(ours, stock)
    assert len(ours) == 6 and stock[-1, 0] < stock[0, 0] - 0.3
    torch.testing.assert_close(ours[:, 0], stock[:, 0], atol=0.01, rtol=0)
    torch.testing.assert_close(ours[:, 1], stock[:, 1], atol=0, rtol=0.02)
