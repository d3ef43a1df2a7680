"""Plain stand-ins, for one rank, for the GPU libraries under torchtitan's own dispatchers."""

import sys
from functools import partial
from types import SimpleNamespace

import torch
from torchtitan.models.common.moe import token_dispatcher as dispatchers

# From 0.5 on, the experts apply the scores. Before, `combine_tokens` did.
EXPERTS_SCORE = "scores_R" in dispatchers.EPDispatchMetadata.__dataclass_fields__


def _dispatch(x, ids, scores, local_experts, *_, non_blocking_expert_capacity_factor=None, **__):
    order = ids.flatten().argsort(stable=True)
    tokens, scores = order // ids.shape[1], scores.flatten()[order]
    # A buffer of a fixed size has rows that nothing wrote.
    spare = 8 if non_blocking_expert_capacity_factor else 0
    rows = torch.cat([x[tokens], x.new_full((spare, x.shape[1]), torch.nan)])
    counts, state = ids.flatten().bincount(minlength=local_experts), (len(x), tokens, scores)
    if EXPERTS_SCORE:
        return rows, counts, torch.cat([scores, scores.new_ones(spare)]), state
    return rows, counts, state


def _combine(rows, state, **_):
    count, tokens, scores = state
    terms = rows[: len(tokens)].float() * (1 if EXPERTS_SCORE else scores[:, None])
    return terms.new_zeros(count, rows.shape[1]).index_add(0, tokens, terms).to(rows.dtype)


def _install(monkeypatch):
    from torchtitan.distributed import deepep as package

    library = SimpleNamespace(
        dispatch_tokens=_dispatch, combine_tokens=_combine, sync_combine=lambda: None
    )
    for name in "deepep", "hybridep":
        monkeypatch.setitem(sys.modules, f"{package.__name__}.{name}", library)
        monkeypatch.setattr(package, name, library, raising=False)
    group = SimpleNamespace(size=lambda: 1)
    if EXPERTS_SCORE:
        monkeypatch.setattr(dispatchers, "_ep_process_group", lambda: group)
    else:
        mesh = SimpleNamespace(get_group=lambda: group)
        monkeypatch.setattr(dispatchers.BaseEPTokenDispatcher, "ep_mesh", mesh)


def dispatcher_config(name, monkeypatch, device, **sizes):
    kind = getattr(dispatchers, name.split()[0] + "TokenDispatcher").Config
    if name == "TorchAO":
        from torchao.prototype.moe_training.ep import permute

        indices = partial(permute.generate_permute_indices, use_cpu=device == "cpu")
        monkeypatch.setattr(permute, "generate_permute_indices", indices)
        return kind(**sizes, pad_multiple=16)
    if "EP" in name:
        _install(monkeypatch)
        sizes["num_max_tokens_per_rank"] = 64
    if "non-blocking" in name:
        sizes["non_blocking_capacity_factor"] = 1.0
    return kind(**sizes)
