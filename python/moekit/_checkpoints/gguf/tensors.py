"""Giving a GGUF file's tensors the names and the order that a transformers model has."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from moekit._checkpoints.files import Stored
from moekit._checkpoints.gguf.configs import FAMILIES, rules_of_transformers
from moekit._checkpoints.gguf.files import GgufFile
from moekit._checkpoints.matrices import Matrix, Source, Sources
from moekit._checkpoints.places import Finder, converted
from moekit._transformers.layers import is_experts

_IN_LAYER = re.compile(r"blk\.(\d+)\.((?:shortconv\.)?\w+)(\.\w+)?")
_OUTSIDE = {
    "token_embd": ["model.embed_tokens", "model.embeddings"],
    "output_norm": ["model.norm", "model.norm_f", "model.embedding_norm"],
    "token_embd_norm": ["model.embedding_norm"],
    "output": ["lm_head"],
}
_SIDES = "gate", "up", "down"
_BLOCKS = (
    *("self_attn", "linear_attn", "mamba", "conv", "mixer"),
    *("mlp", "block_sparse_moe", "feed_forward"),
)
# Each tensor's possible places in a layer, where * is one of those blocks. The first found counts.
_PLACES = {
    "attn_norm": ["input_layernorm", "operator_norm", "norm"],
    "ffn_norm": ["pre_feedforward_layernorm", "post_attention_layernorm", "ffn_norm"],
    "post_attention_norm": ["post_attention_layernorm"],
    **{f"post_ffw_norm{x}": [f"post_feedforward_layernorm{x}"] for x in ("", "_1", "_2")},
    "pre_ffw_norm_2": ["pre_feedforward_layernorm_2"],
    "layer_output_scale": ["layer_scalar"],
    "attn_output": ["*.o_proj", "self_attn.out_proj"],
    "attn_sinks": ["*.sinks"],
    "attn_kv_a_mqa": ["*.kv_a_proj_with_mqa"],
    **{f"attn_{x}": [f"*.{x}_proj"] for x in ("q", "k", "v", "q_a", "q_b", "kv_b")},
    **{f"attn_{x}_norm": [f"*.{x}_norm", f"*.{x}_layernorm"] for x in ("q", "k", "q_a", "kv_a")},
    "ssm_in": ["*.in_proj", "*.in_proj_qkvz"],
    "ssm_ba": ["*.in_proj_ba"],
    "ssm_out": ["*.out_proj"],
    "ssm_conv1d": ["*.conv1d"],
    "ssm_norm": ["*.norm"],
    "ssm_a": ["*.A_log"],
    "ssm_d": ["*.D"],
    "ssm_dt": ["*.dt_bias"],
    **{f"shortconv.{x}": [f"conv.{x}"] for x in ("conv", "in_proj", "out_proj")},
    **{f"ffn_{x}": [f"*.{x}_proj", f"*.w{n}"] for x, n in zip(_SIDES, (1, 3, 2), strict=True)},
    **{f"ffn_{x}_shexp": [f"*.shared_expert{s}.{x}_proj" for s in ("", "s")] for x in _SIDES[:2]},
    "ffn_down_shexp": [
        *("*.shared_expert.down_proj", "*.shared_experts.down_proj"),
        "shared_mlp.output_linear",
    ],
    "ffn_gate_up_shexp": ["shared_mlp.input_linear"],
    "ffn_latent_down": ["*.fc1_latent_proj"],
    "ffn_latent_up": ["*.fc2_latent_proj"],
    "ffn_gate_inp": ["*.gate", "*.router", "*.router.layer", "router.proj"],
    "ffn_gate_inp.scale": ["router.scale"],
    "ffn_down_exps.scale": ["router.per_expert_scale"],
    "ffn_gate_inp_shexp": ["*.shared_expert_gate"],
    "exp_probs_b": ["*.gate.e_score_correction_bias", "*.e_score_correction_bias", "*.expert_bias"],
}
_RESHAPED = "ffn_gate_inp_shexp", "shortconv.conv", "ssm_a", "ssm_conv1d", "ssm_d", "ssm_norm"
# These pair neighbours in their rotations, where transformers pairs a head's halves.
_PAIRING_NEIGHBOURS = "llama", "granitemoe", "granitehybrid", "nemotron_h_moe"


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
        held = {name: tensors[name] for name in (gate, up, down, both) if name in tensors}
        if any(isinstance(each, Stored) and not each.encoding for each in held.values()):
            tensors |= {name: _floats(each) for name, each in held.items()}  # all are, or none
        found = {"down_proj": _take(tensors, down)}
        if not experts.has_gate:
            found["up_proj"] = _take(tensors, up)
        elif both in tensors and experts.is_concatenated:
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


def _by_key_heads(config: Any, pair: list[Tensor]) -> Tensor:
    """Qwen3-Next has each head's queries, keys, values and gates together."""
    keys = config.linear_num_key_heads * config.linear_key_head_dim
    parts = *pair[0].tensor_split([keys, 2 * keys]), pair[1]
    heads = [torch.unflatten(part, 0, (config.linear_num_key_heads, -1)) for part in parts]
    return torch.cat(heads, 1).flatten(0, 1)


def _join_pairs(
    tensors: Sources, kinds: tuple[str, str, str], join: Callable[[list[Tensor]], Tensor]
) -> None:
    """Makes the third kind of matrix from the first two, in each layer."""
    for name in [name for name in tensors if name.endswith(f".{kinds[0]}.weight")]:
        first, second, both = (name.replace(kinds[0], kind) for kind in kinds)
        tensors[both] = _joined(tensors.pop(first), _take(tensors, second), join)


def _halves_paired(heads: int, rows: Tensor) -> Tensor:
    return torch.unflatten(rows, 0, (heads, -1, 2)).transpose(1, 2).flatten(0, 2)


def _places_of(name: str) -> tuple[str, list[str]]:
    """The tensor's kind, and the names that a model may have for it."""
    if not (match := _IN_LAYER.fullmatch(name)):
        kind, _, ending = name.partition(".")
        return kind, [f"{place}.{ending}" for place in _OUTSIDE.get(kind, ())]
    layer, kind, ending = match.groups("")
    return kind, [
        f"model.layers.{layer}.{place.replace('*', block)}{end}"
        for place in _PLACES.get(kind + ending, _PLACES.get(kind, []))
        for block in _BLOCKS
        for end in (ending, "")
    ]


def _by_table(file: GgufFile, model: Any, tensors: Sources) -> Iterator[tuple[str, Source]]:
    parameters, config = model.state_dict(), model.config
    _join_latent(tensors)
    if file.architecture == "qwen3next":
        _join_pairs(tensors, ("attn_qkv", "attn_gate", "ssm_in"), partial(_by_key_heads, config))
    elif file.architecture.startswith("granite"):
        _join_pairs(tensors, ("ffn_gate_shexp", "ffn_up_shexp", "ffn_gate_up_shexp"), torch.cat)
    elif file.architecture == "gemma4":
        tensors.pop("rope_freqs.weight", None)  # which is in the config
    for name, source in tensors.items():
        kind, places = _places_of(name)
        if (place := next((each for each in places if each in parameters), None)) is None:
            raise ValueError(f"{name}: a {config.model_type} has no place for this tensor")
        if kind in ("attn_q", "attn_k") and file.architecture in _PAIRING_NEIGHBOURS:
            heads = config.num_attention_heads if kind == "attn_q" else config.num_key_value_heads
            source = _rows_changed(source, partial(_halves_paired, heads))
        if kind in _RESHAPED and prod(_floats(source).shape) == parameters[place].numel():
            source = _floats(source).changed(partial(torch.reshape, shape=parameters[place].shape))
        if kind == "ssm_a":
            source = _floats(source).changed(lambda rates: (-rates).log())
        elif file.architecture == "qwen3next" and kind.endswith("norm") and kind != "ssm_norm":
            source = _floats(source).changed(lambda factors: factors - 1)
        yield place, source


def _by_transformers(file: GgufFile, model: Any, tensors: Sources) -> Iterator[tuple[str, Source]]:
    finder = Finder(model, rules_of_transformers(file)[1](model.config))
    for name, source in tensors.items():
        place, converter, _ = finder.find(name)
        if place not in finder.parameters:
            raise ValueError(f"{name}: a {model.config.model_type} has no place for this tensor")
        for operation in converter.operations if converter else ():
            change = partial(converted, converter, operation)
            moves_rows = type(operation).__name__ == "TiledToGroupedRows"
            source = (
                _rows_changed(source, change) if moves_rows else _floats(source).changed(change)
            )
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
