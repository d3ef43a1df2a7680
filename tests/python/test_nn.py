"""`moekit.nn.MoE` on one rank, beside a plain twin. nn_cases.py has the same on several."""

import contextlib
import copy
import gc
import io
import weakref
from functools import partial
from pathlib import Path

import pytest
import torch
from nn_twin import (
    CHECKPOINTS,
    EXPERTS,
    HIDDEN,
    OPTIONS,
    TOKENS,
    TOP_K,
    WIDTH,
    Twin,
    assert_alike,
    make_batches,
    make_model,
    train,
    train_twin,
)
from torch.utils.checkpoint import checkpoint

import moekit

compiled = partial(torch.compile, fullgraph=True, backend="aot_eager")


def make_block(device, kind=moekit.nn.MoE):
    torch.manual_seed(0)
    return kind(HIDDEN, WIDTH, EXPERTS, TOP_K, **OPTIONS, device=device)


@pytest.mark.parametrize("autocast", [None, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("checkpoints", CHECKPOINTS)
def test_training_is_the_twins(device, checkpoints, autocast):
    batches = make_batches(device, 2, 3)
    around = partial(torch.autocast, device, autocast) if autocast else contextlib.nullcontext
    scaler = torch.amp.GradScaler(device, 256.0, enabled=autocast == torch.float16)
    steps = train(make_model(device, None, checkpoints), batches, None, around, scaler)
    assert_alike(steps, train_twin(batches), is_rounded=bool(autocast))


@pytest.mark.parametrize(
    ("checkpoints", "part"),
    [("plain", "model"), ("selective", "model"), ("plain", "blocks"), ("reentrant", "blocks")],
)
def test_compiled_training_is_the_twins(device, checkpoints, part):
    batches, model = make_batches(device, 2, 2), make_model(device, None, checkpoints)
    for module in [model] if part == "model" else model.blocks:
        module.compile(fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    assert_alike(train(model, batches), train_twin(batches))


@pytest.mark.parametrize("checkpoints", [None, "plain"])
def test_training_in_the_compilers_cuda_graphs(gpu, checkpoints):
    batches, model = make_batches(gpu, 4, 1), make_model(gpu, None, checkpoints)
    model.compile(fullgraph=True, mode="reduce-overhead")

    def around():
        torch.compiler.cudagraph_mark_step_begin()
        return contextlib.nullcontext()

    assert_alike(train(model, batches, None, around), train_twin(batches))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_reentrant_checkpoint_says_that_the_loss_has_no_gradient(device, is_compiled):
    block, twin, x = make_block(device), make_block(device, Twin), make_batches(device)
    y = checkpoint(
        compiled(block) if is_compiled else block, x.requires_grad_(), use_reentrant=True
    )
    torch.testing.assert_close((y, block.aux_loss), (twin(x), twin.aux_loss))
    with pytest.raises(RuntimeError, match="reentrant checkpointing"):
        (y.sum() + block.aux_loss).backward()


@pytest.mark.parametrize("between", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("is_training", [True, False])
def test_a_pass_without_gradients_leaves_the_loss(device, between, is_training):
    block, twin, (x, other) = make_block(device), make_block(device, Twin), make_batches(device, 2)
    block(x)
    with between():
        block.train(is_training)(other), twin(other)
        torch.testing.assert_close(block.aux_loss, twin.aux_loss if is_training else 0.0)
    twin(x)
    torch.testing.assert_close(*(torch.autograd.grad(b.aux_loss, b.router) for b in (block, twin)))


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_recomputed_pass_is_freed_and_leaves_the_loss(device, is_reentrant):
    blocks, inputs, alive = [make_block(device) for _ in range(4)], [], []

    def layer(block, x):
        x = x.sin()
        y = block(x).tanh()
        inputs.append(weakref.ref(x.untyped_storage()))
        alive.append(sum(each() is not None for each in inputs))
        return y.cos()

    total = 0
    for y in make_batches(device, 2).requires_grad_():
        for block in blocks:
            y = checkpoint(layer, block, y, use_reentrant=is_reentrant)
        total = total + y.sum()
    losses = [block.aux_loss.item() for block in blocks]
    with torch.utils.checkpoint.set_checkpoint_early_stop(False):
        total.backward()
    gc.collect()
    assert len(inputs) == 16 and max(alive) == 1 and not any(each() for each in inputs)
    assert losses == [block.aux_loss.item() for block in blocks]
    assert all(block.counts.sum() == 2 * TOKENS * TOP_K for block in blocks)


def test_a_recomputation_refuses_a_new_bias(device):
    block = make_block(device)
    y = checkpoint(block, make_batches(device), use_reentrant=False)
    block.update_bias()
    with pytest.raises(RuntimeError, match="update_bias: expected a call after the backward"):
        y.sum().backward()


def test_the_bias_follows_a_captured_graph(gpu):
    block, twin, batches = make_block(gpu), make_block(gpu, Twin), make_batches(gpu, 3)
    x, graph, stream = batches[0].clone(), torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def gradients(module):
        return torch.autograd.grad(module(x).sum() + module.aux_loss, list(module.parameters()))

    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        gradients(block), gradients(twin)
    with torch.cuda.graph(graph, stream=stream):
        found = gradients(block)
    for batch in batches:
        assert torch.equal(block.to(gpu).update_bias(), twin.update_bias())
        x.copy_(batch)
        graph.replay()
        torch.testing.assert_close((found, block.bias), (gradients(twin), twin.bias))


def test_a_graphed_callable_says_that_the_loss_has_no_gradient(gpu):
    x = make_batches(gpu)
    block = torch.cuda.make_graphed_callables(make_block(gpu), (x.clone(),))
    block.update_bias()
    y = block(x)
    assert block.update_bias().sum() == TOKENS * TOP_K
    with pytest.raises(RuntimeError, match="outside the CUDA graph"):
        (y.sum() + block.aux_loss).backward()


def test_counts_and_bias_keep_their_memory(device):
    block, x = make_block(device), make_batches(device)
    places = block.counts.data_ptr(), block.bias.data_ptr()
    with torch.inference_mode():
        block(x)
        counts = block.update_bias()
    block.to(device)(x)
    block.load_state_dict(block.state_dict())
    assert block.update_bias().sum() == counts.sum() == TOKENS * TOP_K
    block.reset_parameters()
    assert places == (block.counts.data_ptr(), block.bias.data_ptr())


def test_a_bfloat16_state_is_assigned(device):
    block, state = make_block("meta"), make_block(device).state_dict()
    block.load_state_dict({name: t.bfloat16() + 16 for name, t in state.items()}, assign=True)
    assert not block.update_bias().any()
    block(make_batches(device).bfloat16())
    counts = block.update_bias()
    torch.testing.assert_close(block.bias, 16 + 0.05 * (counts.sum() - EXPERTS * counts).sign())


def test_torch_func(device):
    block, twin, batches = make_block(device), make_block(device, Twin), make_batches(device, 3)

    def loss(parameters, x):
        return torch.func.functional_call(block, parameters, x).sum() + block.aux_loss

    grad, parameters = torch.func.grad(loss), dict(block.named_parameters())
    first, each = grad(parameters, batches[0]), torch.vmap(grad, (None, 0))(parameters, batches)
    found = [first, *({name: grads[i] for name, grads in each.items()} for i in range(3))]
    for ours, x in zip(found, [batches[0], *batches], strict=True):
        expected = torch.autograd.grad(twin(x).sum() + twin.aux_loss, list(twin.parameters()))
        torch.testing.assert_close(tuple(ours.values()), expected)
    assert torch.equal(block.update_bias(), twin.update_bias())


def test_reset_parameters_sets_the_experts(device):
    block = make_block("meta").to_empty(device=device)
    for tensor in block.state_dict().values():
        tensor.fill_(torch.nan)
    torch.manual_seed(0)
    block.reset_parameters()
    torch.testing.assert_close(block.state_dict(), make_block(device).state_dict(), atol=0, rtol=0)
    assert not block.counts.any()


@pytest.mark.parametrize(
    ("top_k", "options", "words"),
    [
        (1, {}, "normalize=False"),
        (2, {"router_bias": torch.zeros(EXPERTS)}, "router_bias: not an option"),
        (2, {"transposed": True}, "transposed: expected False"),
        (2, {"return_routing": True}, "return_routing: not an option"),
        (2, {"pieces": 2}, "pieces: not an option"),
        (2, {"scores": "sigmoid"}, "scores: not an option"),
        (2, {"bias": torch.zeros(EXPERTS), "bias_rate": 0.1}, "bias: expected none"),
    ],
)
def test_refused_at_creation(top_k, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        moekit.nn.MoE(HIDDEN, WIDTH, EXPERTS, top_k, **options)


def test_one_slot_trains_the_router():
    block = moekit.nn.MoE(HIDDEN, WIDTH, EXPERTS, 1, normalize=False)
    assert torch.autograd.grad(block(make_batches("cpu")).sum(), block.router)[0].any()


def test_what_the_release_saved_opens():
    """moekit 0.1.0 saved this block whole, its state dict, and the results of its latest pass."""
    saved = torch.load(Path(__file__).parents[1] / "abi" / "released_block.pt", weights_only=False)
    losses = {"balance_loss": 0.5, "z_loss": 0.25, "bias_rate": 0.1, "score": "sigmoid"}
    new = moekit.nn.MoE(8, 4, 4, 2, shared_width=4, shared_gate=True, **losses)
    new.load_state_dict(saved["state"])
    assert torch.equal(saved["block"].counts, saved["counts"]) and saved["block"].aux_loss == 0
    torch.save(saved["block"], again := io.BytesIO())
    again = torch.load(io.BytesIO(again.getvalue()), weights_only=False)
    for block in saved["block"], new, again, copy.deepcopy(again):
        block.counts.zero_()
        found = block(saved["x"]), block.aux_loss, block.update_bias()
        torch.testing.assert_close(found, (saved["y"], saved["aux_loss"], saved["counts"]))
