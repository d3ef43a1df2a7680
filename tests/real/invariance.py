"""Whether a real model's MoE blocks give each token the same bits in generation as in training.

    python tests/real/invariance.py MODEL

Each block's inputs are kept from `generate`, and then run again as one batch, with gradients.
"""

import sys
from collections import defaultdict

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import moekit

PROMPT, NEW_TOKENS = "The three largest planets of the solar system are", 48


def first(results):
    return results[0] if isinstance(results, tuple) else results


def count_different_tokens(model, prompt):
    seen = defaultdict(list)

    def keep(block, inputs, results):
        seen[block].append((inputs[0], first(results).view_as(inputs[0])))

    blocks = [module for module in model.modules() if hasattr(module, "experts")]
    hooks = [block.register_forward_hook(keep) for block in blocks]
    model.generate(**prompt, max_new_tokens=NEW_TOKENS, min_new_tokens=NEW_TOKENS, do_sample=False)
    for hook in hooks:
        hook.remove()
    different = []
    for block, steps in seen.items():
        x, generated = (torch.cat(parts, 1) for parts in zip(*steps, strict=True))
        trained = first(block(x.requires_grad_())).view_as(x)
        different += (trained != generated).any(-1).flatten().tolist()
    return sum(different), len(different)


def main(name):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    prompt = AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt").to(device)
    failed = False
    for dtype in torch.bfloat16, torch.float32:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)
        stock, total = count_different_tokens(model, prompt)
        ours, _ = count_different_tokens(moekit.patch(model, batch_invariant=True), prompt)
        print(f"{dtype}: of {total} outputs, {stock} differ in stock and {ours} when invariant")
        failed |= ours > 0
    return failed


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
