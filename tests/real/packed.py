"""A real model, packed by compressed-tensors: `moekit.load` must give its expanded twin's text.

    python tests/real/packed.py [--model NAME] [--presets W4A16 ...] [--saved int4 ...]

It also measures the memory that loading takes, in a process of its own. Then the model is quantised
by `load`, saved and opened again, and must have the same tensors and logits.
"""

import argparse
import multiprocessing
import re
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import moekit

sys.path.insert(0, str(Path(__file__).parents[1] / "python"))
from checkpoints import by_compressed_tensors

PROMPT = "The three largest planets of the solar system are"
MIB = 1 << 20


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure_loading(name, quantize):
    """The model's bytes, the most that loading added to the process, and the seconds."""
    with torch.device("meta"):  # so that the imports are done
        moekit.patch(AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name)))
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = resident("VmRSS"), time.perf_counter()
    model = moekit.load(name, quantize)
    return model.get_memory_footprint(), resident("VmHWM") - before, time.perf_counter() - start


def check_loading(title, name, quantize=None):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        size, peak, seconds = pool.apply(measure_loading, (name, quantize))
    print(f"{title}: {size / MIB:.0f} MiB, loaded in {seconds:.1f} s within {peak / MIB:.0f} MiB")
    return peak < 1.3 * size


@torch.no_grad()
def check_text(name, preset, folder):
    # In float32, the two differ too little to flip a choice of expert or of token.
    twin = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    twin.config.dtype = torch.bfloat16
    model = moekit.load(by_compressed_tensors(twin, preset, folder), dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    prompt = tokenizer(PROMPT, return_tensors="pt")
    ours, theirs = (m.generate(**prompt, max_new_tokens=24, do_sample=False) for m in (model, twin))
    gap = (model(theirs).logits - twin(theirs).logits).abs().max()
    print(f"{preset}: {tokenizer.decode(ours[0])!r}")
    print(f"{preset}: the same text: {torch.equal(ours, theirs)}; logits within {gap:.1e}")
    return torch.equal(ours, theirs)


@torch.no_grad()
def check_saving(name, format, folder):
    model = moekit.load(name, quantize=format)
    model.save_pretrained(folder, max_shard_size="300MB")
    again = moekit.load(folder)
    tokens = AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt").input_ids
    ours, theirs = model.state_dict(), again.state_dict()
    same_tensors = ours.keys() == theirs.keys() and all(ours[k].equal(theirs[k]) for k in ours)
    same_logits = torch.equal(model(tokens).logits, again(tokens).logits)
    sizes = [file.stat().st_size for file in Path(folder).glob("*.safetensors")]
    print(f"{format}: saved as {sum(sizes) / MIB:.0f} MiB in {len(sizes)} files")
    print(f"{format}: the same tensors: {same_tensors}; the same logits: {same_logits}")
    return same_tensors and same_logits


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--presets", nargs="*", default=["W4A16", "FP8_BLOCK", "MXFP4A16"])
    parser.add_argument("--saved", nargs="*", default=["int4", "nvfp4", "fp8", "q4_k"])
    options = parser.parse_args()
    passed = [check_loading('quantize="mxfp4"', options.model, "mxfp4")]
    for preset in options.presets:
        with tempfile.TemporaryDirectory() as folder:
            passed += check_text(options.model, preset, folder), check_loading(preset, folder)
    for format in options.saved:
        with tempfile.TemporaryDirectory() as folder:
            passed.append(check_saving(options.model, format, folder))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
