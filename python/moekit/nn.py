"""A Mixture-of-Experts block for PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from moekit._ep.mixed import clip_grad_norm_
from moekit._ep.shards import Shards, experts_and_matrices, local_part, share_of
from moekit._ops import balance
from moekit._ops.activation import GATED
from moekit._ops.dispatch import defaults_of
from moekit._ops.ffn import FFN_DEFAULTS, expert_ffn
from moekit._ops.layer import before_experts
from moekit._ops.routing import route
from moekit._torch import shortcuts
from moekit._torch.ledger import Ledger, Loss, add_counts

__all__ = ["MoE", "clip_grad_norm_", "keep_sharded"]

_OPTIONS = {*defaults_of(route), *FFN_DEFAULTS} - {"mask", "up", "cache"}


def _check_options(options: dict[str, Any], top_k: int, has_bias: bool, is_sharded: bool) -> None:
    known = _OPTIONS - {"expert_map"} | {"pieces", "scale_format"} if is_sharded else _OPTIONS
    for name, value in options.items():
        if name not in known:
            raise TypeError(f"{name}: not an option of this module")
        if name == "transposed" and value:
            raise ValueError("transposed: expected False, as the module lays out its own matrices")
        if name == "bias" and has_bias:
            raise ValueError("bias: expected none with a bias_rate, which gives the module its own")
    if top_k == 1 and "normalize" not in options:
        raise ValueError(
            "normalize: expected True or False with top_k=1; a normalised weight is then always 1, "
            "and the router gets no gradient from y, so most models want normalize=False"
        )


def _draw(matrix: Tensor, generator: torch.Generator | None = None) -> None:
    """As `nn.Linear` does."""
    bound = matrix.shape[-1] ** -0.5
    matrix.uniform_(-bound, bound, generator=generator)


class _Uncast:
    """Hides the routing weights from FSDP, whose mixed precision rounds a module's inputs."""

    def __init__(self, weights: Tensor) -> None:
        self.weights = weights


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

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor | _Uncast, **options: Any) -> Any:
        weights = weights.weights if isinstance(weights, _Uncast) else weights
        run = expert_ffn if self.shards is None else self.shards.expert_ffn
        return run(x, ids, weights, self.gate_up, self.down, **options)


class MoE(nn.Module):
    """A router and `num_experts` experts of this `width`, of which a token takes `top_k`.

    `options` are `moekit.layer`'s, such as `score`, `activation` and `float32_logits`.
    `shared_width` adds a shared expert, and `shared_gate` its gate.

    In training mode, a forward pass adds each expert's slots to `counts`, once, however often
    checkpointing repeats it. It leaves `aux_loss`, for you to add to the loss. With a `bias_rate`,
    `update_bias` balances without a loss.

    Given a process `group` or a device mesh of one dimension, each rank holds a run of the experts,
    as DTensors, and creation and both passes are collective: they fail on all ranks or on none. The
    experts' gradients are averaged over the ranks, as DDP and FSDP average the others.
    `max_tokens`, `max_rows` and `timeout` are `ExpertParallel`'s, and blocks that agree in them
    share one window.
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
        _check_options(options, top_k, bool(bias_rate), group is not None)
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
        # Not a buffer, which DDP would overwrite with rank 0's.
        self.counts = torch.empty(num_experts, dtype=torch.int64, device="meta")
        self._ledger = Ledger()
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """From one seed, the same values however the parameters are sharded."""
        for parameter in self.parameters(recurse=False):
            whole = torch.empty(parameter.shape, dtype=parameter.dtype, device=parameter.device)
            _draw(whole)
            local_part(parameter).copy_(whole if whole.is_meta else share_of(whole, parameter))
        self.experts.reset_parameters()
        if self.bias is not None:
            self.bias.zero_()
        self._counts_on(self.router.device).zero_()

    def _counts_on(self, device: torch.device) -> Tensor:
        """The same tensor for as long as it can be, since a CUDA graph holds its address."""
        if self.counts.device != device:
            with torch.inference_mode(False):
                moved = torch.zeros_like(self.counts, device=device)
                self.counts = moved if self.counts.is_meta else moved.copy_(self.counts)
        return self.counts

    def _widen_bias(self) -> None:
        """Its steps are too small for 16 bits."""
        if self.bias is not None and self.bias.dtype != torch.float32:
            with torch.inference_mode(False):
                self.bias = self.bias.float()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> MoE:
        """The bias and the counts follow the block to any device, but keep their types."""
        bias = self.bias
        super()._apply(fn, recurse)
        if bias is not None and self.bias is not None and self.bias.dtype != bias.dtype:
            self.bias = bias.to(self.bias.device)
        self._counts_on(self.router.device)
        return self

    def _load_from_state_dict(self, *arguments: Any, **keywords: Any) -> None:
        """With `assign=True`, the tensors keep the types and devices that they come with."""
        super()._load_from_state_dict(*arguments, **keywords)
        self._widen_bias()
        self._counts_on(self.router.device)

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        del state["_ledger"]  # a graph cannot be copied
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "_ledger": Ledger()})
        vars(self).pop("aux_loss", None)  # an attribute in what 0.1.0 saved

    def extra_repr(self) -> str:
        experts, hidden, width = self.experts.down.shape
        return f"hidden={hidden}, width={width}, num_experts={experts}, top_k={self.top_k}"

    @property
    def aux_loss(self) -> Loss:
        """`balance_loss` times that loss plus `z_loss` times that one, or 0 in evaluation mode.

        It is that of the latest pass with gradients; read under `no_grad`, of the latest of all.
        """
        return self._ledger.read()

    @aux_loss.setter
    def aux_loss(self, loss: Loss) -> None:
        shortcuts.with_side_effects(_record, self, None, loss)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """`x` is [..., H]. Where `mask` [...] is zero, a token is not routed, nor counted."""
        run, shards = partial(self._run, mask=mask), self.experts.shards
        y, counts, loss = run(x) if shards is None else shards.ep.run_pass(run, x)
        shortcuts.with_side_effects(_record, self, counts, loss)
        return y  # type: ignore[no-any-return]

    def _run(self, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None, Loss]:
        """It changes nothing, so it may fail or be repeated."""
        self._ledger.check_bias()
        shared = None if self.shared_down is None else (self.shared_gate_up, self.shared_down)
        x, logits, ids, weights, options = before_experts(
            (x, self.router, self.top_k),
            (None, self.float32_logits, shared, self.shared_gate),
            {"bias": self.bias, "mask": mask, **self.options},
        )
        counts = balance.count(ids, logits.shape[-1]) if self.training else None
        loss: Loss = 0.0
        if self.training and self.balance_loss:
            score = self.options.get("score", "softmax")
            found = balance.balance_loss(logits, counts=counts, score=score, mask=mask)
            loss = self.balance_loss * found
        if self.training and self.z_loss:
            loss = loss + self.z_loss * balance.z_loss(logits, mask=mask)
        weights = _Uncast(weights) if isinstance(self.experts, FSDPModule) else weights
        # Last, so that the backward pass begins at y.
        return self.experts(x, ids, weights, **options), counts, loss

    @torch.no_grad()
    def update_bias(self, group: Any = None) -> Tensor:
        """Takes one balancing step, and returns the `counts` behind it, which start again from 0.

        They are summed over `group`, the process group of the ranks that hold this block. By
        default that is all ranks, and with several the call is collective.
        """
        counts = self.counts.clone()
        if dist.is_initialized() and dist.get_world_size(group) > 1:
            dist.all_reduce(counts, group=group)
        self._widen_bias()
        if self.bias is not None:
            balance.balance_bias(self.bias, counts, self.bias_rate, out=self.bias)
            self._ledger.is_bias_new = True
        self.counts.zero_()
        return counts


def _record(block: MoE, counts: Tensor | None, loss: Loss) -> None:
    if counts is not None:
        add_counts(block._counts_on(counts.device), counts)
    block._ledger.write(loss)


def keep_sharded(model: nn.Module, group: Any = None) -> set[nn.Parameter]:
    """Tells DDP to leave alone the experts that the model's blocks have sharded, and returns their
    parameters: the `ignored_params` of `fully_shard`.

    `group` is the process group of the ranks that train this model, by default all. The experts
    must be spread over all of those, as nothing would average the gradients of copies.
    """
    blocks = [m for m in model.modules() if isinstance(m, _Experts) and m.shards is not None]
    sharded: set[Any] = {parameter for block in blocks for parameter in block.parameters()}
    for parameter in sharded:
        spread, ranks = parameter.device_mesh.size(), dist.get_world_size(group)
        if spread != ranks:
            raise ValueError(
                f"keep_sharded: expected experts that are spread over all {ranks} ranks, got "
                f"{spread}; shard their copies with fully_shard(block.experts, mesh=...), or pass "
                "the group of the ranks that train this model"
            )
    names = [name for name, p in model.named_parameters(remove_duplicate=False) if p in sharded]
    names += getattr(model, "_ddp_params_and_buffers_to_ignore", ())
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, names)
    return sharded
