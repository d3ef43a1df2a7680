"""GGUF files from llama.cpp's own tools: `moekit.load` must give their expanded twins' logits.

    python tests/real/gguf_files.py LLAMA_CPP_SOURCE [--file granite-Q4_K_M.gguf]

A small random model of each family goes through the converter, and is held against the model that
it was made from. The real one is quantised by `llama-quantize`, from the PATH, unless it is given.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

import moekit

sys.path.insert(0, str(Path(__file__).parents[1] / "python"))
from small_models import random_tokens, small_model

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPT = "The three largest planets of the solar system are"


def converted(twin, folder, kind):
    import gguf
    from conversion import get_model_class

    twin.save_pretrained(folder)
    vocabulary = {str(token): token for token in range(twin.config.vocab_size)}
    tokenizer = {"model": {"vocab": vocabulary}, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    if twin.config.model_type == "granitemoehybrid":  # the converter knows only its releases' names
        config = json.loads((folder / "config.json").read_text())
        config["layer_types"] = ["mamba", "attention"]
        (folder / "config.json").write_text(json.dumps(config))

    def set_vocab(self):
        self.gguf_writer.add_token_list(list(vocabulary))

    file, converter = folder / f"{kind}.gguf", get_model_class(type(twin).__name__)
    with mock.patch.multiple(converter, set_vocab=set_vocab, no_mtp=True):
        converter(folder, gguf.LlamaFileType[kind], file).write()
    return moekit.load(file, dtype=torch.float32)


@torch.no_grad()
def check_families(source, families=()):
    sys.path[:0] = str(source), str(Path(source, "gguf-py"))
    from test_load_gguf import FAMILIES

    passed = []
    for family in families or FAMILIES:
        torch.manual_seed(0)
        twin, tokens = small_model(family, **FAMILIES[family][1]), random_tokens(length=40)
        for tensor in twin.state_dict().values():
            if tensor.ndim == 1:  # or the norms could change places unnoticed
                tensor += torch.randn_like(tensor) / 10
        with tempfile.TemporaryDirectory() as folder:
            model = converted(twin, Path(folder), "ALL_F32")
            twin = type(twin).from_pretrained(folder)  # whose buffers are not random
            torch.testing.assert_close(model.state_dict(), twin.state_dict())
            logits = model(tokens).logits
            gap = (logits - twin(tokens).logits).abs().max() / logits.abs().max()
            packed = converted(twin, Path(folder), "MOSTLY_Q8_0")
            # The median token, as rounding changes a few routes.
            off = ((packed(tokens).logits - logits).norm(dim=-1) / logits.norm(dim=-1)).median()
        print(f"{family}: logits within {gap:.1e} of the largest; in Q8_0, {off:.1%} off")
        passed.append(gap < 1e-4 and off < 0.05)
    return all(passed)


@torch.no_grad()
def expanded_twin(file):
    """transformers reads no GGUF of granite, so the gguf package decodes into its model."""
    import gguf

    twin = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tensors = {each.name: each for each in gguf.GGUFReader(file).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GRANITE_MOE, twin.config.num_hidden_layers)

    def take(name):
        tensor = tensors.pop(f"{name}.weight")
        return torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))

    for name, parameter in twin.named_parameters():
        layer = f"blk.{name.split('.')[2]}"
        if name.endswith("gate_up_proj"):
            value = torch.cat([take(f"{layer}.ffn_{side}_exps") for side in ("gate", "up")], 1)
        elif name.endswith(("down_proj", "router.weight")):
            value = take(f"{layer}.ffn_{'down_exps' if 'down' in name else 'gate_inp'}")
        else:
            value = take(names.get_name(name.removesuffix(".weight")))
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            value = value.view(-1, 32, 2, value.shape[1]).transpose(1, 2).flatten(0, 2)
        parameter.copy_(value)
    assert not tensors
    return twin


@torch.no_grad()
def check_real(file):
    model, twin = moekit.load(file, dtype=torch.float32), expanded_twin(file)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    prompt = tokenizer(PROMPT, return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=24, do_sample=False)
    gap = (model(tokens).logits - twin(tokens).logits).abs().max()
    print(f"{tokenizer.decode(tokens[0])!r}\nlogits within {gap:.1e}")
    return gap < 1e-3


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", type=Path)
    parser.add_argument("--file", type=Path)
    options = parser.parse_args()
    passed = check_families(options.source)
    with tempfile.TemporaryDirectory() as folder:
        whole, file = Path(folder, "bf16.gguf"), options.file or Path(folder, "Q4_K_M.gguf")
        if not options.file:
            converter = sys.executable, options.source / "convert_hf_to_gguf.py"
            subprocess.run([*converter, snapshot_download(MODEL), "--outfile", whole], check=True)
            subprocess.run(["llama-quantize", whole, file, "Q4_K_M"], check=True)
        return 0 if check_real(file) and passed else 1


if __name__ == "__main__":
    sys.exit(main())
