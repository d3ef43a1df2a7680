"""Giving a GGUF file's tensors the names and the order that a transformers model has."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moekit._checkpoints.files import Stored
from moekit._checkpoints.gguf.configs import FAMILIES, rules_of_transformers
from moekit._checkpoints.gguf.files import GgufFile
from moekit._checkpoints.matrices import Matrix, Source, Sources
from moekit._checkpoints.places import Finder, converted
from moekit._transformers.layers import is_experts

_IN_LAYER = re.compile(r"blk\.(\d+)\.(\w+)(\.\w+)?")
_OUTSIDE = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_SIDES = "gate", "up", "down"
# Each tensor's possible places in a layer, where "mlp" is the block that has the experts.
_PLACES = {
    "attn_norm": ["input_layernorm"],
    "ffn_norm": ["post_attention_layernorm"],
    "post_attention_norm": ["post_attention_layernorm"],
    "attn_output": ["self_attn.o_proj"],
    "attn_sinks": ["self_attn.sinks"],
    "attn_kv_a_mqa": ["self_attn.kv_a_proj_with_mqa"],
    **{f"attn_{x}": [f"self_attn.{x}_proj"] for x in ("q", "k", "v", "q_a", "q_b", "kv_b")},
    **{f"attn_{x}_norm": [f"self_attn.{x}_norm"] for x in ("q", "k")},
    **{f"attn_{x}_norm": [f"self_attn.{x}_layernorm"] for x in ("q_a", "kv_a")},
    **{f"ffn_{x}": [f"mlp.{x}_proj"] for x in _SIDES},
    **{f"ffn_{x}_shexp": [f"mlp.shared_expert{s}.{x}_proj" for s in ("", "s")] for x in _SIDES},
    "ffn_gate_inp": ["mlp.gate", "mlp.router", "mlp.router.layer"],
    "ffn_gate_inp_shexp": ["mlp.shared_expert_gate"],
    "exp_probs_b": ["mlp.gate.e_score_correction_bias", "mlp.e_score_correction_bias"],
}
_PAIRING_NEIGHBOURS = (
    "llama",
    "granitemoe",
)  # in their rotations; transformers pairs a head's halves


def _floats(source: Source) -> Stored:
    if isinstance(source, Stored):
        return source
    shape = tuple(source.check().shape)[not source.is_stack :]
    return Stored(source.name, shape, "F32", partial(source.expand, torch.float32))


def _rows_changed(source: Source, change: Callable[[Tensor], Tensor]) -> Source:
    """A row is whole blocks, so codes move as floats do."""
    if isinstance(source, Stored):
        return source.changed(change)
    return replace(source, tensors={"codes": source.tensors["codes"].changed(change)})


def _joined(first: Source, second: Source, join: Callable[[list[Tensor]], Tensor]) -> Source:
    if isinstance(first, Matrix) and isinstance(second, Matrix) and first.format == second.format:
        codes: Any = _joined(first.tensors["codes"], second.tensors["codes"], join)
        return replace(first, tensors={"codes": codes})
    pair = _floats(first), _floats(second)
    is_mixed = isinstance(first, Matrix) or isinstance(second, Matrix)
    encoding = pair[0].encoding or pair[1].encoding or "gates and ups of two types" * is_mixed
    meta = join([each.get(meta=True) for each in pair])
    dtype = pair[0].dtype if pair[0].dtype == pair[1].dtype else "F32"
    return Stored(
        first.name, tuple(meta.shape), dtype, lambda: join([e.read() for e in pair]), encoding
    )


def _take(tensors: Sources, name: str) -> Source:
    if name not in tensors:
        raise ValueError(f"{name}: the checkpoint lacks this tensor")
    return tensors.pop(name)


def _of_experts(tensors: Sources, layer: str, experts: Any) -> Iterator[tuple[str, Source]]:
    def join(pair: list[Tensor]) -> Tensor:
        return torch.cat(pair, 1) if experts.is_concatenated else torch.stack(pair, 2).flatten(1, 2)

    for ending, suffix in [("weight", "")] + [("bias", "_bias")] * experts.has_bias:
        gate, up, down, both = (f"{layer}.ffn_{x}_exps.{ending}" for x in (*_SIDES, "gate_up"))
        found = {"down_proj": _take(tensors, down)}
        if both in tensors and experts.is_concatenated:
            found["gate_up_proj"] = tensors.pop(both)
        else:
            gates, ups = _take(tensors, gate), _take(tensors, up)
            if isinstance(gates, Matrix) and isinstance(ups, Matrix) and experts.is_concatenated:
                found |= {"gate_proj": gates, "up_proj": ups}
            else:
                found["gate_up_proj"] = _joined(gates, ups, join)
        for name, source in found.items():
            if isinstance(source, Stored) and experts.is_transposed and not suffix:
                source = source.changed(lambda stack: stack.mT)
            yield name + suffix, source


def _join_latent(tensors: Sources) -> None:
    """llama.cpp keeps each head's keys, transposed, apart from its values."""
    for name in [name for name in tensors if name.endswith(".attn_k_b.weight")]:
        keys = _floats(tensors.pop(name)).changed(lambda heads: heads.mT)
        values = _floats(_take(tensors, name.replace("k_b", "v_b")))
        joined = _joined(keys, values, lambda pair: torch.cat(pair, 1).flatten(0, 1))
        tensors[name.replace("k_b", "kv_b")] = joined


def _halves_paired(heads: int, rows: Tensor) -> Tensor:
    return torch.unflatten(rows, 0, (heads, -1, 2)).transpose(1, 2).flatten(0, 2)


def _by_table(file: GgufFile, model: Any, tensors: Sources) -> Iterator[tuple[str, Source]]:
    parameters, config = model.state_dict(), model.config
    heads = {"attn_q": config.num_attention_heads, "attn_k": config.num_key_value_heads}
    _join_latent(tensors)
    for name, source in tensors.items():
        kind, _, ending = name.partition(".")
        places = [f"{_OUTSIDE.get(kind)}.{ending}"]
        if match := _IN_LAYER.fullmatch(name):
            kind, ending = match[2], match[3] or ""
            places = [
                f"model.layers.{match[1]}.{place.replace('mlp', block, 1)}{end}"
                for place in _PLACES.get(kind, ())
                for block in ("mlp", "block_sparse_moe")
                for end in (ending, "")
            ]
        if (place := next((each for each in places if each in parameters), None)) is None:
            raise ValueError(f"{name}: a {config.model_type} has no place for this tensor")
        if kind in heads and file.architecture in _PAIRING_NEIGHBOURS:
            source = _rows_changed(source, partial(_halves_paired, heads[kind]))
        if kind == "ffn_gate_inp_shexp":
            source = _floats(source).changed(lambda row: row.view(1, -1))
        yield place, source


def _by_transformers(file: GgufFile, model: Any, tensors: Sources) -> Iterator[tuple[str, Source]]:
    finder = Finder(model, rules_of_transformers(file)[1](model.config))
    for name, source in tensors.items():
        place, converter, _ = finder.find(name)
        if place not in finder.parameters:
            raise ValueError(f"{name}: a {model.config.model_type} has no place for this tensor")
        for operation in converter.operations if converter else ():
            source = _floats(source).changed(partial(converted, converter, operation))
        yield place, source


def sources_for(file: GgufFile, model: Any) -> Sources:
    layers = model.config.num_hidden_layers  # any after them predict further tokens
    tensors = {
        name: source
        for name, source in file.tensors.items()
        if not (name.startswith("blk.") and int(name.split(".")[1]) >= layers)
    }
    sources: Sources = {}
    for path, experts in model.named_modules():
        if is_experts(experts):
            layer = "blk." + next(part for part in path.split(".") if part.isdigit())
            sources |= {f"{path}.{n}": each for n, each in _of_experts(tensors, layer, experts)}
    place = _by_table if file.architecture in FAMILIES else _by_transformers
    return sources | dict(place(file, model, tensors))
