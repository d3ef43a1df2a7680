"""What rounding a real model's experts costs in each format, as docs/formats.md lists it.

python tests/real/divergence.py [--model NAME] [--positions N]
"""

import argparse
import pydoc_data.topics

import torch
from transformers import AutoTokenizer

import moekit
from moekit._cli.check import divergence
from moekit._transformers.packed import Packed

CHOICES = [
    ("mxfp4", {}),
    ("int4", {"group": 128}),
    ("int4", {}),
    ("int4", {"zero_points": True}),
    ("nvfp4", {}),
    ("q4_k", {}),
    ("q6_k", {}),
    ("fp8", {}),
    ("fp8", {"group": "row"}),
    ("q8_0", {}),
]
TOPICS = "assignment", "exceptions", "naming", "objects", "import", "customization", "class", "try"


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--positions", type=int, default=1024)
    options = parser.parse_args()
    tokenizer, length = AutoTokenizer.from_pretrained(options.model), options.positions // 8
    texts = [" ".join(pydoc_data.topics.topics[name].split()) for name in TOPICS]  # Python's manual
    tokens = torch.tensor([tokenizer(text)["input_ids"][:length] for text in texts])
    model = moekit.load(options.model, batch_invariant=True)  # whose products read 16 bits exactly
    for name, parameter in model.named_parameters():
        parameter.data = parameter.data if ".experts." in name else parameter.data.float()
    expected = model(tokens).logits
    for format, more in CHOICES:
        model = moekit.load(options.model, format, dtype=torch.float32, **more)
        logits = model(tokens).logits
        stacks = [part for part in model.modules() if isinstance(part, Packed)]
        size = sum(part.numel() for stack in stacks for part in stack.parameters(recurse=False))
        bits = 8 * size / sum(torch.Size(stack.shape).numel() for stack in stacks)
        each = torch.tensor([divergence(*pair) for pair in zip(logits, expected, strict=True)])
        same = (logits.argmax(-1) == expected.argmax(-1)).float().mean()
        print(
            f"{format} {more}: {bits:.2f} bits, KL {each.mean():.4f} "
            f"± {each.std() / len(each) ** 0.5:.4f}, same best token {same:.1%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
