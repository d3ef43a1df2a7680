"""Every MoE block of the installed transformers, built small and held against its stock self."""

import copy
import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch
import transformers
from torch.testing import assert_close

import moekit

SOURCES = {
    path: text
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
    if re.search(r"^class \w*(Experts?|Mo[eE])\w*\(nn", text := path.read_text(), re.MULTILINE)
}
SMALL = dict(
    hidden_size=32,
    embed_dim=32,
    intermediate_size=16,
    moe_hidden_size=32,
    moe_intermediate_size=16,
    expert_ffn_hidden_size=16,
    shared_expert_intermediate_size=16,
    moe_shared_expert_intermediate_size=16,
    n_shared_experts=1,
    num_experts=16,
    num_local_experts=16,
    n_routed_experts=16,
    moe_num_experts=16,
    zero_expert_num=8,
    num_experts_per_tok=3,
    top_k_experts=3,
    moe_topk=3,
    n_group=4,
    topk_group=2,
    vocab_size=50,
    enable_moe_block=True,
    hidden_size_per_layer_input=0,
    router_logit_softcapping=3.0,
)
SOMETIMES_MISSING = {"shared_expert_intermediate_size"}
FIXED = {"zaya": {"num_experts_per_tok"}, "phimoe": {"num_experts_per_tok"}}

WITHOUT_THE_INTERFACE = {
    "dbrx": "all experts lie in three flat matrices",
    "doge": "its experts are single rows, found by product keys",
    "jetmoe": "its experts take rows that its router has already grouped",
    "nllb_moe": "a module for each expert, and a capacity",
    "switch_transformers": "a module for each expert, and a capacity",
    "vitpose_backbone": "the data set chooses the expert",
}
OWN_ROUTERS = {
    "inkling": "its weights are normalised together with those of the shared experts",
    "kolibri1": "its bias is added to logits, not scores",
    "kolibri1_1": "its bias is added to logits, not scores",
    "phimoe": "SparseMixer",
}
OWN_STEPS = {
    "ergo": "a norm after each expert",
    "muse_spark": "a norm after each expert",
}
if "route_tokens_to_experts" in next(text for p, text in SOURCES.items() if "jamba" in p.name):
    OWN_ROUTERS["jamba"] = "its block does the choosing"
for path, text in SOURCES.items():
    if path.parent.name in ("aria", "longcat_flash", "step3p7") and "@use_experts" not in text:
        WITHOUT_THE_INTERFACE[path.parent.name] = "it joined the interface after transformers 5.17"


def own_classes(module, base):
    return [
        each
        for each in vars(module).values()
        if inspect.isclass(each) and issubclass(each, base) and each.__module__ == module.__name__
    ]


def small_config(kind, family):
    config = kind(experts_implementation="eager")
    fields = vars(config)
    fields.pop("_heterogeneity_spec", None)  # sizes that differ from layer to layer
    for name, value in SMALL.items():
        field = config.attribute_map.get(name, name)
        is_missing = name in SOMETIMES_MISSING
        if name not in FIXED.get(family, ()) and (field in fields or is_missing):
            fields[field] = value
    return config


def build(kind, configs, family):
    """With the first of the family's configs that suits it."""
    needed = [p for p in inspect.signature(kind).parameters.values() if p.default is p.empty]
    errors = []
    for config in configs:
        try:
            with torch.device("meta"):
                return kind(
                    small_config(config, family), *(16 * ("size" in p.name) for p in needed[1:])
                )
        except Exception as error:
            errors.append(error)
    raise AssertionError(f"cannot build {kind.__name__}: {errors}")


class GemmaBlock(torch.nn.Module):
    """Gemma's router and experts lie in the decoder layer itself."""

    def __init__(self, layer):
        super().__init__()
        self.router, self.experts = layer.router, layer.experts

    def forward(self, x):
        _, weights, ids = self.router(x.flatten(0, 1))
        return self.experts(x.flatten(0, 1), ids, weights)


@torch.no_grad()
def blocks_of(path):
    name = f"transformers.models.{path.parent.name}.{path.stem}"
    modules = own_classes(importlib.import_module(name), torch.nn.Module)
    settings = importlib.import_module(name.replace("modeling_", "configuration_"))
    configs = own_classes(settings, transformers.PreTrainedConfig)
    configs.sort(key=lambda config: "Text" not in config.__name__)
    experts = {m.__name__ for m in modules if hasattr(m, "_apply_gate")}
    experts = experts if "@use_experts" in SOURCES[path] else {"Llama4TextExperts"}
    blocks = []
    for kind in modules:
        if experts.intersection(kind.__init__.__code__.co_names):
            block = build(kind, configs, path.parent.name)
            block = GemmaBlock(block) if hasattr(block, "self_attn") else block
            for tensor in block.to_empty(device="cpu").state_dict().values():
                if tensor.is_floating_point():
                    tensor.normal_(0, 0.2)
                else:
                    tensor.copy_(torch.rand(len(tensor), 16).topk(tensor.shape[1]).indices)
            blocks.append(block.eval())
    return blocks


def results(block, x, tokens):
    others = {"input_ids": tokens, "prev_router_hidden_states": None}
    names = inspect.signature(block.forward).parameters
    y = block(x, **{name: value for name, value in others.items() if name in names})
    y = y[0] if isinstance(y, tuple) else y
    inputs = [x, *(p for p in block.parameters() if p.requires_grad)]
    return y, torch.autograd.grad(y.square().sum(), inputs, materialize_grads=True)


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: path.parent.name)
def test_family(path):
    family, blocks = path.parent.name, blocks_of(path)
    assert bool(blocks) != (family in WITHOUT_THE_INTERFACE)
    for stock in blocks:
        block = moekit.patch(copy.deepcopy(stock))
        description = moekit.describe(block)
        assert ("route (" in description) != (family in OWN_ROUTERS), description
        assert ("expert_ffn" in description) != (family in OWN_STEPS), description

        x, other_x = (torch.randn(2, 12, 32, requires_grad=True) for _ in range(2))
        tokens, other_tokens = torch.randint(50, (2, 2, 12))
        with moekit.record(block) as routes:
            got = results(block, x, tokens)
        assert_close(got, results(stock, x, tokens), rtol=2e-4, atol=2e-4)

        with moekit.replay(block, routes):
            assert_close(results(block, x, tokens), got)
        free = results(block, other_x, other_tokens)[0]
        with moekit.replay(block, routes), moekit.record(block) as seen:
            assert not results(block, other_x, other_tokens)[0].allclose(free)
        assert_close(seen, routes)
