"""transformers' `ep_implementation="moekit"`: tokens reach their experts by `ExpertParallel`."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard
from transformers.distributed.expert_parallel import EPImplementation

from moekit._ep.group import ExpertParallel
from moekit._ep.shards import group_for
from moekit._transformers import experts as patched
from moekit._transformers.settings import NAME, settings_of

_PIECE_TOKENS = 1024


class Exchange(EPImplementation):  # type: ignore[misc]
    def __init__(self, experts: Any, ep_mesh: Any, tp_mesh: Any) -> None:
        super().__init__(experts, ep_mesh, tp_mesh)
        self.experts = experts

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
        pieces = self._pieces(hidden_states)
        x, ids, weights = map(self._own_share, (hidden_states, top_k_index, top_k_weights))
        settings = settings_of(self.experts)
        form = settings and settings.form(self.experts)
        if form and form.whole and self.experts.config._experts_implementation == NAME:
            down = self.experts.down_proj
            x = patched.for_product(x, down)
            gate_up, down, options = patched.whole_arguments(self.experts, form, down)
            ep = self._group(x, ids)
            y = ep.expert_ffn(x, ids, weights, gate_up, down, pieces=pieces, **options)
        else:
            parts = zip(*(each.tensor_split(pieces) for each in (x, ids, weights)), strict=True)
            y = torch.cat([self._around_own_forward(*part) for part in parts])
        return self._all_shares(y, hidden_states.shape)

    def _group(self, x: Tensor, ids: Tensor) -> ExpertParallel:
        count = int(self.experts.num_experts * self.ep_mesh.size())
        sizes = count, ids.shape[-1], x.shape[-1], _PIECE_TOKENS, x.dtype
        return group_for(self.ep_mesh, *sizes)

    def _pieces(self, x: Tensor) -> int:
        """What the longest batch of any rank needs."""
        tokens = len(x)
        if not self.shares_batch:
            longest = torch.tensor(tokens, device=x.device)
            dist.all_reduce(longest, dist.ReduceOp.MAX, self.ep_mesh.get_group())
            tokens = int(longest)
        return max(1, -(-tokens // int(_PIECE_TOKENS * self.tp_mesh.size())))

    def _around_own_forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Any:
        """For experts that `expert_ffn` does not run. To them, a row is a token with one slot."""
        ep = self._group(x, ids)
        rows, handle = ep.dispatch(x, ids)
        count = int(handle.offsets[-1])
        owners = torch.arange(len(handle.counts), device=x.device)
        owners = owners.repeat_interleave(handle.counts, output_size=count)
        # Gradients are collective, so even idle experts must join the graph, by a row of zeros.
        rows = torch.nn.functional.pad(rows[:count], (0, 0, 0, 1))
        owners = torch.nn.functional.pad(owners, (0, 1))[:, None]
        results = self.experts_forward(rows, owners, torch.ones_like(owners, dtype=x.dtype))
        return ep.combine(results[:count].to(x.dtype), handle, weights)

    def _own_share(self, batch: Tensor) -> Any:
        """Tensor-parallel ranks hold the same tokens, and each must be sent only once."""
        if self.tp_mesh.size() == 1:
            return batch
        whole = DTensor.from_local(batch, self.tp_mesh, [Replicate()])
        return whole.redistribute(placements=[Shard(0)]).to_local()

    def _all_shares(self, share: Tensor, shape: torch.Size) -> Any:
        if self.tp_mesh.size() == 1:
            return share
        cut = DTensor.from_local(share, self.tp_mesh, [Shard(0)], shape=shape, stride=(shape[1], 1))
        return cut.full_tensor()
