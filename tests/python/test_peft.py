"""PEFT's LoRA on packed and patched experts, against stock PEFT over the decoded weights."""

import copy
from functools import partial

import pytest
import torch
from accelerate import cpu_offload
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora.layer import ParamWrapper
from safetensors.torch import load_file
from small_models import logits_and_gradients, operations_run, random_tokens, small_model
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import moekit
from moekit._cli.main import main
from moekit._transformers.packed import packed_in

CLOSE = dict(rtol=2e-4, atol=2e-4)
MATRICES = ["experts.gate_up_proj", "experts.down_proj"]
SIZES = dict(hidden_size=64, intermediate_size=32, moe_intermediate_size=32)


def config(**changes):
    usual = dict(r=2, lora_alpha=3, target_modules=["q_proj"], target_parameters=MATRICES)
    return LoraConfig(**usual | {"init_lora_weights": False} | changes)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    saved = {}

    def folder_of(family):
        if family not in saved:
            saved[family] = tmp_path_factory.mktemp(family)
            small_model(family, **SIZES).save_pretrained(saved[family])
        return saved[family]

    return folder_of


@pytest.fixture
def pair(folders):
    """A packed model, and the stock one over its decoded weights."""

    def load(family="qwen3_moe", format="int4", device="cpu"):
        model = moekit.load(folders(family), quantize=format)
        twin = AutoModelForCausalLM.from_pretrained(folders(family), experts_implementation="eager")
        for name, packed in packed_in(model).items():
            owner = model.get_submodule(name.rpartition(".")[0])
            floats = packed.expand(torch.float32, getattr(owner, "is_transposed", True))
            twin.get_parameter(name).data.copy_(floats)
        return model.to(device), twin.to(device)

    return load


def adapt(models, settings, **options):
    """With the same factors, which come from one seed."""
    for model in models:
        torch.manual_seed(1)
        yield get_peft_model(model, copy.deepcopy(settings), **options)


def assert_alike(model, twin, tokens):
    got, expected = (logits_and_gradients(each, tokens) for each in (model, twin))
    assert_close(got, expected, **CLOSE)
    assert all(gradient.any() for name, gradient in got[1].items() if ".experts." in name)
    assert any(".experts." in name for name in got[1])


@pytest.mark.parametrize(
    ("family", "format", "changes"),
    [
        ("qwen3_moe", "int4", dict(target_modules="all-linear", target_parameters=None)),
        ("mixtral", "mxfp4", dict(target_modules=["w1", "w3"], target_parameters=None)),
        ("mixtral", "fp8", dict(target_modules=r".*(q_proj|w2)", target_parameters=None)),
        ("deepseek_v3", "nvfp4", dict(use_rslora=True, rank_pattern={"down_proj": 5})),
        ("gpt_oss", "mxfp4", dict(target_parameters=[*MATRICES, "experts.gate_up_proj_bias"])),
        ("llama4_text", "int4", dict(target_modules=["down_proj"])),
        ("nemotron_h", "q8_0", dict(target_parameters=["experts.up_proj"])),
    ],
)
def test_packed_experts_learn_as_their_twin_does(pair, device, family, format, changes):
    model, twin = adapt(pair(family, format, device), config(**changes))
    tokens = random_tokens(device)
    assert_alike(model, twin, tokens)
    with torch.no_grad():
        assert_close(model(tokens[:1, :1]).logits, twin(tokens[:1, :1]).logits, **CLOSE)
    assert packed_in(model)


def test_adapter_files_go_both_ways(pair, folders, tmp_path):
    (model, twin), tokens = adapt(pair(), config(target_modules="all-linear")), random_tokens()
    expected = twin(tokens).logits
    model.save_pretrained(tmp_path / "ours")
    twin.save_pretrained(tmp_path / "theirs")
    loaded = [
        PeftModel.from_pretrained(pair()[1], tmp_path / "ours"),
        PeftModel.from_pretrained(pair()[0], tmp_path / "theirs"),
        PeftModel.from_pretrained(pair()[0], tmp_path / "theirs", low_cpu_mem_usage=True),
        moekit.load(tmp_path / "theirs", quantize="int4"),
        pair()[0],
    ]
    loaded[-1].load_adapter(str(tmp_path / "theirs"))
    for each in loaded:
        assert_close(each(tokens).logits, expected, **CLOSE)
    second = [p for name, p in loaded[1].named_parameters() if "experts.lora_B" in name]
    assert second and all(p.mT.is_contiguous() for p in second)
    loaded[1].save_pretrained(tmp_path / "again")
    files = (
        load_file(tmp_path / name / "adapter_model.safetensors") for name in ("again", "theirs")
    )
    assert_close(*files, rtol=0, atol=0)


@pytest.mark.parametrize("way", ["eager", "copied", "compiled"])
def test_an_adapter_opened_for_inference_resumes_training(pair, tmp_path, way):
    """Fused AdamW takes for granted that a parameter lies in memory as its state does."""
    (model, twin), tokens = pair(), random_tokens()
    twin = get_peft_model(twin, config())

    def step(model, state=None):
        trained = [p for p in model.parameters() if p.requires_grad]
        optimizer = torch.optim.AdamW(trained, 0.01, eps=1e-4, fused=True)
        if state:
            optimizer.load_state_dict(copy.deepcopy(state))
        logits_and_gradients(model, tokens)
        optimizer.step()
        return trained, optimizer.state_dict()

    state = step(twin)[1]
    twin.save_pretrained(tmp_path)
    model = PeftModel.from_pretrained(model, tmp_path)
    model = copy.deepcopy(model) if way == "copied" else model
    model.set_requires_grad("default")
    if way == "compiled":
        model.get_decoder().layers[0].mlp.compile(backend="aot_eager")
    assert_close(step(model, state)[0], step(twin, state)[0], **CLOSE)


def test_several_adapters_and_none(pair):
    (model, twin), tokens = adapt(pair(), config()), random_tokens()
    for each in model, twin:
        torch.manual_seed(2)
        each.add_adapter("other", config(r=3, use_rslora=True))
    for names in ["other"], ["default", "other"]:
        for each in model, twin:
            each.base_model.set_adapter(names)
        assert_alike(model, twin, tokens)
    with model.disable_adapter(), twin.disable_adapter(), torch.no_grad():
        for some in tokens, tokens[:1, :1]:
            assert_close(model(some).logits, twin(some).logits, **CLOSE)
    with pytest.raises(ValueError, match="mixed"):
        model.eval()(tokens, adapter_names=["other", "default"])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(pair, reentrant):
    model, twin = adapt(pair(), config())
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    assert_alike(model.train(), twin.train(), random_tokens())


def test_one_graph(pair):
    model, twin = adapt(pair(), config(target_modules="all-linear", target_parameters=None))
    model.get_decoder().layers[0].mlp.compile(fullgraph=True, backend="aot_eager")
    assert_alike(model, twin, random_tokens())


def test_one_graph_for_inference(pair):
    (model, twin), tokens = adapt(pair(), config(inference_mode=True)), random_tokens()
    model.get_decoder().layers[0].mlp.compile(fullgraph=True, backend="aot_eager")
    assert_close(model(tokens).logits, twin(tokens).logits, **CLOSE)


def test_no_matrix_is_merged_and_decoding_is_one_call(monkeypatch):
    model = moekit.patch(get_peft_model(small_model("qwen3_moe"), config()))
    monkeypatch.setattr(ParamWrapper, "_activate_lora", None)
    tokens = random_tokens()
    assert "expert_ffn_backward" in operations_run(lambda: logits_and_gradients(model, tokens))
    with torch.no_grad():
        assert operations_run(lambda: model(tokens[:1, :1])) == {"layer"}


def test_experts_that_run_in_steps(pair):
    model, twin = adapt(pair(), config())
    for each in model, twin:
        for layer in each.base_model.model.model.layers:
            layer.mlp.experts.get_base_layer().act_fn = torch.nn.Tanh()
    assert_alike(model, twin, random_tokens())


@pytest.mark.parametrize("gate", [torch.nn.SiLU, torch.nn.Tanh], ids=["whole", "in steps"])
def test_a_small_adapter_counts_in_bfloat16(gate):
    model = small_model("qwen3_moe", **SIZES, num_hidden_layers=1).bfloat16()
    model.model.layers[0].mlp.experts.act_fn = gate()
    model = get_peft_model(model, config(lora_alpha=0.01))
    exact, x = copy.deepcopy(model).double(), torch.randn(2048, 64).bfloat16()
    routes = moekit.route(torch.randn(2048, 16), 2)

    def change(model, x):
        experts = model.get_decoder().layers[0].mlp.experts
        with model.disable_adapter():
            before = experts(x, routes[0].long(), routes[1].to(x.dtype))
        found = experts(x, routes[0].long(), routes[1].to(x.dtype)).double() - before.double()
        assert found.norm() < 0.01 * before.norm()
        return found

    with torch.no_grad():
        got, wanted = change(moekit.patch(model), x), change(exact, x.double())
    assert float((got * wanted).sum() / wanted.square().sum()) == pytest.approx(1, abs=0.1)


def test_without_the_hook_floats_go_on_and_packed_experts_raise(pair, monkeypatch):
    from moekit._transformers.adapters import wrapper

    for name, method in wrapper._STOCK.items():
        monkeypatch.setattr(ParamWrapper, name, method)
    model, twin = pair()
    with pytest.raises(ValueError, match=r"layers\.0\.mlp\.experts: these experts are packed"):
        get_peft_model(model, config())
    assert_alike(*adapt((moekit.patch(copy.deepcopy(twin)), twin), config()), random_tokens())


def offloading(folder):
    """Options that leave the second of two layers on disk."""
    names = [f"model.{name}" for name in ("embed_tokens", "layers.0", "norm", "rotary_emb")]
    places = dict.fromkeys([*names, "lm_head"], "cpu") | {"model.layers.1": "disk"}
    return dict(device_map=places, offload_folder=folder)


@pytest.mark.parametrize("format", [None, "int4"])
def test_layers_in_memory_learn_beside_offloaded_ones(pair, folders, tmp_path, format):
    twin = pair(format=format)[1]
    model = moekit.load(folders("qwen3_moe"), format, **offloading(tmp_path))
    first = config(target_modules=[], target_parameters=[f"0.mlp.{name}" for name in MATRICES])
    assert_alike(*adapt((model, twin), first), random_tokens())


@pytest.mark.parametrize("format", [None, "int4"])
def test_adapted_layers_that_are_fetched_whole(pair, format):
    (model, twin), tokens = adapt(pair(format=format), config()), random_tokens()
    cpu_offload(model, torch.device("cpu"), preload_module_classes=["Qwen3MoeDecoderLayer"])
    with torch.no_grad():
        for some in tokens, tokens[:1, :1]:
            assert_close(model(some).logits, twin(some).logits, **CLOSE)


@pytest.mark.parametrize("format", [None, "int4"])
def test_an_adapter_on_an_offloaded_layer_is_refused(pair, folders, tmp_path, format):
    """Stock PEFT fails in the experts, and gives garbage in linear layers."""
    folder, tokens = folders("qwen3_moe"), random_tokens()
    refused = partial(pytest.raises, ValueError, match="accelerate has offloaded")
    with refused():
        get_peft_model(moekit.load(folder, format, **offloading(tmp_path)), config())(tokens)
    with refused():
        cpu_offload(get_peft_model(pair(format=format)[0], config()), torch.device("cpu"))(tokens)
    get_peft_model(pair()[1], config(target_parameters=None)).save_pretrained(tmp_path / "adapter")
    with refused(match=r"layers\.1\.self_attn.*accelerate has offloaded"):
        moekit.load(tmp_path / "adapter", format, **offloading(tmp_path))


def test_a_copy_in_modules_to_save_keeps_its_codes(pair):
    (model, twin), tokens = pair(), random_tokens()
    settings = config(target_parameters=None, modules_to_save=["mlp"])
    assert_close(*(each(tokens).logits for each in adapt((model, twin), settings)), **CLOSE)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_moe", {}),
        ("gpt_oss", dict(target_parameters=MATRICES[1:])),
        ("llama4_text", dict(target_parameters=["layers.1.feed_forward.experts.gate_up_proj"])),
    ],
)
def test_a_merged_model_saves(pair, tmp_path, family, changes):
    (model, twin), tokens = adapt(pair(family), config(**changes)), random_tokens()
    expected, codes = twin(tokens).logits, copy.deepcopy(model.state_dict())
    model.merge_adapter()
    assert_close(model(tokens).logits, expected, **CLOSE)
    model.unmerge_adapter()
    assert_close(model.state_dict(), codes, rtol=0, atol=1e-6)
    model = model.merge_and_unload()
    assert_close(model(tokens).logits, expected, **CLOSE)
    model.save_pretrained(tmp_path)
    load = moekit.load if packed_in(model) else AutoModelForCausalLM.from_pretrained
    assert_close(load(tmp_path)(tokens).logits, expected, **CLOSE)


@pytest.mark.parametrize("format", ["int4", "nvfp4", "fp8"])
def test_merging_back_says_how_much_was_kept(pair, tmp_path, format):
    def experts_of(model):
        found = sorted(packed_in(model).items())
        return torch.cat([part.expand(torch.float32, False).flatten() for _, part in found])

    for size in 1e-4, 30:
        model, twin = adapt(pair(format=format), config(lora_alpha=size))
        before = experts_of(model)
        named = sorted(twin.merge_and_unload().named_parameters())
        wanted = torch.cat([p.flatten() for name, p in named if ".experts." in name])
        model, kept = moekit.merge_packed(model)
        lost = (experts_of(model) - wanted).norm() / (wanted - before).norm()
        assert kept == pytest.approx(max(1 - float(lost), 0), abs=0.01)
        assert kept < 0.1 if size < 1 else kept > 0.8
    model.save_pretrained(tmp_path)
    tokens = random_tokens()
    assert_close(moekit.load(tmp_path)(tokens).logits, model(tokens).logits, **CLOSE)


def test_the_benchmark_checks_and_times_a_block(capsys):
    sizes = "--experts 8 --top-k 2 --hidden 64 --expert-width 32 --tokens 1 20 --device cpu"
    assert main(f"bench lora --weights bfloat16 int4 --rank 4 {sizes}".split()) == 0
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 5 and "inference_mode" in lines[1] and "stock PEFT" in lines[2]
    assert main(f"bench lora {sizes} --hidden 36".split()) == 2
    assert "--hidden: expected a multiple of 8" in capsys.readouterr().err
