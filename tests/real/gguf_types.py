"""A real model in GGUF's types: no more error than ggml's quantiser, and its decoded twin's logits.

python tests/real/gguf_types.py --ggml libggml-base.so [--model NAME] [--experts N]
"""

import argparse
import ctypes
import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import moekit

TYPES = {"q4_k": 12, "q6_k": 14, "q8_0": 8}
PROMPT = "The three largest planets of the solar system are"


def by_ggml(ggml, matrices, like):
    """Without an importance matrix, as ours has none."""
    values, codes = matrices.float().contiguous(), torch.empty_like(like.codes)
    length = values.shape[-1]
    addresses = (ctypes.c_void_p(tensor.data_ptr()) for tensor in (values, codes))
    sizes = (ctypes.c_int64(size) for size in (0, values.numel() // length, length))
    assert ggml.ggml_quantize_chunk(TYPES[like.format], *addresses, *sizes, None) == codes.numel()
    return moekit.QuantizedWeights(like.format, codes)


def check_error(ggml, name, stacks):
    squares, seconds = [], 0
    for matrices in stacks:
        start = time.process_time()
        ours = moekit.quantize_weights(matrices, name)
        seconds += time.process_time() - start
        both = ours, by_ggml(ggml, matrices, ours)
        errors = [w.dequantize(torch.float32) - matrices for w in both]
        squares.append([each.double().square().sum() for each in (*errors, matrices)])
    ours, theirs, whole = torch.tensor(squares).T
    worst = (ours / theirs).max().sqrt()
    print(
        f"{name}: RMS error {(ours.sum() / whole.sum()).sqrt():.3%},"
        f" ggml's {(theirs.sum() / whole.sum()).sqrt():.3%}; at worst {worst:.3f} times ggml's;"
        f" {sum(m.numel() for m in stacks) / seconds / 1e6:.0f} million weights a CPU second"
    )
    return bool(worst <= 1)


def stacks_of(model):
    return {name: stack for name, stack in model.named_parameters() if stack.ndim == 3}


def check_logits(name, twin):
    """In float32, the two differ too little to flip a choice of expert or of token."""
    model = moekit.load(name, "q4_k", dtype=torch.float32)
    for stack in stacks_of(twin).values():
        stack.copy_(moekit.quantize_weights(stack, "q4_k").dequantize(torch.float32))
    tokenizer = AutoTokenizer.from_pretrained(name)
    prompt = tokenizer(PROMPT, return_tensors="pt")
    ours, theirs = (m.generate(**prompt, max_new_tokens=24, do_sample=False) for m in (model, twin))
    gap = (model(theirs).logits - twin(theirs).logits).abs().max()
    print(f"q4_k: {tokenizer.decode(ours[0])!r}")
    print(f"q4_k: the twin's text: {torch.equal(ours, theirs)}; logits within {gap:.1e}")
    return torch.equal(ours, theirs) and bool(gap < 1e-3)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ggml", required=True, help="the path of libggml-base.so")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--experts", type=int, default=1, help="of each layer, for the errors")
    options = parser.parse_args()
    ggml = ctypes.CDLL(options.ggml)
    ggml.ggml_quantize_chunk.restype = ctypes.c_size_t
    twin = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    stacks = [stack[: options.experts] for stack in stacks_of(twin).values()]
    passed = [check_error(ggml, name, stacks) for name in TYPES]
    return 0 if all([*passed, check_logits(options.model, twin)]) else 1


if __name__ == "__main__":
    sys.exit(main())
