"""What one of several processes checks of `moekit.nn.MoE`, beside a twin that has all batches."""

import contextlib
import copy
import itertools
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from nn_twin import (
    CHECKPOINTS,
    HIDDEN,
    assert_alike,
    make_batches,
    make_model,
    train,
    train_twin,
    whole,
)
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import moekit


def check_training(device, model, run=None, precision=None, is_rounded=False):
    """To the twin, each rank's batch is one more to accumulate."""
    batches = make_batches(device, 2, 2, dist.get_world_size())
    around = partial(torch.autocast, device, precision) if precision else contextlib.nullcontext
    scaler = torch.amp.GradScaler(device, 256.0, enabled=not is_rounded)
    steps = train(model, batches[:, :, dist.get_rank()], run, around, scaler)
    for step in steps:
        dist.all_reduce(step["loss"])
        step["loss"] /= dist.get_world_size()
    assert_alike(steps, train_twin(batches.flatten(1, 2)), is_rounded or bool(precision))


def with_ddp(device):
    ddp, world = nn.parallel.DistributedDataParallel, dist.group.WORLD
    model = make_model(device, world)
    assert model.blocks[0].experts.shards.ep is model.blocks[1].experts.shards.ep
    with pytest.raises(RuntimeError):  # rather than give every rank the experts of rank 0
        ddp(copy.deepcopy(model))
    for group in None, world:
        for checkpoints, precision in *((c, None) for c in CHECKPOINTS), ("plain", torch.float16):
            model = make_model(device, group, checkpoints)
            assert len(moekit.nn.keep_sharded(model)) == (4 if group else 0)
            check_training(device, model, ddp(model), precision)


def with_compiled_ranks(device):
    """The last rank is not compiled, as after too many recompilations."""
    model = make_model(device, dist.group.WORLD)
    moekit.nn.keep_sharded(model)
    if dist.get_rank() < dist.get_world_size() - 1:
        model.compile(fullgraph=True, backend="aot_eager")
    check_training(device, model, nn.parallel.DistributedDataParallel(model))
    if torch.__version__ >= "2.16":  # 2.11 cannot compile a checkpoint around an ordered operator
        model = make_model(device, dist.group.WORLD, "plain")
        moekit.nn.keep_sharded(model)
        model.compile(fullgraph=True, backend="aot_eager")
        check_training(device, model, nn.parallel.DistributedDataParallel(model))

    block, x = torch.compile(model.blocks[0], backend="aot_eager"), make_batches(device)
    with torch.no_grad():
        expected = block(x)
        with pytest.raises(ValueError, match=r"rank 1 refused|router: expected shape"):
            block(x[:, 1:] if dist.get_rank() == 1 else x)
        assert torch.equal(block(x), expected)


def with_fsdp(device):
    ranks = dist.get_world_size()
    everyone = init_device_mesh(device, (ranks,))
    halved = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    cases = (None, MixedPrecisionPolicy()), ("reentrant", MixedPrecisionPolicy()), ("plain", halved)
    for checkpoints, policy in cases:
        for group in None, dist.group.WORLD:
            model = make_model(device, group, checkpoints)
            ignored = moekit.nn.keep_sharded(model)
            for module in *model.layers, model:
                fully_shard(module, mesh=everyone, mp_policy=policy, ignored_params=ignored)
            check_training(device, model, is_rounded=policy is halved)

    for spread, (checkpoints, policy) in zip((1, ranks, 2 - ranks % 2), cases, strict=True):
        mesh = init_device_mesh(device, (ranks // spread, spread), mesh_dim_names=("dp", "ep"))
        model = make_model("meta", mesh["ep"], checkpoints)
        if spread < ranks:
            with pytest.raises(ValueError, match=f"keep_sharded: .* all {ranks} ranks, got"):
                moekit.nn.keep_sharded(model)
            assert moekit.nn.keep_sharded(copy.deepcopy(model), mesh["ep"].get_group())
        for block in model.blocks:
            fully_shard(block.experts, mesh=mesh["dp"], mp_policy=policy)
            fully_shard(block, mesh=everyone, mp_policy=policy)
        fully_shard(model, mesh=everyone, mp_policy=policy).to_empty(device=device)
        torch.manual_seed(0)
        start = torch.randn(HIDDEN, device=device).chunk(ranks)[dist.get_rank()]
        model.start.detach().to_local().copy_(start)
        for block in model.blocks:
            block.reset_parameters()
        check_training(device, model, is_rounded=policy is halved)


def all_ranks_skip_an_overflow(device):
    model, scaler = make_model(device, dist.group.WORLD), torch.amp.GradScaler(device, 4.0)
    optimizer = torch.optim.SGD(model.parameters(), 1, foreach=False)
    before = [whole(parameter) for parameter in model.parameters()]
    scaler.scale(model(make_batches(device))).backward()
    if dist.get_rank() == 1:
        model.blocks[1].experts.down.grad.to_local()[0, 0, 0] = torch.inf
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2 and all(map(torch.equal, map(whole, model.parameters()), before))


def fail(*arguments):
    raise MemoryError


def failing_at(number):
    """A hook that returns its last argument, but for this call."""
    calls = itertools.count()
    return lambda *arguments: fail() if next(calls) == number else arguments[-1]


def failures_of(block):
    """Each is a context in which this rank's pass fails somewhere."""
    yield mock.patch.object(block, "top_k", 100)
    yield mock.patch.object(block, "z_loss", "much")
    yield block.experts.register_forward_pre_hook(fail)
    yield block.experts.register_forward_hook(fail)
    yield mock.patch.object(block, "forward", partial(hooking_y, block.forward))
    for parameter in block.parameters():
        yield parameter.register_hook(fail)


def hooking_y(forward, x):
    y = forward(x)
    y.register_hook(fail)
    return y


def one_ranks_failure_reaches_all(device):
    first, second = make_model(device, dist.group.WORLD).blocks
    x = make_batches(device, dist.get_world_size())[dist.get_rank()]

    def step():
        first.zero_grad()
        (second(first(x)).sum() + first.aux_loss).backward()
        return first.router.grad, first.experts.down.grad.to_local()

    def failures():
        for block in first, second:
            yield from failures_of(block)
        for number in range(pack.call_count):
            yield saved_tensors_hooks(failing_at(number), Tensor.detach)
        for number in range(unpack.call_count):
            yield saved_tensors_hooks(Tensor.detach, failing_at(number))

    pack, unpack = (mock.Mock(side_effect=Tensor.detach) for _ in range(2))
    with saved_tensors_hooks(pack, unpack):
        expected = step()
    is_failing = dist.get_rank() == 1
    for failure in failures():
        if not is_failing:
            with failure:  # only to remove a hook
                failure = contextlib.nullcontext()
        words = None if is_failing else "rank 1 refused"
        with failure, pytest.raises((MemoryError, ValueError, TypeError), match=words):
            step()
        dist.barrier()  # so no rank is still waiting for the other
        torch.testing.assert_close(step(), expected, atol=0, rtol=0)


def a_failed_recomputation_reaches_all(device):
    first, second = make_model(device, dist.group.WORLD).blocks
    x = make_batches(device).requires_grad_()

    def step(kind, number):
        first.zero_grad()
        with first.experts.register_forward_pre_hook(failing_at(number)):
            CHECKPOINTS[kind](lambda x: second(first(x)), x).sum().backward()
        return first.router.grad

    expected = step(None, None)
    for kind in "plain", "reentrant":
        with pytest.raises((MemoryError, ValueError)):
            step(kind, 1 if dist.get_rank() == 1 else None)
        dist.barrier()
        assert torch.equal(step(kind, None), expected)


def trained(device, group, seed):
    model = make_model(device, group, seed=seed)
    optimizer = torch.optim.Adam(model.parameters(), foreach=False)
    model(make_batches(device)).backward()
    optimizer.step()
    model.blocks[0].update_bias()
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
    with_compiled_ranks(device)
    all_ranks_skip_an_overflow(device)
    checkpoints_load_on_other_numbers_of_ranks(device, folder)
