"""One of two processes that train a packed model under DDP and FSDP2, beside one on its own."""

import sys
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from deadline import HUNG
from peft import LoraConfig, get_peft_model
from small_models import random_tokens
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import moekit

SHARDS_INTEGERS = torch.__version__ >= "2.14"


def step(model, tokens):
    output = model(input_ids=tokens, labels=tokens, use_cache=False)
    output.loss.backward()
    gradients = [p.grad for p in model.parameters() if p.requires_grad]
    return output.logits, [g.full_tensor() if isinstance(g, DTensor) else g for g in gradients]


def sharded(model, **options):
    if not SHARDS_INTEGERS:
        options["ignored_params"] = {p for p in model.parameters() if not p.is_floating_point()}
    for part in *model.get_decoder().layers, model:
        fully_shard(part, mesh=dist.init_device_mesh("cpu", (2,)), **options)
    return model


def main(folder, rank):
    store = f"file://{folder}/store"
    dist.init_process_group("gloo", store, timedelta(seconds=HUNG), world_size=2, rank=rank)
    torch.manual_seed(0)
    tokens = random_tokens()

    def load():
        return moekit.load(folder / "floats", quantize="nvfp4")

    alone = load()
    expected = step(alone, tokens)

    model = DistributedDataParallel(load())
    with mock.patch.object(dist, "_broadcast_coalesced", wraps=dist._broadcast_coalesced) as sent:
        assert_close(step(model, tokens), expected)
    assert all(t.dtype != torch.uint8 for call in sent.call_args_list for t in call.args[1])

    model = sharded(load())
    for name, part in model.named_parameters():
        if SHARDS_INTEGERS or part.is_floating_point():
            assert len(part.to_local()) <= (len(part) + 1) // 2, name
    assert not [name for name, _ in model.named_buffers() if "experts" in name]
    assert_close(step(model, tokens), expected)
    whole = StateDictOptions(full_state_dict=True)
    assert_close(get_model_state_dict(model, options=whole), alone.state_dict(), rtol=0, atol=0)
    set_model_state_dict(model, alone.state_dict(), options=whole)
    model.save_pretrained(folder / "saved")
    dist.barrier()
    assert_close(moekit.load(folder / "saved").state_dict(), alone.state_dict(), rtol=0, atol=0)

    model, halved = sharded(load(), mp_policy=MixedPrecisionPolicy(torch.bfloat16)), load()
    for part in halved.parameters():  # the policy leaves buffers as they are
        part.data = part.data.bfloat16() if part.requires_grad else part.data
    assert torch.equal(step(model, tokens)[0], step(halved, tokens)[0])

    def adapted():
        torch.manual_seed(1)
        settings = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
        return get_peft_model(load(), settings)

    own = [random_tokens() for _ in range(2)]
    results = [step(adapted(), each) for each in own]
    mean = [(a + b) / 2 for a, b in zip(results[0][1], results[1][1], strict=True)]
    for wrap in DistributedDataParallel, sharded:
        assert_close(step(wrap(adapted()), own[rank]), (results[rank][0], mean))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
