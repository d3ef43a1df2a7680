"""A small model around `moekit.nn.MoE`, its twin in plain PyTorch, and a training loop."""

import contextlib
from functools import partial

import torch
from torch import nn
from torch.nn import functional
from torch.utils import checkpoint

import moekit

HIDDEN, WIDTH, EXPERTS, TOP_K, TOKENS = 12, 6, 8, 2, 7
BALANCE, Z, RATE, MAX_NORM = 0.5, 0.25, 0.05, 0.1
OPTIONS = {"balance_loss": BALANCE, "z_loss": Z, "bias_rate": RATE, "float32_logits": True}
OPTIONS |= {"shared_width": 6, "shared_gate": True, "max_tokens": 4}


def swiglu(x, gate_up, down):
    gate, up = (x @ gate_up.mT).chunk(2, -1)
    return (functional.silu(gate) * up) @ down.mT


class Twin(moekit.nn.MoE):
    """Only the parameters are inherited. Every expert runs on every token."""

    slots = loss = 0

    def forward(self, x):
        logits = x @ self.router.T
        scores = logits.softmax(-1)
        chosen = functional.one_hot((scores + self.bias).topk(TOP_K).indices, EXPERTS).sum(1)
        self.slots = self.slots + chosen.sum(0)
        balance = EXPERTS * (chosen.sum(0) / chosen.sum() * scores.mean(0)).sum()
        self.loss = BALANCE * balance + Z * logits.logsumexp(-1).square().mean()
        results = swiglu(x, self.experts.gate_up, self.experts.down)
        y = torch.einsum("te,eth->th", functional.normalize(scores * chosen, p=1), results)
        shared = swiglu(x, self.shared_gate_up, self.shared_down)
        return y + shared * (x @ self.shared_gate.T).sigmoid()

    @property
    def aux_loss(self):
        return self.loss

    def update_bias(self):
        slots, self.slots = self.slots, 0
        self.bias += RATE * (slots.sum() - EXPERTS * slots).sign()
        return slots


def saves_products(context, op, *arguments, **keywords):
    return op is torch.ops.aten.mm.default


CHECKPOINTS = {
    None: lambda layer, x: layer(x),
    "plain": partial(checkpoint.checkpoint, use_reentrant=False),
    "reentrant": partial(checkpoint.checkpoint, use_reentrant=True),
    "selective": partial(
        checkpoint.checkpoint,
        use_reentrant=False,
        context_fn=partial(checkpoint.create_selective_checkpoint_contexts, saves_products),
    ),
}


class Layer(nn.Module):
    def __init__(self, block, is_first, returns_loss):
        super().__init__()
        self.block, self.is_first, self.returns_loss = block, is_first, returns_loss

    def forward(self, x):
        y = x + self.block(x.sin())
        y = y.tanh() if self.is_first else y  # the second's recomputation stops within the block
        return (y, self.block.aux_loss) if self.returns_loss else y


class Model(nn.Module):
    """Its first layer returns the block's loss. The second leaves it on the block, unless the
    checkpoint is reentrant."""

    def __init__(self, kind, group, checkpoints):
        super().__init__()
        self.checkpoints = checkpoints
        self.start = nn.Parameter(torch.randn(HIDDEN))
        self.blocks = [kind(HIDDEN, WIDTH, EXPERTS, TOP_K, group, **OPTIONS) for _ in range(2)]
        self.layers = nn.ModuleList(
            Layer(block, i == 0, i == 0 or checkpoints == "reentrant")
            for i, block in enumerate(self.blocks)
        )

    def forward(self, x):
        y, loss = x + self.start, 0
        for layer in self.layers:
            y = CHECKPOINTS[self.checkpoints](layer, y)
            y, aux_loss = y if layer.returns_loss else (y, layer.block.aux_loss)
            loss = loss + aux_loss
        return loss + (y.float() - x).square().mean()


def make_model(device, group=None, checkpoints=None, kind=moekit.nn.MoE, seed=0):
    torch.manual_seed(seed)
    with torch.device(device):
        return Model(kind, group, checkpoints)


def make_batches(device, *counts):
    random = torch.Generator().manual_seed(1)
    return torch.randn(*counts, TOKENS, HIDDEN, generator=random).to(device)


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor.detach().clone()


def train(model, batches, run=None, around=contextlib.nullcontext, scaler=None):
    """A step for each of `batches`, which accumulates over the next dimension. Returns all that
    each step has computed."""
    is_twin = isinstance(model.blocks[0], Twin)
    clip = nn.utils.clip_grad_norm_ if is_twin else moekit.nn.clip_grad_norm_
    optimizer = torch.optim.SGD(model.parameters(), 0.5, foreach=False)
    scaler, steps = scaler or torch.amp.GradScaler("cpu", enabled=False), []
    for parts in batches:
        optimizer.zero_grad()
        total = 0
        for x in parts:
            with around():
                loss = (run or model)(x) / len(parts)
            scaler.scale(loss).backward()
            total += loss.detach()
        scaler.unscale_(optimizer)
        found = {"loss": total, "norm": clip(model.parameters(), MAX_NORM)}
        found["grads"] = [whole(parameter.grad) for parameter in model.parameters()]
        scaler.step(optimizer)
        scaler.update()
        found["counts"] = [block.update_bias() for block in model.blocks]
        steps.append(found | {"bias": [block.bias.clone() for block in model.blocks]})
    return steps


def train_twin(batches):
    return train(make_model(batches.device, kind=Twin), batches)


def assert_alike(steps, expected, is_rounded=False):
    """In 16 bits a few tokens may choose other experts, so only the sizes are compared."""
    if not is_rounded:
        return torch.testing.assert_close(steps, expected, atol=1e-6, rtol=1e-4)
    for ours, theirs in zip(steps, expected, strict=True):
        for name in "loss", "norm":
            assert abs(ours[name] - theirs[name]) < 0.03 * theirs[name], name
        for grad, exact in zip(ours["grads"], theirs["grads"], strict=True):
            assert (grad - exact).norm() < 0.25 * exact.norm()
        for counts, exact in zip(ours["counts"], theirs["counts"], strict=True):
            assert counts.sum() == exact.sum() and (counts - exact).abs().max() <= 2
