import inspect
import json
import logging
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import titan_trainer
import torch
from deadline import HUNG
from titan_transports import EXPERTS_SCORE, dispatcher_config
from torchtitan.config.override import OverrideConfig, apply_overrides, derive
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.models.common import activation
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


def twins(config, dtype=torch.float32):
    stock, ours = (each.build().to(DEVICE, dtype) for each in (config, experts(config)))
    for parameter in stock.parameters():
        parameter.data.normal_(std=0.2)  # enough to reach gpt-oss's limit
    ours.load_state_dict(stock.state_dict())
    assert type(ours) is not type(stock)
    return ours, stock


def inputs(module):
    count, dtype = module.w13.group_size, module.w13.weight.dtype
    x = torch.randn(40, module.w13.in_features, dtype=dtype, device=DEVICE)
    scores, ids = torch.rand(40, count, device=DEVICE).topk(module.token_dispatcher.top_k)
    routing_map = torch.zeros(40, count, dtype=torch.bool, device=DEVICE).scatter(1, ids, True)
    takes_map = "routing_map_TE" in inspect.signature(RoutedExperts.forward).parameters
    return x, scores, ids, routing_map if takes_map else routing_map.sum(0)


def compare(ours, stock):
    """Returns whether moekit ran."""
    x, scores, *routes = inputs(stock)
    grad, results = torch.randn_like(x), []
    for module in ours, stock:
        leaves = [x.clone().requires_grad_(), scores.clone().requires_grad_()]
        with torch.compiler.set_stance("force_eager"):
            y = module(*leaves, *routes)
        results.append([y, *torch.autograd.grad(y, [*leaves, *module.parameters()], grad)])
    for got, expected in zip(*results, strict=True):
        # Both round to bfloat16, at different points, which also moves values across the limit.
        assert got.dtype == expected.dtype
        assert (got - expected).float().norm() < 0.03 * expected.float().norm()
    return not torch.equal(results[0][0], results[1][0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("family", "norm"), [("qwen3", 0), ("gpt-oss", 0), ("gpt-oss", 1)])
@pytest.mark.parametrize(
    "dispatcher", ["Local", "AllToAll", "TorchAO", "DeepEP", "HybridEP", "HybridEP non-blocking"]
)
def test_outputs_and_gradients(monkeypatch, dispatcher, family, norm, dtype):
    config = layers(debug_model(family))[0]
    if norm:
        if dispatcher == "TorchAO" or ("non-blocking" in dispatcher and not EXPERTS_SCORE):
            pytest.skip("stock's norm reads the rows that nothing wrote")
        config.output_postprocess = RMSNorm.Config(normalized_shape=config.w13.in_features)
    sizes = {"num_experts": config.w13.group_size, "top_k": 4}
    config.token_dispatcher = dispatcher_config(dispatcher, monkeypatch, DEVICE, **sizes)
    assert compare(*twins(config, dtype))


def test_deepseek_v4s_limit():
    if not hasattr(activation, "LimitedSwiGLU"):
        pytest.skip("this torchtitan has no LimitedSwiGLU")
    config = layers(debug_model("qwen3"))[0]
    config.activation_fn = activation.LimitedSwiGLU.Config(limit=7.0)
    assert compare(*twins(config))


@pytest.mark.parametrize("norm", [False, True])
def test_one_graph_and_stocks_names(norm):
    config = layers(debug_model("qwen3"))[0]
    if norm:
        config.output_postprocess = RMSNorm.Config(normalized_shape=config.w13.in_features)
    ours, stock = twins(config)
    named = dict(zip(stock._cache_pos_arg_names(), inputs(stock), strict=True))
    assert ours._cache_pos_arg_names() == list(named)
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(**named), ours(*named.values()))


def test_a_part_that_changes_after_the_override_is_run(caplog):
    ours, stock = twins(layers(debug_model("qwen3"))[0])
    hooks = [each.w2.register_forward_hook(lambda _, __, y: 2 * y) for each in (ours, stock)]
    assert not compare(ours, stock) and not compare(ours, stock)
    for hook in hooks:
        hook.remove()
    assert compare(ours, stock)
    ours.activation_fn = stock.activation_fn = SiTUGLU.Config().build()
    assert not compare(ours, stock)
    reasons = [line.partition(": ")[2] for line in caplog.messages]
    assert reasons == ["its w2 has hooks", "its activation_fn is a SiTUGLU"]


def test_a_version_that_does_more_is_noticed(monkeypatch, caplog):
    config = layers(debug_model("qwen3"))[0]
    config.output_postprocess = RMSNorm.Config(normalized_shape=config.w13.in_features)
    ours, _ = twins(config)

    def forward(self, x, scores, ids, counts):
        return self.w2(2 * self.activation_fn(self.w13(x, counts), offsets=counts), counts)

    given = inputs(ours)
    monkeypatch.setattr(RoutedExperts, "forward", forward)
    with pytest.raises(NotImplementedError, match="more between w13 and w2 than the activation"):
        ours(*given)

    @dataclass(kw_only=True, slots=True)
    class Later(RoutedExperts.Config):
        dropout: float = 0.0

    assert type(experts(derive(config, Later))) is not Later
    assert type(experts(derive(config, Later, dropout=0.1))) is Later
    assert caplog.messages[0].endswith("moekit does not know its setting dropout")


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
        timeout=HUNG,
    )
    assert run.returncode == 0, run.stdout[-9000:]
    return *torch.load(folder / "steps.pt"), run.stdout


@pytest.mark.parametrize(
    ("model", "ranks"), [("deepseek_v3", 1), ("gpt_oss", 1), ("deepseek_v3", 2)]
)
def test_the_trainer_follows_stocks_loss(assets, model, ranks):
    if 0 < torch.cuda.device_count() < ranks:
        pytest.skip("needs two GPUs, or none")
    ours, our_gradients, log = train(assets, f"--config={model}", ranks, f"--override={OVERRIDE}")
    stock, gradients, _ = train(assets, f"--config={model}", ranks)
    assert "MoekitExperts" in log and "moekit leaves" not in log and not torch.equal(ours, stock)
    assert len(ours) == 6 and stock[-1, 0] < stock[0, 0] - 0.3
    # Twice what was measured. In gpt-oss, rounding changes a few routes and crosses the limit.
    loss, norm, worst = (0.008, 0.011, 0.25) if model == "gpt_oss" else (0.002, 0.001, 0.06)
    torch.testing.assert_close(ours[:, 0], stock[:, 0], atol=loss, rtol=0)
    torch.testing.assert_close(ours[:, 1], stock[:, 1], atol=0, rtol=norm)
    # The experts are a small part of those, so each parameter's first gradient is compared too.
    pairs = zip(our_gradients, gradients, strict=True)
    errors = torch.stack(
        [
            (got - expected).norm() / expected.norm()
            for got, expected in pairs
            if got.any() or expected.any()
        ]
    )
    assert errors.max() < worst and errors.median() < 0.02
