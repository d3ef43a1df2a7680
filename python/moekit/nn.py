"""A Mixture-of-Experts block for PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moekit._ep.shards import Shards, experts_and_matrices
from moekit._ops import balance
from moekit._ops.activation import GATED
from moekit._ops.ffn import expert_ffn
from moekit._ops.layer import run_layer

__all__ = ["MoE", "keep_sharded"]


def _draw(matrix: Tensor, generator: torch.Generator | None = None) -> None:
    """As `nn.Linear` does."""
    bound = matrix.shape[-1] ** -0.5
    matrix.uniform_(-bound, bound, generator=generator)


class _Experts(nn.Module):
    """A module of their own, so that FSDP can shard them over other ranks than the rest."""

    def __init__(
        self, shapes: list[tuple[int, ...]], shards: Shards | None, **factory: Any
    ) -> None:
        super().__init__()
        self.shards = shards
        empty = torch.empty if shards is None else shards.empty
        self.gate_up, self.down = (nn.Parameter(empty(shape, **factory)) for shape in shapes)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Each expert has a seed of its own, so it starts the same on any number of ranks."""
        seed = int(torch.randint(1 << 62, (), device="cpu"))
        for parameter in self.gate_up, self.down:
            if parameter.is_meta:
                continue
            experts, matrices = experts_and_matrices(parameter)
            generator = torch.Generator(matrices.device)
            for expert, matrix in zip(experts, matrices, strict=True):
                _draw(matrix, generator.manual_seed(seed + expert))
            seed += len(parameter)

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor, **options: Any) -> Any:
        run = expert_ffn if self.shards is None else self.shards.expert_ffn
        return run(x, ids, weights, self.gate_up, self.down, **options)


class MoE(nn.Module):
    """A router and `num_experts` experts of this `width`, of which a token takes `top_k`.

    `options` are `moekit.layer`'s, such as `score`, `activation` and `float32_logits`.
    `shared_width` adds a shared expert, and `shared_gate` its gate.

    In training mode, a forward pass adds each expert's slots to `counts`. It sets `aux_loss`, for
    you to add to the loss, to `balance_loss` times that loss plus `z_loss` times that one. With a
    `bias_rate`, `update_bias` balances without a loss.

    Given a process `group` or a device mesh of one dimension, each rank holds a run of the experts,
    as DTensors, and creation and both passes are collective. The experts' gradients are averaged
    over the ranks, as DDP and FSDP average the others. `max_tokens`, `max_rows` and `timeout` are
    `ExpertParallel`'s, and blocks that agree in them share one window.
    """

    def __init__(
        self,
        hidden: int,
        width: int,
        num_experts: int,
        top_k: int,
        group: Any = None,
        *,
        shared_width: int = 0,
        shared_gate: bool = False,
        balance_loss: float = 0.0,
        z_loss: float = 0.0,
        bias_rate: float = 0.0,
        max_tokens: int = 1024,
        max_rows: int | None = None,
        timeout: float = 300.0,
        device: Any = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if shared_gate and not shared_width:
            raise ValueError("shared_gate: expected False without a shared_width, got True")
        self.top_k, self.options = top_k, options
        self.float32_logits = options.pop("float32_logits", False)
        self.balance_loss, self.z_loss, self.bias_rate = balance_loss, z_loss, bias_rate
        halves = 2 if options.get("activation", "swiglu") in GATED else 1
        factory: dict[str, Any] = {"device": device, "dtype": dtype or torch.get_default_dtype()}

        def matrix(rows: int, columns: int, is_wanted: object = True) -> Any:
            return nn.Parameter(torch.empty(rows, columns, **factory)) if is_wanted else None

        self.router = matrix(num_experts, hidden)
        self.shared_gate_up = matrix(halves * shared_width, hidden, shared_width)
        self.shared_down = matrix(hidden, shared_width, shared_width)
        self.shared_gate = matrix(1, hidden, shared_gate)
        sizes = num_experts, top_k, hidden, max_tokens, max_rows, timeout
        shards = None if group is None else Shards(group, *sizes, **factory)
        shapes: Any = [(num_experts, halves * width, hidden), (num_experts, hidden, width)]
        self.experts = _Experts(shapes, shards, **factory)
        bias = torch.empty(num_experts, dtype=torch.float32, device=device) if bias_rate else None
        self.bias: Tensor | None
        self.register_buffer("bias", bias)
        self.aux_loss: Tensor | float = 0.0
        self.reset_parameters()
        self.experts.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """All but those of `self.experts`, which has this method too."""
        for parameter in self.parameters(recurse=False):
            _draw(parameter)
        if self.bias is not None:
            self.bias.zero_()
        self._clear_counts()

    def _clear_counts(self) -> None:
        # Not a buffer, which DDP would overwrite with rank 0's.
        self.counts = torch.zeros(len(self.router), dtype=torch.int64, device=self.router.device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> MoE:
        """The bias follows the block to any device, but its steps are too small for 16 bits."""
        bias, counts = self.bias, self.counts
        super()._apply(fn, recurse)
        if bias is not None and self.bias is not None and self.bias.dtype != bias.dtype:
            self.bias = bias.to(self.bias.device)
        self._clear_counts()
        if not counts.is_meta:
            self.counts.copy_(counts)
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "aux_loss": 0.0}  # a graph cannot be copied

    def extra_repr(self) -> str:
        experts, hidden, width = self.experts.down.shape
        return f"hidden={hidden}, width={width}, num_experts={experts}, top_k={self.top_k}"

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """`x` is [..., H]. Where `mask` [...] is zero, a token is not routed, nor counted."""
        shared = None if self.shared_down is None else (self.shared_gate_up, self.shared_down)
        y, logits, ids, _ = run_layer(
            self.experts,
            (x, self.router, self.top_k),
            (None, self.float32_logits, shared, self.shared_gate),
            {"bias": self.bias, "mask": mask, **self.options},
        )
        self.aux_loss = self._account(logits, ids, mask) if self.training else 0.0
        return y  # type: ignore[no-any-return]

    def _account(self, logits: Tensor, ids: Tensor, mask: Tensor | None) -> Tensor | float:
        counts, loss = balance.count(ids, logits.shape[-1]), 0.0
        if self.counts.device != counts.device:  # parameters can be moved without `to`
            self.counts = torch.zeros_like(self.counts, device=counts.device)
        self.counts += counts
        if self.balance_loss:
            score = self.options.get("score", "softmax")
            found = balance.balance_loss(logits, counts=counts, score=score, mask=mask)
            loss = self.balance_loss * found
        return loss + self.z_loss * balance.z_loss(logits, mask=mask) if self.z_loss else loss

    @torch.no_grad()
    def update_bias(self, group: Any = None) -> Tensor:
        """Takes one balancing step, and returns the `counts` behind it, which start again from 0.

        They are summed over `group`, by default the block's own, and the call is then collective.
        """
        counts, shards = self.counts, self.experts.shards
        if group is not None or shards is not None:
            dist.all_reduce(counts, group=shards.group if group is None and shards else group)
        if self.bias is not None:
            balance.balance_bias(self.bias, counts, self.bias_rate, out=self.bias)
        self.counts = torch.zeros_like(counts)
        return counts


def keep_sharded(model: nn.Module) -> set[nn.Parameter]:
    """Tells DDP to leave alone the experts that the model's blocks have sharded, and returns their
    parameters: the `ignored_params` of `fully_shard`."""
    blocks = [m for m in model.modules() if isinstance(m, _Experts) and m.shards is not None]
    sharded = {parameter for block in blocks for parameter in block.parameters()}
    names = [name for name, p in model.named_parameters(remove_duplicate=False) if p in sharded]
    names += getattr(model, "_ddp_params_and_buffers_to_ignore", ())
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, names)
    return sharded
