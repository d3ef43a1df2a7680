"""One of two processes that shard stock and patched models in each way, and compare them."""

import os
import sys
import warnings
from datetime import timedelta
from functools import partial
from itertools import product
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from deadline import HUNG
from manual import sample_with
from small_models import (
    ROUTER_KINDS,
    logits_and_gradients,
    operations_run,
    random_tokens,
    runs_moekit,
)
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, logging
from transformers.distributed import DistributedConfig

import moekit


def parts_of(model):
    """Layers, and within them the router and the experts, each to be a unit of its own."""
    blocks = [layer.mlp for layer in model.model.layers]
    inner = [
        part for block in blocks for name, part in block.named_children() if "shared" not in name
    ]
    return inner + list(model.model.layers)


def fsdp1(model, by_parts, **options):
    policy = ModuleWrapPolicy(map(type, parts_of(model))) if by_parts else None
    return FullyShardedDataParallel(
        model, auto_wrap_policy=policy, device_id=torch.device("cpu"), **options
    )


def fsdp2(model):
    for part in *parts_of(model), model:
        fully_shard(part)
    return model


WRAPPERS = {
    "DDP": DistributedDataParallel,
    "FSDP1": lambda model: fsdp1(model, False),
    "FSDP1 by parts": lambda model: fsdp1(model, True),
    "FSDP1 with the original parameters": lambda model: fsdp1(model, True, use_orig_params=True),
    "FSDP2": fsdp2,
}
CLOSE = dict(rtol=1e-4, atol=2e-5)
HAS_EP_SIZE = hasattr(DistributedConfig, "ep_size")
PLANS = {
    "tensor parallel": dict(tp_size=2),
    "expert parallel": dict(
        tp_size=2, **{"ep_size": 2} if HAS_EP_SIZE else {"enable_expert_parallel": True}
    ),
}
if HAS_EP_SIZE:
    PLANS["expert and data parallel"] = dict(fsdp_size=2, ep_size=2)


def results(model, tokens):
    # Llama 4's stock block cannot be trained under tensor parallelism.
    can_train = "Llama4" not in type(model).__name__
    logits, gradients = logits_and_gradients(model, tokens) if can_train else (None, {})
    with torch.no_grad():
        inferred = model(tokens).logits
    local = {n: g.to_local() if isinstance(g, DTensor) else g for n, g in gradients.items()}
    return logits, local, inferred


def compare(case, expected, model, tokens):
    print(case, flush=True)
    assert_close(results(model, tokens), expected, **CLOSE)
    with torch.no_grad():
        assert runs_moekit(lambda: model(tokens))
        with moekit.record(model) as routes:
            model(tokens.flip(1))
        with moekit.replay(model, routes, input_ids=tokens), moekit.record(model) as seen:
            model(tokens)
    assert len(routes) == 2
    assert_close(seen, routes)


def compare_exchange(load, family, plan, tokens):
    """`ep_implementation="moekit"`, around stock's experts and with ours, in several pieces."""
    stock = load(family, plan)
    expected = results(stock, tokens)
    for experts in "grouped_mm", "moekit":
        print(f"exchange, {family}, {plan}, {experts}", flush=True)
        model = load(family, plan | {"ep_implementation": "moekit"}, experts)
        with mock.patch("moekit._transformers.expert_parallel._PIECE_TOKENS", 4):
            with torch.inference_mode("fsdp_size" not in plan):  # one rank gets no token to send
                assert_close(model(tokens[:1, :1]).logits, stock(tokens[:1, :1]).logits, **CLOSE)
            assert_close(results(model, tokens), expected, **CLOSE)
            names = operations_run(partial(model, tokens))
        assert ("ep_expert_ffn" if experts == "moekit" else "ep_dispatch") in names, names


def main(folder):
    rank, store = int(os.environ["RANK"]), f"file://{folder}/store"
    dist.init_process_group("gloo", store, timedelta(seconds=HUNG), world_size=2, rank=rank)
    batches = random_tokens(), random_tokens()

    def load(family, plan=None, experts_implementation="grouped_mm"):
        plan = {"distributed_config": DistributedConfig(**plan)} if plan else {}
        name = (
            "eager"
            if family == "llama4_text" and experts_implementation != "moekit"
            else experts_implementation
        )
        return AutoModelForCausalLM.from_pretrained(
            folder / family, experts_implementation=name, **plan
        )

    # The first comes before any patch, so that its wrappers hold the stock methods.
    for (name, plan), family in product(reversed(PLANS.items()), (*ROUTER_KINDS, "llama4_text")):
        if family == "llama4_text" and "expert" in name:
            continue  # transformers has no plan for it that runs
        tokens = batches[rank if "fsdp_size" in plan else 0]
        stock = results(load(family, plan), tokens)
        compare(f"{name}, {family}", stock, moekit.patch(load(family, plan)), tokens)
        compare(f"{name}, {family}, by name", stock, load(family, plan, "moekit"), tokens)
    for plan, family in product(PLANS.values(), ROUTER_KINDS):
        if "ep_size" in plan:
            tokens = batches[rank][:, : 9 - 6 * rank] if "fsdp_size" in plan else batches[0]
            compare_exchange(load, family, plan, tokens)
    if any("ep_size" in plan for plan in PLANS.values()):
        names = globals() | {"name": folder / "qwen3_moe"}
        exec(sample_with("ep_size").replace("=8", "=2"), names)
        assert "ep_expert_ffn" in operations_run(partial(names["model"], batches[rank]))
    for (name, wrap), family in product(WRAPPERS.items(), ROUTER_KINDS):
        stock = results(wrap(load(family)), batches[rank])
        compare(f"{name}, {family}, before", stock, wrap(moekit.patch(load(family))), batches[rank])
        compare(f"{name}, {family}, after", stock, moekit.patch(wrap(load(family))), batches[rank])
    dist.destroy_process_group()
    print("passed")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable_progress_bar()
    torch.manual_seed(0)
    main(Path(sys.argv[1]))
