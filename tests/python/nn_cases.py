"""What one of several processes checks of a sharded `moekit.nn.MoE`, beside a whole one."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import moekit

HIDDEN, EXPERTS, TOKENS = 12, 8, 7
FULL = StateDictOptions(full_state_dict=True)


def make_model(device, group, seed=0):
    torch.manual_seed(seed)
    options = {"shared_width": 6, "shared_gate": True, "bias_rate": 0.1, "max_tokens": 4}
    with torch.device(device):
        blocks = (moekit.nn.MoE(HIDDEN, 6, EXPERTS, 2, group, **options) for _ in range(2))
        return nn.Sequential(nn.Linear(HIDDEN, HIDDEN), *blocks)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def batches(device):
    random = torch.Generator().manual_seed(1)
    return torch.randn(dist.get_world_size(), TOKENS, HIDDEN, generator=random).to(device)


def check_training_step(device, model, wrapped):
    x, single = batches(device), make_model(device, None)
    (single(x) - x).square().mean().backward()
    (wrapped(x[dist.get_rank()]) - x[dist.get_rank()]).square().mean().backward()
    for ours, theirs in zip(model.parameters(), single.parameters(), strict=True):
        assert torch.equal(whole(ours), theirs)
        torch.testing.assert_close(whole(ours.grad), theirs.grad, atol=1e-7, rtol=1e-4)
    assert torch.equal(model[1].update_bias(dist.group.WORLD), single[1].update_bias())
    assert model[1].bias.any() and torch.equal(model[1].bias, single[1].bias)


def with_ddp(device):
    model = make_model(device, dist.group.WORLD)
    assert model[1].experts.shards.ep is model[2].experts.shards.ep
    with pytest.raises(RuntimeError):  # rather than give every rank the experts of rank 0
        nn.parallel.DistributedDataParallel(copy.deepcopy(model))
    assert len(moekit.nn.keep_sharded(model)) == 4
    check_training_step(device, model, nn.parallel.DistributedDataParallel(model))


def with_fsdp(device):
    ranks = dist.get_world_size()
    model, everyone = make_model(device, dist.group.WORLD), init_device_mesh(device, (ranks,))
    fully_shard(model, mesh=everyone, ignored_params=moekit.nn.keep_sharded(model))
    check_training_step(device, model, model)

    for spread in {1, ranks, 2 - ranks % 2}:
        mesh = init_device_mesh(device, (ranks // spread, spread), mesh_dim_names=("dp", "ep"))
        model = make_model("meta", mesh["ep"])
        for block in model[1:]:
            fully_shard(block.experts, mesh=mesh["dp"])
        fully_shard(model, mesh=everyone).to_empty(device=device)
        for block in model[1:]:
            block.reset_parameters()
            block.experts.reset_parameters()
        assert len(whole(model[1].experts.down).flatten(1).unique(dim=0)) == EXPERTS
        set_model_state_dict(model, make_model(device, None).state_dict(), options=FULL)
        check_training_step(device, model, model)


def trained(device, group, seed):
    model = make_model(device, group, seed)
    optimizer = torch.optim.Adam(model.parameters(), foreach=False)
    model(batches(device)[0]).sum().backward()
    optimizer.step()
    model[1].update_bias()
    return model, optimizer


def everything_in(model, optimizer):
    moments = [optimizer.state[parameter]["exp_avg"] for parameter in model.parameters()]
    return [whole(tensor) for tensor in (*model.state_dict().values(), *moments)]


def checkpoints_load_on_other_numbers_of_ranks(device, folder):
    saved = trained(device, dist.group.WORLD, 0)
    dcp.save(dict(enumerate(get_state_dict(*saved))), checkpoint_id=folder)
    expected, fewer = everything_in(*saved), dist.new_group(range(dist.get_world_size() - 1))
    is_left_out = dist.get_rank() == dist.get_world_size() - 1
    loaded = trained(device, None if is_left_out else fewer, 1)
    states = get_state_dict(*loaded)
    how = {"no_dist": True} if is_left_out else {"process_group": fewer}
    dcp.load(dict(enumerate(states)), checkpoint_id=folder, **how)
    set_state_dict(*loaded, model_state_dict=states[0], optim_state_dict=states[1])
    torch.testing.assert_close(everything_in(*loaded), expected, atol=0, rtol=0)


def run(device, folder):
    with_ddp(device)
    with_fsdp(device)
    checkpoints_load_on_other_numbers_of_ranks(device, folder)
