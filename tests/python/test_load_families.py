"""Every MoE family of the installed transformers, saved by itself and opened by `moekit.load`."""

import re

import pytest
import torch
import transformers
from accelerate import init_empty_weights
from checkpoints import by_compressed_tensors, rewrite
from small_models import small_model
from test_commands import save
from test_families import SOURCES, WITHOUT_THE_INTERFACE
from test_load import FP8, assert_twins, packed_experts
from test_load_layouts import fp8
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import model_type_to_module_name

import moekit
from moekit._transformers.layers import is_experts

NOT_PACKED = WITHOUT_THE_INTERFACE | {
    "diffusion_gemma": "its encoder's experts are tied to its decoder's",
    "ernie4_5_vl_moe": "one list of experts in the file is split between two blocks",
}
WRAPPERS = {"kimi_k25"} & set(transformers.CONFIG_MAPPING)  # around another family's experts
TASKS = "IMAGE_TEXT_TO_TEXT", "CAUSAL_LM", "MULTIMODAL_LM", "TOKEN_CLASSIFICATION"
# Only the weights are compared, so these sizes need not suit a forward pass.
SIZES = {
    r"(num|n)_\w*experts|moe_num_experts|zero_expert_num": 4,
    r"num_experts_per_tok\w*|top_k_experts|moe_topk|moe_k|n_shared_experts": 1,
    r"n_group|topk_group|\w*heads|\w*groups": 1,
    r"\w*(_size|_dim|_rank|_channels|_width|_embeddings)\w*|d_model|dim|width|channels": 32,
    r"first_k_dense_replace|moe_layer_start_index|num_dense_layers": 0,
    r"num_hidden_layers|\w*(num|n)_layers|depth|encoder_layers": 2,
}


NO_MORE = "per_layer_config", "id2label", "label2id"
# What a family's defaults leave unset, or what must agree with the sizes above.
MORE = {
    "deepseek_ocr2": dict(mlp_layer_types=["sparse"] * 2),
    "diffusion_gemma": dict(num_experts=4, top_k_experts=1, moe_intermediate_size=32),
    "dots1": dict(n_routed_experts=4, n_shared_experts=1, num_experts_per_tok=1),
    "dots3_note": dict(layer_types=["full_attention"] * 2),
    "flint": dict(decoder_sparse_step=1, mlp_only_layers=[]),
    "gemma4": dict(enable_moe_block=True, num_experts=4, top_k_experts=1, moe_intermediate_size=32),
    "hunyuan_v1_moe": dict(head_dim=32),
    "hy_v4_vl": dict(mrope_section=[6, 5, 5]),
    "inkling": dict(patch_size=2, temporal_patch_size=2),
    "kolibri1_1": dict(
        mlp_only_layers=[],
        index_layers=[0, 1],
        kv_source_layers=[0, 1],
        layer_types=["indexed_attention"] * 2,
    ),
    "lfm2_moe": dict(layer_types=["conv", "full_attention"]),
    "llama4": dict(moe_layers=[0, 1]),
    "mistral_large4": dict(kv_source_layers=[0, 1]),
    "muse_spark": dict(hidden_sizes=[32] * 2, patch_sizes=[2] * 2, depths=[1] * 2),
    "qwen4_exp": dict(layer_types=["linear_attention"] * 2),
}


def shrink(fields, more):
    layers, small = fields.get("num_hidden_layers"), {}
    for name, value in fields.items():
        if isinstance(value, dict):
            value = shrink(value, more)
        elif str(name).endswith("token_id"):
            value = value and 1
        elif isinstance(value, list) and len(value) == layers:
            value = value[-2:]
        elif type(value) is int:
            value = min(
                [value, *(n for key, n in SIZES.items() if re.fullmatch(key, str(name)))][:2]
            )
        if name in more or name not in NO_MORE:
            small[name] = more.get(name, value)
    return small


@torch.no_grad()
def model_of(family, **more):
    """With random weights, and with its vision tower if it can have one."""
    model_class = next(
        getattr(transformers, name)
        for task in TASKS
        for kind, name in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES", {}).items()
        if model_type_to_module_name(kind) == family
    )
    fields = shrink(model_class.config_class().to_dict(), MORE.get(family, {}) | more)
    with init_empty_weights():  # in case a new family has a size that is not shrunk
        model = model_class(model_class.config_class(**fields))
    assert model.num_parameters() < 3e7, max((p.numel(), n) for n, p in model.named_parameters())
    for tensor in model.to_empty(device="cpu").state_dict().values():
        tensor.normal_(0, 0.2) if tensor.is_floating_point() else tensor.zero_()
    model.tie_weights()
    return model


@pytest.mark.parametrize("family", sorted({path.parent.name for path in SOURCES} | WRAPPERS))
@torch.no_grad()
def test_a_family_keeps_its_class_and_every_weight(tmp_path, family):
    if family in NOT_PACKED:
        pytest.skip(NOT_PACKED[family])
    built = model_of(family)
    built.save_pretrained(tmp_path)
    model, stock = moekit.load(tmp_path, "q8_0"), type(built).from_pretrained(tmp_path)
    assert type(model) is type(stock) and packed_experts(model)
    ours = model.state_dict()
    for name, tensor in stock.state_dict().items():
        path, _, last = name.rpartition(".")
        if is_experts(experts := stock.get_submodule(path)) and last.endswith("_proj"):
            tensor = tensor.mT if getattr(experts, "is_transposed", True) else tensor
            expected = moekit.quantize_weights(tensor, "q8_0").dequantize(torch.float32)
            assert torch.equal(model.get_submodule(name).expand(torch.float32, False), expected)
        else:
            assert torch.equal(ours[name], tensor), name


@pytest.mark.parametrize("packed", ["all", "one layer"])
def test_a_picture_reaches_transposed_fp8_experts(tmp_path, packed):
    """Qwen3-VL's files have stacks [E, K, N], which transformers transposes as it reads them."""

    def change(name, tensor):
        if ".experts." not in name:
            return None
        shape = tensor.mT.shape if tensor.shape == twin.get_parameter(name).shape else tensor.shape
        stored, weights = zip(*(fp8(name, shape[1:]) for _ in tensor), strict=True)
        twin.get_parameter(name).data = torch.stack(weights).mT
        if packed == "one layer" and ".layers.0." in name:
            return {name: torch.stack(weights)}
        return {key: torch.stack([each[key] for each in stored]) for key in stored[0]}

    sizes = dict(moe_intermediate_size=160, patch_size=2, deepstack_visual_indexes=[0])
    model_of("qwen3_vl_moe", image_token_id=5, **sizes).save_pretrained(tmp_path)
    twin = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path)
    model = moekit.load(rewrite(tmp_path, change, FP8))
    assert len(packed_experts(model)) == (2 if packed == "all" else 1)
    tokens = torch.tensor([[7, 5, 8]])
    given = dict(input_ids=tokens, mm_token_type_ids=(tokens == 5).int())
    given |= dict(pixel_values=torch.randn(4, 24), image_grid_thw=torch.tensor([[1, 2, 2]]))
    torch.testing.assert_close(model(**given).logits, twin(**given).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("stored_as", ["floats", "FP8_DYNAMIC"])
def test_llama_4(tmp_path, device, stored_as):
    twin = small_model("llama4_text", intermediate_size=64)
    stacks = [p for name, p in twin.named_parameters() if ".experts." in name]
    if stored_as == "floats":
        model = moekit.load(save(twin, tmp_path), "q8_0", device_map=device)
        for stack in stacks:
            stack.data = moekit.quantize_weights(stack.mT, "q8_0").dequantize(torch.float32).mT
    else:  # an expert at a time, as Meta's release is
        for stack in stacks:
            stack.data = stack.mT
        twin.config.architectures = [type(twin).__name__]
        model = moekit.load(by_compressed_tensors(twin, stored_as, tmp_path), device_map=device)
        for stack in stacks:
            stack.data = stack.mT
    assert "expert_ffn" in moekit.describe(model)
    assert_twins(model, twin)
